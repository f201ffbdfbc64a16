/* The step that purges what jobs of many nodes left behind: the parts of rounds that were never
 * finished, and the objects that nodes wrote to join. A run's board is kept, since an idle job
 * cannot be told from a dead one. */
#include "admin/gc/gc.h"
#include "base/path.h"
#include "base/scope.h"
#include "job/part_record.h"

int gc_last_written(struct gc *gc, const char *folder, GPtrArray **objects, int64_t *time,
                    struct error *error)
{
    int rc = message_list(gc->store, folder, objects, error);
    FOR_EACH (struct store_object, object, *objects)
        *time = MAX(*time, object->modified);
    return rc;
}

struct remains {
    GPtrArray *messages; /* borrowed */
    GPtrArray *parts;
    uint64_t bytes;
};

static int read_parts(struct gc *gc, const GPtrArray *objects, struct remains *remains,
                      struct error *error)
{
    FOR_EACH (struct store_object, object, objects) {
        struct record *part = NULL;
        bool is_record =
            path_within(object->key, JOB_ROUNDS) && g_str_has_suffix(object->key, ".json");
        int rc = is_record ? record_read(gc->store, object->key, &part, error) : 0;
        if (rc < 0 && rc != -ENOENT)
            return rc;
        g_ptr_array_add(part ? remains->parts : remains->messages, part ? (void *)part : object);
        if (part)
            FOR_EACH (struct manifest, manifest, part->manifests)
                remains->bytes += manifest_bytes(manifest);
    }
    return 0;
}

static int dissolve(struct gc *gc, const char *folder, const struct remains *remains,
                    const char *name, struct gc_verdict *verdict, struct error *error)
{
    const struct record *first = remains->parts->pdata[0];
    auto_record struct record *save = NULL;
    struct token round;
    token_parse(path_name(folder), &round);
    int rc = record_load(gc->store, first->directory, name, &save, error);
    verdict->purge = rc == 0 && !part_round_is_open(save, &round);
    for (guint i = 0; verdict->purge && rc == 0 && i < remains->parts->len; i++)
        rc = part_dissolve(gc->store, (struct record **)&remains->parts->pdata[i], save, error);
    if (!verdict->purge)
        g_strlcpy(verdict->why, "its job may yet commit it", sizeof verdict->why);
    return rc;
}

static int collect(struct gc *gc, const char *folder, struct error *error)
{
    g_autoptr(GPtrArray) objects = NULL;
    g_autoptr(GPtrArray) messages = g_ptr_array_new();
    g_autoptr(GPtrArray) parts = g_ptr_array_new_with_free_func((GDestroyNotify)record_unref);
    struct remains remains = {messages, parts, 0};
    int64_t active = 0;
    int rc = gc_last_written(gc, folder, &objects, &active, error);
    if (rc == 0)
        rc = read_parts(gc, objects, &remains, error);
    if (rc < 0 || objects->len == 0)
        return rc;

    const struct record *first = parts->len > 0 ? parts->pdata[0] : NULL;
    g_autofree char *name = first ? g_strndup(first->name, strcspn(first->name, "/")) : NULL;
    g_autofree char *path = first ? path_join(first->directory, name) : g_strdup(folder);
    if (!path_within(path, gc->scope))
        return 0;
    struct gc_verdict verdict = {.kind = first ? "unfinished" : "leftovers",
                                 .bytes = remains.bytes};
    gc_judge_idle(gc, active, &verdict);
    if (gc->apply && verdict.purge && first)
        rc = dissolve(gc, folder, &remains, name, &verdict, error);
    if (rc == 0 && gc->apply && verdict.purge)
        rc = message_remove_all(gc->store, messages, error);
    if (rc == 0 && (first || verdict.purge))
        gc_report(gc, path, &verdict);
    return rc;
}

int gc_jobs(struct gc *gc, struct error *error)
{
    static const char *const tops[] = {JOB_ROUNDS, JOB_ROLLS, JOB_READERS};
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < G_N_ELEMENTS(tops); i++) {
        g_autoptr(GPtrArray) unused = store_object_array_new();
        g_autoptr(GPtrArray) names = g_ptr_array_new_with_free_func(g_free);
        rc = gc->store->ops->list(gc->store, tops[i], unused, names, error);
        FOR_EACH (char, name, names) {
            g_autofree char *folder = path_join(tops[i], name);
            struct token token;
            if (rc == 0 && token_parse(name, &token))
                rc = gc_go_on(gc, folder, collect(gc, folder, error), error);
        }
    }
    return rc;
}
