#include "admin/gc/gc.h"

#include "backends/archive/archive.h"
#include "backends/archive/forward.h"
#include "base/scope.h"
#include "base/text.h"
#include "job/message.h"

static int check_archive(struct gc *gc, struct error *error)
{
    int rc = archive_prepare(gc->store, &(struct preparation){0}, error);
    auto_object struct store_object mark = {0};
    if (rc == 0)
        rc = gc->store->ops->head(gc->store, ARCHIVE_OWN "/format.json", &mark, error);
    if (rc == -ENOENT)
        return error_set(error, -ENXIO,
                         "%s is not a ckptfs archive: give the ARCHIVE of a `ckptfs mount`, or a "
                         "path in a mount",
                         gc->store->location);
    struct token prober = token_new();
    return rc == 0 && gc->apply ? archive_probe(gc->store, &prober, false, error) : rc;
}

static int compare_paths(const void *left, const void *right)
{
    const struct record *first = (*(struct scanned_record *const *)left)->record;
    const struct record *second = (*(struct scanned_record *const *)right)->record;
    if (!first || !second)
        return !first - !second;
    return strcmp(first->directory, second->directory) ?: strcmp(first->name, second->name);
}

static int read_records(struct gc *gc, struct error *error)
{
    struct store *store = gc->store;
    int rc = store->ops->scan(store, RECORD_FOLDER, record_scan_visit, gc->record_scan, error);
    if (rc < 0 || (rc = record_scan_read(store, gc->record_scan, error)) < 0)
        return rc;
    g_ptr_array_sort(gc->record_scan, compare_paths);
    FOR_EACH (struct scanned_record, entry, gc->record_scan)
        if (entry->problem)
            json_array_append_new(gc->problems,
                                  json_pack("{ss ss}", "path", entry->key, "why", entry->problem));
    return 0;
}

/* Their objects do not say which run they are about. */
static int purge_folder(struct gc *gc, const char *folder, struct gc_verdict verdict,
                        struct error *error)
{
    g_autoptr(GPtrArray) objects = NULL;
    g_autoptr(GPtrArray) old = g_ptr_array_new();
    int rc = *gc->scope ? 0 : message_list(gc->store, folder, &objects, error);
    if (rc < 0 || !objects)
        return rc;
    FOR_EACH (struct store_object, object, objects)
        if (gc->now - object->modified >= gc->abandoned_after) {
            g_ptr_array_add(old, object);
            verdict.bytes += object->size;
        }
    rc = gc->apply ? message_remove_all(gc->store, old, error) : 0;
    if (rc == 0 && old->len > 0)
        gc_report(gc, folder, &verdict);
    return rc;
}

static int purge_leftovers(struct gc *gc, struct error *error)
{
    struct gc_verdict notes = {.kind = "leftovers", .purge = true, .why = "notes of old renames"};
    struct gc_verdict trials = {.kind = "leftovers", .purge = true, .why = "trials of the store"};
    return purge_folder(gc, FORWARD_FOLDER, notes, error)
               ?: purge_folder(gc, TRIAL_FOLDER, trials, error);
}

static int (*const steps[])(struct gc *gc, struct error *error) = {
    check_archive, read_records, gc_records, gc_jobs, gc_uploads, purge_leftovers,
};

int gc_run(struct gc *gc, struct error *error)
{
    gc->record_scan = record_scan_new();
    gc->items = json_array();
    gc->problems = json_array();
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < G_N_ELEMENTS(steps); i++)
        rc = steps[i](gc, error);
    return rc;
}

void gc_clear(struct gc *gc)
{
    g_clear_pointer(&gc->record_scan, g_ptr_array_unref);
    g_clear_pointer(&gc->items, json_decref);
    g_clear_pointer(&gc->problems, json_decref);
}

void gc_judge_idle(const struct gc *gc, int64_t active, struct gc_verdict *verdict)
{
    int64_t idle = gc->now - CLAMP(active, 0, gc->now);
    g_autofree char *time = text_duration(idle);
    verdict->purge = active > 0 && idle >= gc->abandoned_after;
    if (active > 0)
        g_snprintf(verdict->why, sizeof verdict->why, "idle for %s%s", time,
                   verdict->purge ? "" : "; may be live");
    else
        g_strlcpy(verdict->why, "the server does not tell its age", sizeof verdict->why);
}

void gc_report(struct gc *gc, const char *path, const struct gc_verdict *verdict)
{
    g_autofree char *valid = g_utf8_make_valid(path, -1);
    json_array_append_new(gc->items, json_pack("{ss ss sI sb ss}", "path", valid, "kind",
                                               verdict->kind, "bytes", (json_int_t)verdict->bytes,
                                               "purge", verdict->purge, "why", verdict->why));
}

int gc_go_on(struct gc *gc, const char *path, int rc, const struct error *error)
{
    if (rc == 0 || rc == -ETIMEDOUT || rc == -ECANCELED || rc == -ENXIO)
        return rc;
    g_autofree char *why = g_utf8_make_valid(error->message, -1);
    json_array_append_new(gc->problems, json_pack("{ss ss}", "path", path, "why", why));
    return 0;
}
