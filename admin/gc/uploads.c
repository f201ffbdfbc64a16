/* The step that aborts multipart uploads which belong to no intent. S3 does not say who began an
 * upload, so one counts as ours only if its key is one that ckptfs writes. */
#include "admin/gc/gc.h"
#include "base/path.h"
#include "base/scope.h"

struct claims {
    GHashTable *intended; /* keys that an intent names; records.c purges their uploads */
    GHashTable *awaited;  /* keys to which tidying is yet to copy an object */
};

static void add_claims(const struct claims *claims, const struct record *record)
{
    FOR_EACH (struct manifest, manifest, record->manifests)
        FOR_EACH (struct entry, entry, manifest->entries)
            if (entry->key && manifest->state == MANIFEST_INTENT)
                g_hash_table_add(claims->intended, entry->key);
            else if (entry->key && path_within(entry->key, ARCHIVE_OWN))
                g_hash_table_add(claims->awaited, record_own_key(record, entry));
}

static int collect(struct gc *gc, const struct claims *claims, const struct store_upload *upload,
                   struct error *error)
{
    struct gc_verdict verdict = {"upload", upload->bytes, false, "may be another tool's"};
    if (upload->ours || path_within(upload->key, ARCHIVE_OWN) ||
        g_hash_table_contains(claims->awaited, upload->key))
        gc_judge_idle(gc, upload->active, &verdict);
    int rc = verdict.purge && gc->apply
                 ? gc->store->ops->upload_abort(gc->store, upload->key, upload->id, error)
                 : 0;
    if (rc == 0)
        gc_report(gc, upload->key, &verdict);
    return gc_go_on(gc, upload->key, rc, error);
}

int gc_uploads(struct gc *gc, struct error *error)
{
    g_autoptr(GPtrArray) uploads = store_upload_array_new();
    int rc = gc->store->ops->list_uploads(gc->store, NULL, uploads, error);
    if (rc < 0)
        return gc_go_on(gc, gc->scope, rc, error);

    g_autoptr(GHashTable) intended = g_hash_table_new(g_str_hash, g_str_equal);
    g_autoptr(GHashTable) awaited = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    struct claims claims = {intended, awaited};
    FOR_EACH (struct scanned_record, entry, gc->record_scan)
        if (entry->record)
            add_claims(&claims, entry->record);
    FOR_EACH (struct store_upload, upload, uploads)
        if (rc == 0 && path_within(upload->key, gc->scope) &&
            !g_hash_table_contains(intended, upload->key))
            rc = collect(gc, &claims, upload, error);
    return rc;
}
