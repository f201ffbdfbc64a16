#include "formats/training_state.h"

#include <string.h>

#include "base/path.h"
#include "base/scope.h"
#include "formats/layouts.h"
#include "formats/match.h"
#include "formats/words.h"

#define OPTIMIZER_KEY "(?:last_)?(?:" OPTIMIZER_WORDS ")(?:_?states?)?(?:_?dicts?)?"

enum training_state training_state_of_path(const char *path)
{
    const char *name = path_name(path);
    if (layouts_have_accessory(name) ||
        match_whole(".*\\.(json|jsonl|txt|md|ya?ml|py|jinja|model|csv|log|png|jpg)", name))
        return TRAINING_STATE_ABSENT;
    /* The name of a checkpoint's own directory describes the run, and OPT is a model too. */
    const char *inside = name == path ? path : strchr(path, '/');
    if (match_whole(".*(" WORD("optim|optimi[sz]ers?|opt_state") ".*|\\.pdopt)", inside) ||
        match_whole("optimizer(_\\d+)?/.*", path))
        return TRAINING_STATE_PRESENT;
    /* Orbax, DCP and others keep both in files of one name. */
    return layouts_have_pretrained_weights(name) ? TRAINING_STATE_ABSENT : TRAINING_STATE_UNKNOWN;
}

static bool is_filled(const struct pickle_value *value)
{
    return value->kind == PICKLE_OBJECT || (value->pairs && value->pairs->len > 0) ||
           (value->items && value->items->len > 0);
}

enum training_state training_state_of_pickle(const struct pickle *pickle)
{
    /* A PyTorch optimizer's state has this key, whatever name it is saved under. */
    FOR_EACH (struct pickle_value, value, pickle_values(pickle))
        if (pickle_lookup(value, "param_groups"))
            return TRAINING_STATE_PRESENT;

    const GPtrArray *pairs = pickle_root(pickle)->pairs;
    for (unsigned i = 0; pairs && i < pairs->len; i += 2) {
        g_autofree char *key =
            is_filled(pairs->pdata[i + 1]) ? pickle_string(pairs->pdata[i]) : NULL;
        /* "opt" alone is the options, as often as not. */
        if (key && !g_str_equal(key, "opt") && match_whole(OPTIMIZER_KEY, key))
            return TRAINING_STATE_PRESENT;
    }
    return TRAINING_STATE_ABSENT;
}

static int64_t find_count(const struct pickle_value *root, const char *const *keys)
{
    uint64_t count = 0;
    for (; *keys; keys++)
        if (pickle_size(pickle_lookup(root, *keys), &count))
            return (int64_t)count;
    return -1;
}

struct progress training_progress(const struct pickle *pickle)
{
    static const char *const steps[] = {"global_step", "global_steps", "step",        "iteration",
                                        "iter_num",    "iter",         "num_updates", NULL};
    static const char *const epochs[] = {"epoch", NULL};
    const struct pickle_value *root = pickle_root(pickle);
    return (struct progress){find_count(root, steps), find_count(root, epochs)};
}
