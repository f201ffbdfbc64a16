/* An object is deleted only if it is the one that the record means. Usually its note shows that.
 * Where there is much garbage, one scan shows which of it exists, and fresh garbage that still has
 * its ETag is deleted in batches. */
#include "backends/archive/sweep.h"

#include "backends/archive/object.h"
#include "backends/archive/reference.h"
#include "base/parallel.h"
#include "base/path.h"
#include "base/scope.h"

struct sweep {
    struct store *store;
    GHashTable *live;
    GHashTable *copied;
    GPtrArray *singles;  /* garbage to look at one by one */
    GPtrArray *batched;  /* keys */
    GHashTable *scanned; /* key to ETag, which is "" if the scan does not give it */
    bool fresh;
};

static bool has_copy(const struct sweep *sweep, const struct garbage *garbage)
{
    const struct entry *moved = g_hash_table_lookup(sweep->live, garbage->id.text);
    return moved ? moved->etag != NULL
                 : sweep->copied && g_hash_table_contains(sweep->copied, garbage->id.text);
}

static int delete_single(void *context, size_t index, struct error *error)
{
    const struct sweep *sweep = context;
    struct store *store = sweep->store;
    const struct garbage *garbage = sweep->singles->pdata[index];
    /* A directory's scans have no ETags, but it checks the condition itself. */
    const char *scanned = g_hash_table_lookup(sweep->scanned, garbage->key);
    int rc = sweep->fresh && scanned && !*scanned && garbage->etag && *garbage->etag
                 ? store->ops->remove(store, garbage->key, garbage->etag, error)
                 : -ESTALE;
    if (rc != -ESTALE)
        return rc;

    auto_object struct store_object object = {0};
    rc = store->ops->head(store, garbage->key, &object, error);
    if (rc == -ENOENT)
        return garbage->etag ? 0 : store->ops->upload_abort(store, garbage->key, NULL, error);
    /* Identify the object by the id in its note if it has one, because two objects with the same
     * bytes can have the same ETag. */
    if (rc < 0 || !(object.note ? object_has_id(&object, &garbage->id)
                                : g_strcmp0(object.etag, garbage->etag) == 0))
        return rc;
    rc = store->ops->remove(store, garbage->key, object.etag, error);

    /* A versioned bucket would go on billing it. Only a version that has a copy is deleted. */
    return rc == 0 && object.version && has_copy(sweep, garbage)
               ? store->ops->remove_version(store, garbage->key, object.version, error)
               : rc;
}

static void note_scanned(void *scanned, const struct store_item *item)
{
    g_hash_table_insert(scanned, g_strdup(item->key), g_strdup(item->etag ?: ""));
}

static guint count_within(const GPtrArray *dead, const char *directory)
{
    guint count = 0;
    FOR_EACH (struct garbage, garbage, dead)
        count += path_within(garbage->key, directory);
    return count;
}

/* Takes out of `singles` what a scan of `directory` settles, if it has enough to be worth one. */
static int survey(struct sweep *sweep, const char *directory, struct error *error)
{
    if (count_within(sweep->singles, directory) < MANY_FILES)
        return 0;
    int rc = sweep->store->ops->scan(sweep->store, directory, note_scanned, sweep->scanned, error);
    for (guint i = sweep->singles->len; rc == 0 && i-- > 0;) {
        const struct garbage *garbage = sweep->singles->pdata[i];
        if (!garbage->etag || !path_within(garbage->key, directory) ||
            g_str_equal(garbage->key, directory))
            continue;
        const char *etag = g_hash_table_lookup(sweep->scanned, garbage->key);
        bool certain = sweep->fresh && etag && *etag && g_str_equal(etag, garbage->etag) &&
                       !has_copy(sweep, garbage);
        if (certain)
            g_ptr_array_add(sweep->batched, garbage->key);
        if (certain || !etag)
            g_ptr_array_remove_index_fast(sweep->singles, i);
    }
    return rc;
}

static int delete_garbage(struct store *store, const struct record *record, GHashTable *copied,
                          bool fresh, struct error *error)
{
    g_autoptr(GHashTable) live = record_index_files(record, false);
    g_autoptr(GPtrArray) references = g_ptr_array_new();
    g_autoptr(GPtrArray) singles = g_ptr_array_new();
    FOR_EACH (struct garbage, garbage, record->garbage) {
        const struct entry *entry = g_hash_table_lookup(live, garbage->id.text);
        if (!entry || !g_str_equal(entry->key, garbage->key))
            g_ptr_array_add(garbage->owner ? references : singles, garbage);
    }
    /* Where a key has two claims, only the note can tell whose object it is. */
    g_autoptr(GHashTable) kept = record_referred_keys(record);
    FOR_EACH_VALUE (struct entry, entry, live)
        g_hash_table_add(kept, entry->key);
    FOR_EACH (struct garbage, garbage, singles)
        fresh &= !garbage->etag || !*garbage->etag || !g_hash_table_contains(kept, garbage->key);
    g_autoptr(GPtrArray) batched = g_ptr_array_new();
    g_autoptr(GHashTable) scanned = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    struct sweep sweep = {store, live, copied, singles, batched, scanned, fresh};
    g_autofree char *own = path_join(record->directory, record->name);
    return survey(&sweep, DATA_FOLDER, error)
               ?: survey(&sweep, own, error)
               ?: store_remove_all(store, batched, error)
               ?: parallel_run(singles->len, ARCHIVE_WIDTH, delete_single, &sweep, error)
               ?: reference_drop(store, references, error);
}

static int strike_garbage(struct record *record, void *context, struct error *error G_GNUC_UNUSED)
{
    const struct record *swept = context;
    if (g_strcmp0(record->etag, swept->etag) != 0)
        return 0;
    g_ptr_array_set_size(record->garbage, 0);
    return 1;
}

int archive_sweep(struct store *store, struct record **record, GHashTable *copied, bool fresh,
                  struct error *error)
{
    int rc = 0;
    for (; rc == 0 && (*record)->garbage->len > 0; fresh = false) {
        auto_record struct record *swept = record_ref(*record);
        rc = delete_garbage(store, swept, copied, fresh, error)
                 ?: record_update(store, record, strike_garbage, swept, error);
    }
    return rc;
}
