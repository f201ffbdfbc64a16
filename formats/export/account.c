#include "formats/export/account.h"

#include "base/json.h"
#include "base/scope.h"
#include "formats/export/roles.h"

struct account {
    json_t *copied, *extra, *left_over; /* the last two by name, so that a group appears once */
    json_t *discarded[TENSOR_OTHER + 1];
    uint64_t discarded_bytes[TENSOR_OTHER + 1];
};

static void add(struct account *account, json_t *copied, const char *raw_name,
                const struct side_file *item)
{
    g_autofree char *name = g_utf8_make_valid(raw_name, -1);
    if (item->fate == FATE_COPIED) {
        json_object_set_new(copied, name, json_null());
    } else if (item->fate == FATE_LEFT_OVER) {
        json_object_set_new(account->left_over, name,
                            json_pack("{ss ss}", "name", name, "why", item->obstacle));
    } else if (item->fate == FATE_DISCARDED) {
        json_t **names = &account->discarded[item->role];
        *names = *names ? *names : json_object();
        json_object_set_new(*names, name, json_null());
        account->discarded_bytes[item->role] += item->bytes;
    }
}

/* Its values, or its keys where those are null. Takes `set`. */
static json_t *to_array(json_t *set)
{
    json_t *array = json_array();
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (set, name, value)
        json_array_append_new(array, json_is_null(value) ? json_string(name) : json_incref(value));
    json_decref(set);
    return array;
}

json_t *account_make(const struct catalog *catalog)
{
    struct account account = {
        .copied = json_object(), .extra = json_object(), .left_over = json_object()};
    FOR_EACH (struct tensor, tensor, catalog->tensors) {
        g_autofree char *group = g_strndup(tensor->name, tensor->group);
        add(&account, account.extra, tensor->fate == FATE_LEFT_OVER ? tensor->name : group,
            &(struct side_file){NULL, tensor->role, tensor->fate, tensor->obstacle,
                                tensor_bytes(tensor)});
    }
    FOR_EACH (char, key, catalog->settings) {
        enum tensor_role role = role_of_key(key);
        add(&account, NULL, key,
            &(struct side_file){.role = role == TENSOR_WEIGHTS ? TENSOR_OTHER : role,
                                .fate = FATE_DISCARDED});
    }
    FOR_EACH (struct side_file, file, catalog->side_files)
        add(&account, account.copied, file->name, file);

    json_t *discarded = json_array();
    for (enum tensor_role role = TENSOR_WEIGHTS; role <= TENSOR_OTHER; role++)
        if (account.discarded[role])
            json_array_append_new(discarded,
                                  json_pack("{ss sI so}", "role", role_name(role), "bytes",
                                            (json_int_t)account.discarded_bytes[role], "names",
                                            to_array(account.discarded[role])));
    return json_pack("{so so so so}", "copied", to_array(account.copied), "extra",
                     to_array(account.extra), "left_over", to_array(account.left_over), "discarded",
                     discarded);
}

char *account_left_over(const json_t *account)
{
    const json_t *items = json_object_get(account, "left_over");
    g_autoptr(GPtrArray) lines = g_ptr_array_new_with_free_func(g_free);
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        g_ptr_array_add(lines,
                        g_strdup_printf("%s (%s)", json_string_value(json_object_get(item, "name")),
                                        json_string_value(json_object_get(item, "why"))));
    }
    return lines->len > 0 ? list_candidates(lines) : NULL;
}

char *export_list_names(const json_t *names)
{
    g_autoptr(GPtrArray) strings = g_ptr_array_new_with_free_func(g_free);
    json_to_strings(names, strings);
    return list_candidates(strings);
}

static void give_note(const struct export_options *options, const char *lead, const json_t *names)
{
    g_autofree char *list = export_list_names(names);
    g_autofree char *note = g_strconcat(lead, list, NULL);
    if (options->note && json_array_size(names) > 0)
        options->note(options->context, note);
}

void account_give_notes(const json_t *account, const struct export_options *options)
{
    give_note(options, "also copying: ", json_object_get(account, "copied"));
    give_note(options, "keeping in " EXTRA_FILE ": ", json_object_get(account, "extra"));
    g_autofree char *left_over = account_left_over(account);
    if (left_over && options->warn) {
        g_autofree char *warning =
            g_strconcat("leaving out what may be weights: ", left_over, NULL);
        options->warn(options->context, warning);
    }
}
