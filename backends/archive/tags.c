#include "backends/archive/tags.h"

#include <pwd.h>

#include "backends/archive/object.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/scope.h"

#define MAX_VALUE 256

/* Servers allow few characters in a tag, and not '%'. Other bytes become '+' and two hex digits. */
static char *make_tag(const char *key, const char *value)
{
    g_autofree char *escaped = g_uri_escape_string(value, "/:=@ ", FALSE);
    g_autoptr(GString) text = g_string_new(g_strdelimit(escaped, "%", '+'));
    g_string_replace(text, "~", "+7E", 0);
    return g_strdup_printf("%s=%.*s", key, MAX_VALUE, text->str);
}

static char *role_tag(const struct manifest *manifest)
{
    bool may_expire = manifest->kind == KIND_CHECKPOINT && !manifest->pinned;
    return make_tag(TAG_ROLE, may_expire ? TAG_ROLE_CHECKPOINT : TAG_ROLE_KEEP);
}

char *tags_user_name(uid_t uid)
{
    struct passwd entry;
    struct passwd *found = NULL;
    char buffer[16384];
    getpwuid_r(uid, &entry, buffer, sizeof buffer, &found);
    return found ? g_utf8_make_valid(found->pw_name, -1) : g_strdup_printf("%u", uid);
}

char **tags_new(const char *run, const struct manifest *manifest)
{
    g_autofree char *owner = tags_user_name(manifest_first(manifest)->uid);
    char *tags[TAGS_AUTOMATIC + 1] = {
        role_tag(manifest),
        make_tag(TAG_EXPERIMENT, *run ? run : "."),
        make_tag(TAG_OWNER, owner),
    };
    return g_memdup2(tags, sizeof tags);
}

static char **find_slot(char **tags, const char *key)
{
    for (; tags && *tags; tags++)
        if (g_str_has_prefix(*tags, key) && (*tags)[strlen(key)] == '=')
            return tags;
    return NULL;
}

const char *tags_find(char **tags, const char *key)
{
    char **slot = find_slot(tags, key);
    return slot ? *slot + strlen(key) + 1 : NULL;
}

int tags_read(struct store *store, const char *key, char ***tags, struct error *error)
{
    *tags = NULL;
    int rc = store->ops->get_tags ? store->ops->get_tags(store, key, tags, error) : 0;
    return rc == -EOPNOTSUPP || rc == -EACCES ? 0 : rc;
}

int tags_add(struct store *store, const char *key, char **tags, struct error *error)
{
    g_auto(GStrv) found = NULL;
    int rc = store->ops->get_tags ? store->ops->get_tags(store, key, &found, error) : -EOPNOTSUPP;
    char *all[STORE_MAX_TAGS + 1] = {NULL};
    size_t count = 0;
    for (char **tag = found; tag && *tag && count < STORE_MAX_TAGS; tag++)
        if (tag != find_slot(found, TAG_ROLE))
            all[count++] = *tag;
    for (; *tags && count < STORE_MAX_TAGS; tags++) {
        g_autofree char *name = g_strndup(*tags, strcspn(*tags, "="));
        if (!find_slot(all, name))
            all[count++] = *tags;
    }
    rc = rc ?: store->ops->set_tags(store, key, all, error);
    if (rc == -EACCES)
        store_learn(store, QUIRK_NO_TAGS);
    return rc == -EOPNOTSUPP || rc == -EACCES || rc == STORE_COLD ? 0 : rc;
}

struct retagging {
    struct store *store;
    const struct manifest *manifest;
    const GPtrArray *entries;
};

static int retag(void *context, size_t index, struct error *error)
{
    const struct retagging *retagging = context;
    struct store *store = retagging->store;
    const struct entry *entry = retagging->entries->pdata[index];
    g_auto(GStrv) tags = NULL;
    int rc = entry->key ? store->ops->get_tags(store, entry->key, &tags, error) : 0;
    char **role = find_slot(tags, TAG_ROLE);
    g_autofree char *wanted = role_tag(retagging->manifest);
    /* AWS gives the tags of a cold object, but not every server does. */
    if (rc < 0 || !role || g_str_equal(*role, wanted))
        return rc == STORE_COLD ? 0 : rc;
    g_free(*role);
    *role = g_steal_pointer(&wanted);
    return store->ops->set_tags(store, entry->key, tags, error);
}

static int retag_all(struct store *store, const struct manifest *manifest, const GPtrArray *entries,
                     struct error *error)
{
    int rc = store->ops->get_tags
                 ? parallel_run(entries->len, ARCHIVE_WIDTH, retag,
                                &(struct retagging){store, manifest, entries}, error)
                 : 0;
    if (rc == -EACCES)
        log_warning("lifecycle rules will not know of a pin or a rename: %s", error->message);
    return rc == -EOPNOTSUPP || rc == -EACCES ? 0 : rc;
}

int tags_follow_pin(struct store *store, const struct manifest *before,
                    const struct manifest *manifest, struct error *error)
{
    return before && before->pinned != manifest->pinned
               ? retag_all(store, manifest, manifest->entries, error)
               : 0;
}

int tags_follow_references(struct store *store, const struct manifest *manifest,
                           const GPtrArray *entries, struct error *error)
{
    g_autoptr(GPtrArray) referring = g_ptr_array_new();
    FOR_EACH (struct entry, entry, entries)
        if (entry->owner)
            g_ptr_array_add(referring, entry);
    return retag_all(store, manifest, referring, error);
}
