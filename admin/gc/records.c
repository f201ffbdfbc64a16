/* The step that purges manifests: expired trash, and what a node began and never finished. Every
 * other state is live. */
#include "admin/gc/gc.h"
#include "backends/archive/object.h"
#include "backends/archive/tidy.h"
#include "base/parallel.h"
#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"
#include "job/part_record.h"

/* The files of `manifest` that no live manifest of the record shares. */
static GPtrArray *own_files(const struct record *record, const struct manifest *manifest)
{
    g_autoptr(GHashTable) shared = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct manifest, other, record->manifests)
        if (other->state != manifest->state)
            FOR_EACH (struct entry, entry, other->entries)
                g_hash_table_add(shared, entry->id.text);
    GPtrArray *files = g_ptr_array_new();
    FOR_EACH (struct entry, entry, manifest->entries)
        if (entry->type == ENTRY_FILE && !g_hash_table_contains(shared, entry->id.text))
            g_ptr_array_add(files, entry);
    return files;
}

static uint64_t total_size(const GPtrArray *files)
{
    uint64_t bytes = 0;
    FOR_EACH (struct entry, entry, files)
        bytes += entry->size;
    return bytes;
}

struct progress {
    struct store *store;
    const GPtrArray *files;
    pthread_mutex_t mutex; /* for the two below */
    int64_t active;
    uint64_t bytes;
};

static int probe_file(void *context, size_t index, struct error *error)
{
    struct progress *progress = context;
    struct store *store = progress->store;
    const struct entry *entry = progress->files->pdata[index];
    /* List uploads before the head request, so that an upload that finishes in between is seen by
     * at least one of them. */
    g_autoptr(GPtrArray) uploads = store_upload_array_new();
    auto_object struct store_object object = {0};
    int rc = store->ops->list_uploads(store, entry->key, uploads, error)
                 ?: store->ops->head(store, entry->key, &object, error);
    if (rc < 0 && rc != -ENOENT)
        return rc;

    LOCK_SCOPE(&progress->mutex);
    progress->active = MAX(progress->active, object.modified);
    progress->bytes += object_has_id(&object, &entry->id) ? object.size : 0;
    FOR_EACH (struct store_upload, upload, uploads) {
        progress->active = MAX(progress->active, upload->active);
        progress->bytes += upload->bytes;
    }
    return 0;
}

/* Sets `*time` to when the record was last written, or to now if it has changed since it was
 * read. */
static int last_change(struct gc *gc, const struct record *record, int64_t *time,
                       struct error *error)
{
    g_autofree char *key = record_key(record->directory, record->name);
    auto_object struct store_object object = {0};
    int rc = gc->store->ops->head(gc->store, key, &object, error);
    *time = g_strcmp0(object.etag, record->etag) == 0 ? object.modified : gc->now;
    return rc == -ENOENT ? 0 : rc;
}

static void judge_trash(const struct gc *gc, const struct manifest *manifest,
                        struct gc_verdict *verdict)
{
    int64_t expires = CLAMP(manifest->expires, 0, INT64_MAX / 2);
    g_autofree char *time = text_duration(ABS(expires - gc->now));
    verdict->purge = expires <= gc->now || gc->empty_trash;
    g_snprintf(verdict->why, sizeof verdict->why,
               expires <= gc->now ? "expired %s ago" : "expires in %s", time);
}

/* Leaves `verdict->kind` NULL for what is live. */
static int judge(struct gc *gc, const struct record *record, const struct manifest *manifest,
                 struct gc_verdict *verdict, struct error *error)
{
    enum manifest_state state = manifest->state;
    if (state != MANIFEST_TRASH && state != MANIFEST_REPLACED && state != MANIFEST_INTENT)
        return 0;
    g_autoptr(GPtrArray) files = own_files(record, manifest);
    if (state == MANIFEST_TRASH) {
        *verdict = (struct gc_verdict){.kind = "trash", .bytes = total_size(files)};
        judge_trash(gc, manifest, verdict);
        return 0;
    }

    /* A mount keeps a replaced generation while open or renamed files still need its objects. */
    struct progress progress = {gc->store, files, PTHREAD_MUTEX_INITIALIZER, 0, 0};
    int rc = last_change(gc, record, &progress.active, error);
    g_autofree char *round = manifest_is_round(manifest) ? part_folder(&manifest->round) : NULL;
    g_autoptr(GPtrArray) answers = NULL;
    if (rc == 0 && round)
        rc = gc_last_written(gc, round, &answers, &progress.active, error);
    if (rc == 0 && state == MANIFEST_INTENT)
        rc = parallel_run(files->len, ARCHIVE_WIDTH, probe_file, &progress, error);
    if (rc < 0)
        return rc;
    *verdict = state == MANIFEST_INTENT
                   ? (struct gc_verdict){.kind = "unfinished", .bytes = progress.bytes}
                   : (struct gc_verdict){.kind = "replaced", .bytes = total_size(files)};
    gc_judge_idle(gc, progress.active, verdict);
    return 0;
}

static int collect(struct gc *gc, struct record *judged, const char *path, struct error *error)
{
    g_autofree struct gc_verdict *verdicts = g_new0(struct gc_verdict, judged->manifests->len);
    g_autoptr(GPtrArray) doomed = g_ptr_array_new();
    for (guint i = 0; i < judged->manifests->len; i++) {
        int rc = judge(gc, judged, judged->manifests->pdata[i], &verdicts[i], error);
        if (rc < 0)
            return rc;
        if (verdicts[i].purge)
            g_ptr_array_add(doomed, judged->manifests->pdata[i]);
    }

    /* Recent garbage is left alone, because the mount that listed it is still deleting it. */
    struct gc_verdict leftovers = {.kind = "leftovers"};
    int64_t changed = gc->now;
    int rc = judged->garbage->len > 0 ? last_change(gc, judged, &changed, error) : 0;
    gc_judge_idle(gc, changed, &leftovers);

    auto_record struct record *record = record_ref(judged);
    if (rc == 0 && gc->apply && (doomed->len > 0 || leftovers.purge))
        rc = archive_purge(gc->store, &record, doomed, error);
    if (rc < 0)
        return rc;

    for (guint i = 0; i < judged->manifests->len; i++) {
        const struct manifest *manifest = judged->manifests->pdata[i];
        if (gc->apply && verdicts[i].purge && record_find_id(record, &manifest->id)) {
            verdicts[i].purge = false;
            g_strlcpy(verdicts[i].why, "a mount has just changed it", sizeof verdicts[i].why);
        }
        if (verdicts[i].kind)
            gc_report(gc, path, &verdicts[i]);
    }
    if (leftovers.purge)
        gc_report(gc, path, &leftovers);
    return 0;
}

int gc_records(struct gc *gc, struct error *error)
{
    FOR_EACH (struct scanned_record, entry, gc->record_scan) {
        g_autofree char *path = entry->record ? record_scan_path(entry->record) : NULL;
        if (!path || !path_within(path, gc->scope))
            continue;
        int rc = gc_go_on(gc, path, collect(gc, entry->record, path, error), error);
        if (rc < 0)
            return rc;
    }
    return 0;
}
