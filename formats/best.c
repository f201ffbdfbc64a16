#include "formats/best.h"

#include <string.h>

#include "base/path.h"
#include "base/scope.h"
#include "formats/names.h"

#define TRAINER_KEY "\"best_model_checkpoint\":"
/* Trainer sorts its keys, so this one comes before the history, which has no bound. */
#define TRAINER_HEAD_SIZE ((size_t)64 * 1024)

static void add_name(GHashTable *names, const char *path)
{
    g_autofree char *name = path ? g_path_get_basename(path) : NULL;
    if (name && path_is_plain(name))
        g_hash_table_add(names, g_steal_pointer(&name));
}

int best_of_trainer(int fd, GHashTable *names)
{
    g_autofree char *head = g_malloc0(TRAINER_HEAD_SIZE + 1);
    if (pread(fd, head, TRAINER_HEAD_SIZE, 0) < 0)
        return -errno;
    const char *key = strstr(head, TRAINER_KEY);
    if (key) {
        json_auto_t *path =
            json_loads(key + strlen(TRAINER_KEY), JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, NULL);
        add_name(names, json_string_value(path));
    }
    return 0;
}

/* A slash in a metric's name, as in {epoch}-{val/loss}, puts each file in a folder. The checkpoint
 * is then the innermost name below `dirpath` that has a step. */
static void add_pickled_name(GHashTable *names, const char *dirpath,
                             const struct pickle_value *value)
{
    g_autofree char *path = pickle_string(value);
    bool below = path && dirpath && *dirpath && path_within(path, dirpath);
    g_auto(GStrv) parts = g_strsplit(below ? path + strlen(dirpath) : "", "/", 0);
    for (unsigned i = g_strv_length(parts); i > 0; i--) {
        auto_numbering struct numbering numbering = {0};
        if (path_is_plain(parts[i - 1]) &&
            name_number(parts[i - 1], parts[i] != NULL, &numbering)) {
            add_name(names, parts[i - 1]);
            return;
        }
    }
    add_name(names, path);
}

void best_of_lightning(const struct pickle *pickle, GHashTable *names)
{
    g_autoptr(GHashTable) rankings = g_hash_table_new(NULL, NULL);
    FOR_EACH (struct pickle_value, state, pickle_values(pickle)) {
        const struct pickle_value *best = pickle_lookup(state, "best_model_path");
        /* With no score to go by, Lightning calls every save the best. */
        const struct pickle_value *monitor = best ? pickle_lookup(state, "monitor") : NULL;
        if (!best || (monitor && monitor->kind == PICKLE_NONE))
            continue;
        g_autofree char *dirpath = pickle_string(pickle_lookup(state, "dirpath"));
        add_pickled_name(names, dirpath, best);
        const struct pickle_value *ranking = pickle_lookup(state, "best_k_models");
        if (!ranking || !ranking->pairs || !g_hash_table_add(rankings, ranking->pairs))
            continue;
        for (unsigned i = 0; i < ranking->pairs->len; i += 2)
            add_pickled_name(names, dirpath, ranking->pairs->pdata[i]);
    }
}
