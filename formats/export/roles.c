/* Only the keys of the dictionaries around a tensor count, never the parts of a parameter's own
 * name: a model may well have a submodule called `scheduler` or `model`. */
#include "formats/export/roles.h"

#include <string.h>

#include "base/scope.h"
#include "formats/export/state.h"
#include "formats/match.h"

#define TOP_LEVEL "."
#define MODEL_KEY "model|module|(model_)?state_?dict|model_state"
/* What torch.compile, activation checkpointing, Lightning and FSDP put into the names of what they
 * wrap. */
#define WRAPPER \
    "(?<![^.])(_orig_mod|_forward_module|_checkpoint_wrapped_module|_fsdp_wrapped_module)\\."
/* What a wrapper keeps beside its model for training alone, such as the weights of classes. */
#define TRAINING_PART "([^.]*_)?(loss(es)?|criterion|metrics?)(_[^.]*)?(\\..*)?|class_weights?"
#define LISTED_LENGTH 600

bool names_average(const char *name)
{
    return match_whole("(.*[-_.])?(" AVERAGE_WORD ")([-_.\\d].*)?", name);
}

enum tensor_role role_of_key(const char *key)
{
    static const struct {
        const char *pattern;
        enum tensor_role role;
    } roles[] = {
        {"(.*[-_])?(optim|optimi[sz]ers?)([-_\\d].*)?|(.*_)?opt(_state.*|_.|\\d*)",
         TENSOR_OPTIMIZER},
        {"(.*[-_])?(sched|schedulers?)([-_\\d].*)?", TENSOR_SCHEDULER},
        {"(.*[-_])?(rng|random_states?)([-_\\d].*)?", TENSOR_RNG},
        {"(.*_)?(scaler|data_?loader|sampler|extra_state(?=[-_]))([-_\\d].*)?|callbacks|loops|"
         "metrics|hyper_parameters|"
         "train(er|ing)?_(state|args)|custom_checkpoint_\\d+",
         TENSOR_OTHER},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(roles); i++)
        if (match_whole(roles[i].pattern, key))
            return roles[i].role;
    return TENSOR_WEIGHTS;
}

const char *role_name(enum tensor_role role)
{
    static const char *const names[] = {"weights", "optimizer", "scheduler", "rng", "other"};
    return names[role];
}

char *list_candidates(const GPtrArray *names)
{
    GString *text = g_string_new(NULL);
    unsigned listed = 0;
    for (; listed < names->len && text->len < LISTED_LENGTH; listed++)
        g_string_append_printf(text, "%s%s", listed ? ", " : "", (char *)names->pdata[listed]);
    if (listed < names->len)
        g_string_append_printf(text, " and %u more", names->len - listed);
    return g_string_free(text, false);
}

/* What the keys around a tensor say, from `start` in its name on. */
struct reading {
    enum tensor_role role;
    size_t key_length; /* of the key that would select it */
    unsigned distance; /* how many keys come before one like "model"; UINT_MAX if none does */
};

static struct reading read_keys(const struct tensor *tensor, size_t start)
{
    struct reading reading = {TENSOR_WEIGHTS, tensor->nesting, UINT_MAX};
    for (size_t at = start, depth = 0; at < tensor->nesting; depth++) {
        g_autofree char *key = g_strndup(tensor->name + at, strcspn(tensor->name + at, "."));
        enum tensor_role role = role_of_key(key);
        bool found = reading.distance != UINT_MAX;
        if (match_whole(MODEL_KEY, key) && (!found || reading.key_length + 1 == at))
            /* Also under a key like train_state. */
            reading = (struct reading){TENSOR_WEIGHTS, at + strlen(key),
                                       MIN(reading.distance, (unsigned)depth)};
        else if (role != TENSOR_WEIGHTS && !(found && role != TENSOR_OPTIMIZER))
            reading.role = role;
        if (reading.role != TENSOR_WEIGHTS && reading.role != TENSOR_OTHER)
            break;
        at += strlen(key) + 1;
    }
    /* {"rng_state": _} */
    if (tensor->nesting == 0 && !strchr(tensor->name, '.') &&
        match_whole(".*(rng|state).*", tensor->name))
        reading.role = role_of_key(tensor->name);
    return reading;
}

/* The prefix, such as "model.", of all that might be weights; or NULL. The caller frees it. */
static char *shared_model_key(const struct catalog *catalog)
{
    g_autofree char *shared = NULL;
    FOR_EACH (struct tensor, tensor, catalog->tensors) {
        g_autofree char *first = match_group("([^.]*)\\..*", tensor->name);
        if (tensor->nesting > 0 || tensor->is_opaque || !first ||
            role_of_key(first) != TENSOR_WEIGHTS)
            continue;
        if (!shared)
            shared = match_group("((?:app\\.)?(?:" MODEL_KEY ")\\.).*", tensor->name);
        if (!shared || !g_str_has_prefix(tensor->name, shared))
            return NULL;
    }
    return g_steal_pointer(&shared);
}

/* For keys that were joined without a record. Unless the model plainly had a key of its own, only
 * an optimizer's state is sure not to be a part of it. */
static void guess_nesting(struct catalog *catalog)
{
    bool is_training_state = catalog->is_dcp;
    FOR_EACH (struct tensor, tensor, catalog->tensors) {
        g_autofree char *keys =
            match_group("(.*?optim[^.]*\\.(?:state|param_groups))\\..*", tensor->name);
        is_training_state |= keys != NULL;
        tensor->nesting = keys ? strlen(keys) : 0;
    }
    g_autofree char *shared = is_training_state ? shared_model_key(catalog) : NULL;
    FOR_EACH (struct tensor, tensor, catalog->tensors) {
        const char *dot = strchr(tensor->name, '.');
        if (shared && dot && tensor->nesting == 0)
            tensor->nesting = g_str_has_prefix(tensor->name, shared) ? strlen(shared) - 1
                                                                     : (size_t)(dot - tensor->name);
    }
}

struct candidates {
    GPtrArray *keys;
    GHashTable *known;
    const char *best;
    unsigned best_distance;
    bool is_tied;
};

static void candidates_clear(struct candidates *candidates)
{
    g_hash_table_unref(candidates->known);
    g_ptr_array_unref(candidates->keys);
}

static void consider(struct candidates *candidates, const char *key, unsigned distance)
{
    if (g_hash_table_contains(candidates->known, key))
        return;
    char *copy = g_strdup(key);
    g_ptr_array_add(candidates->keys, copy);
    g_hash_table_add(candidates->known, copy);
    if (candidates->best && distance >= candidates->best_distance) {
        candidates->is_tied |= distance == candidates->best_distance;
        return;
    }
    candidates->best = copy;
    candidates->best_distance = distance;
    candidates->is_tied = false;
}

/* Leaves as TENSOR_WEIGHTS whatever might be. */
static void find_candidates(struct catalog *catalog, struct candidates *candidates)
{
    bool has_loose = false;
    FOR_EACH (struct tensor, tensor, catalog->tensors) {
        struct reading reading = read_keys(tensor, 0);
        tensor->role =
            catalog->is_pretrained && tensor->nesting == 0 ? TENSOR_WEIGHTS : reading.role;
        if (tensor->is_opaque && tensor->role == TENSOR_WEIGHTS)
            tensor->role = TENSOR_OTHER;
        g_autofree char *key = g_strndup(tensor->name, reading.key_length);
        if (tensor->role != TENSOR_WEIGHTS)
            continue;
        if (*key)
            consider(candidates, key,
                     names_average(key) ? reading.distance : MIN(reading.distance, UINT_MAX - 1));
        else if (strchr(tensor->name, '.'))
            consider(candidates, TOP_LEVEL, 0);
        else
            has_loose = true;
    }
    /* A loss or a step beside the model is no rival to it. */
    if (has_loose && !candidates->best)
        consider(candidates, TOP_LEVEL, 0);
}

/* Returns how many are weights. */
static unsigned take_key(struct catalog *catalog, const char *key)
{
    bool is_top = g_str_equal(key, TOP_LEVEL);
    g_autofree char *prefix = is_top ? g_strdup("") : g_strconcat(key, ".", NULL);
    unsigned count = 0;
    FOR_EACH (struct tensor, tensor, catalog->tensors) {
        bool taken = is_top ? tensor->role == TENSOR_WEIGHTS
                            : g_str_has_prefix(tensor->name, prefix) && !tensor->is_opaque &&
                                  read_keys(tensor, strlen(prefix)).role != TENSOR_OPTIMIZER;
        if (taken) {
            tensor->fate = FATE_EXPORTED;
            tensor->exported_name = g_regex_replace_literal(
                match_regex(WRAPPER), tensor->name + strlen(prefix), -1, 0, "", 0, NULL);
        }
        if (taken || tensor->role == TENSOR_WEIGHTS)
            tensor->role = taken ? TENSOR_WEIGHTS : TENSOR_OTHER;
        count += taken;
    }
    return count;
}

/* Names that match `exempt`, which may be NULL, need not share it, and then leave the model. */
static void remove_if_shared(struct catalog *catalog, const char *prefix, const char *exempt)
{
    bool is_used = false;
    FOR_EACH (struct tensor, tensor, catalog->tensors) {
        const char *name = tensor->exported_name;
        if (name && !g_str_has_prefix(name, prefix) && !match_whole(exempt, name))
            return;
        is_used |= name && g_str_has_prefix(name, prefix);
    }
    FOR_EACH (struct tensor, tensor, catalog->tensors) {
        char *name = tensor->exported_name;
        if (name && g_str_has_prefix(name, prefix)) {
            memmove(name, name + strlen(prefix), strlen(name) - strlen(prefix) + 1);
        } else if (name && is_used) {
            g_clear_pointer(&tensor->exported_name, g_free);
            tensor->role = TENSOR_OTHER;
            tensor->fate = FATE_COPIED;
        }
    }
}

static int refuse(struct catalog *catalog, const struct candidates *candidates, const char *key,
                  struct error *error)
{
    FOR_EACH (struct tensor, tensor, catalog->tensors)
        if (tensor->role == TENSOR_WEIGHTS)
            tensor->role = TENSOR_OTHER;
    state_judge_tensors(catalog);
    g_autofree char *list = list_candidates(candidates->keys);
    if (!candidates->best)
        return error_set(error, EXPORT_UNSUPPORTED, "it holds no model weights");
    if (key)
        return error_set(error, EXPORT_AMBIGUOUS,
                         "it has no tensors under the key '%s'; the candidates for --key are: %s",
                         key, list);
    return error_set(error, EXPORT_AMBIGUOUS,
                     "several keys could hold the model; choose with --key: %s", list);
}

int roles_assign(struct catalog *catalog, const struct export_options *options, bool has_config,
                 char **key, struct error *error)
{
    if (catalog->is_flat && !catalog->is_pretrained)
        guess_nesting(catalog);
    __attribute__((cleanup(candidates_clear))) struct candidates candidates = {
        .keys = g_ptr_array_new_with_free_func(g_free),
        .known = g_hash_table_new(g_str_hash, g_str_equal),
    };
    find_candidates(catalog, &candidates);
    g_autofree char *typed = options->key ? match_group("(.+?)\\.?", options->key) : NULL;
    const char *chosen = typed ? typed : candidates.is_tied ? NULL : candidates.best;
    if (!chosen || take_key(catalog, chosen) == 0)
        return refuse(catalog, &candidates, typed, error);

    remove_if_shared(catalog, "module.", NULL); /* DistributedDataParallel */
    /* The attribute under which a LightningModule, or any wrapper, keeps a transformers model. */
    if (!typed && has_config && !catalog->is_pretrained && !catalog->is_flat)
        remove_if_shared(catalog, "model.", TRAINING_PART);
    state_judge_tensors(catalog);
    if (!typed && candidates.keys->len > 1 && options->note) {
        g_autofree char *list = list_candidates(candidates.keys);
        g_autofree char *note =
            g_strdup_printf("took the key '%s'; --key chooses among: %s", chosen, list);
        options->note(options->context, note);
    }
    *key = g_strdup(chosen);
    return 0;
}
