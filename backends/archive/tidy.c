/* Deletes a record's unneeded objects and moves the rest to their final keys. It works in
 * steps that can each be stopped and repeated:
 *   1. Manifests that are done with leave the record, and their keys join its garbage.
 *   2. Garbage is deleted, then struck from the record.
 *   3. Objects of the trash, of conflicts and of manifests that are still needed move to spare
 *      keys, which frees their paths.
 *   4. Current objects under spare keys move to their own paths.
 * A move is a copy, one change of the record, and then the old key is garbage. So every manifest
 * can be read whole at every moment. No object moves that has left standard storage: it may be
 * cold, and a copy would cost its retrieval and the rest of its minimum duration. Where moves are
 * dear, and for a directory of many files, step 3 frees only the paths that step 4 wants.
 */
#include "backends/archive/tidy.h"

#include <errno.h>
#include <stdatomic.h>

#include "backends/archive/archive.h"
#include "backends/archive/husk.h"
#include "backends/archive/object.h"
#include "backends/archive/reference.h"
#include "backends/archive/sweep.h"
#include "backends/archive/tags.h"
#include "base/clock.h"
#include "base/parallel.h"
#include "base/path.h"
#include "base/scope.h"

static bool is_finished(const struct manifest *manifest, const struct tidying *tidying)
{
    if (manifest->state == MANIFEST_INTENT)
        return manifest->expires ? manifest->expires <= tidying->now
                                 : token_equal(&manifest->writer, &tidying->writer);
    if (manifest->state != MANIFEST_REPLACED &&
        (manifest->state != MANIFEST_TRASH || manifest->expires > tidying->now))
        return false;
    FOR_EACH (struct entry, entry, manifest->entries)
        if (tidying->needed && g_hash_table_contains(tidying->needed, entry->id.text))
            return false;
    return true;
}

/* Turns the objects that only these manifests had into garbage. */
static int discard(struct record *record, const GPtrArray *dropped)
{
    g_autoptr(GHashTable) seen = record_index_files(record, false);
    g_autoptr(GHashTable) referred = record_referred_keys(record);
    FOR_EACH (struct manifest, manifest, dropped)
        FOR_EACH (struct entry, entry, manifest->entries) {
            if (entry->type != ENTRY_FILE || g_hash_table_contains(seen, entry->id.text))
                continue;
            g_hash_table_insert(seen, entry->id.text, entry);
            if (entry->owner)
                record_add_garbage(record, entry->key, &entry->id, entry->etag)->owner =
                    g_strdup(entry->owner);
            if (entry->owner || g_hash_table_contains(referred, entry->key))
                continue;
            /* A move that was cut short leaves a copy under the other key. */
            g_autofree char *other = path_within(entry->key, ARCHIVE_OWN)
                                         ? record_own_key(record, entry)
                                         : record_spare_key(entry);
            record_add_garbage(record, entry->key, entry_note_id(entry), entry->etag);
            record_add_garbage(record, other, &entry->id, "");
        }
    return dropped->len > 0;
}

static bool is_crowded(const struct record *record, const struct manifest *manifest)
{
    return manifest->entries->len > MANY_FILES &&
           g_str_equal(manifest_first(manifest)->path, record->name);
}

bool archive_leaves_in_place(const struct store *store, const struct record *record,
                             const struct manifest *manifest)
{
    return store_moves_are_dear(store) || is_crowded(record, manifest);
}

/* The manifests to take out of a record: those that are finished, or else the `doomed` of the
 * version that was `judged`. */
struct dropping {
    const struct store *store;
    const struct tidying *tidying;
    const struct record *judged;
    const GPtrArray *doomed;
    bool fresh;    /* the result: all of the record's garbage is from this change */
    bool in_place; /* and some of it was left in place as trash */
};

static bool is_doomed(const struct dropping *dropping, const struct record *record,
                      const struct manifest *manifest)
{
    if (dropping->tidying)
        return is_finished(manifest, dropping->tidying);
    FOR_EACH (struct manifest, doomed, dropping->doomed)
        if (token_equal(&doomed->id, &manifest->id))
            return g_strcmp0(record->etag, dropping->judged->etag) == 0;
    return false;
}

static int drop_manifests(struct record *record, void *context, struct error *error G_GNUC_UNUSED)
{
    struct dropping *dropping = context;
    g_autoptr(GPtrArray) dropped = manifest_array_new();
    dropping->fresh = record->garbage->len == 0;
    for (guint i = record->manifests->len; i-- > 0;) {
        const struct manifest *manifest = record->manifests->pdata[i];
        if (!is_doomed(dropping, record, manifest))
            continue;
        dropping->in_place |= manifest->state == MANIFEST_TRASH &&
                              archive_leaves_in_place(dropping->store, record, manifest);
        g_ptr_array_add(dropped, g_ptr_array_steal_index(record->manifests, i));
    }
    return discard(record, dropped);
}

static int drop_and_sweep(struct store *store, struct record **record, struct dropping *dropping,
                          struct error *error)
{
    GHashTable *copied = dropping->tidying ? dropping->tidying->copied : NULL;
    int rc = record_update(store, record, drop_manifests, dropping, error)
                 ?: archive_sweep(store, record, copied, dropping->fresh, error);
    return rc == 0 && dropping->in_place ? husk_unmark(store, (*record)->directory, error) : rc;
}

static bool may_lie(const struct store *store, const struct record *record,
                    const struct manifest *manifest, const struct tidying *tidying)
{
    return store_moves_are_dear(store) || (is_crowded(record, manifest) && !tidying->vacates);
}

/* A quick look, which spares most records the tables of find_misplaced(). */
static bool may_have_misplaced(const struct store *store, const struct record *record,
                               const struct tidying *tidying, bool inward)
{
    const struct manifest *current = record_find(record, MANIFEST_CURRENT);
    FOR_EACH (struct manifest, manifest, record->manifests) {
        if ((manifest == current) != inward ||
            (!current && may_lie(store, record, manifest, tidying)))
            continue;
        FOR_EACH (struct entry, entry, manifest->entries)
            if (entry->etag && path_within(entry->key, ARCHIVE_OWN) == inward)
                return true;
    }
    return false;
}

/* Copies of the entries that should move to their own paths, or else away from them. */
static GPtrArray *find_misplaced(const struct store *store, const struct record *record,
                                 const struct tidying *tidying, bool inward)
{
    GPtrArray *misplaced = g_ptr_array_new_with_free_func((GDestroyNotify)entry_free);
    if (!may_have_misplaced(store, record, tidying, inward))
        return misplaced;
    g_autoptr(GHashTable) current = record_index_files(record, true);
    g_autoptr(GHashTable) seen = g_hash_table_new(g_str_hash, g_str_equal);
    g_autoptr(GHashTable) held = record_referred_keys(record);
    FOR_EACH (struct manifest, manifest, record->manifests)
        FOR_EACH (struct entry, entry, manifest->entries)
            if (entry->stays)
                g_hash_table_add(held, entry->key);
    g_autoptr(GHashTable) wanted = manifest_paths(record_find(record, MANIFEST_CURRENT));
    FOR_EACH (struct manifest, manifest, record->manifests)
        FOR_EACH (struct entry, entry, manifest->entries) {
            if (manifest->state == MANIFEST_INTENT || !entry->etag ||
                g_hash_table_contains(held, entry->key) ||
                g_hash_table_contains(current, entry->id.text) != inward ||
                path_within(entry->key, ARCHIVE_OWN) != inward)
                continue;
            g_autofree char *own = record_own_key(record, entry);
            bool useful = inward ? !g_hash_table_contains(held, own)
                                 : !may_lie(store, record, manifest, tidying) ||
                                       g_hash_table_contains(wanted, entry->path);
            if (useful && g_hash_table_add(seen, entry->id.text))
                g_ptr_array_add(misplaced, entry_copy(entry));
        }
    return misplaced;
}

struct move {
    struct store *store;
    const struct record *record;
    bool inward;
    GPtrArray *entries; /* each gains its new key and ETag once it is copied */
    atomic_bool blocked;
};

/* An object stays at its key if it has left standard storage, or if a lifecycle rule has deleted
 * it. */
static int decide_stay(struct store *store, struct entry *entry, bool inward, struct error *error)
{
    auto_object struct store_object object = {0};
    int rc = store->ops->head(store, entry->key, &object, error);
    /* On some buckets, every object begins in another class. */
    bool aged =
        object.storage != STORE_STANDARD && (!inward || clock_wall() - object.modified > DAY);
    entry->stays = (rc == -ENOENT && !inward) || (rc == 0 && aged);
    return rc == -ENOENT ? 0 : rc;
}

static int copy_entry(void *context, size_t index, struct error *error)
{
    struct move *move = context;
    struct entry *entry = move->entries->pdata[index];
    int rc = decide_stay(move->store, entry, move->inward, error);
    if (rc < 0 || entry->stays)
        return rc;

    g_auto(GStrv) tags = NULL;
    rc = tags_read(move->store, entry->key, &tags, error);
    g_autofree char *key =
        move->inward ? record_own_key(move->record, entry) : record_spare_key(entry);
    g_autofree char *note = object_note(entry);
    struct store_write write = {.note = note, .if_absent = true, .tags = tags};
    char *etag = NULL;
    if (rc == 0)
        rc = object_copy(move->store, entry, key, &entry->id, &write, &etag, error);
    auto_object struct store_object rival = {0};
    if (rc == -ESTALE && move->store->ops->head(move->store, key, &rival, error) == -ENOENT)
        return error_set(error, -EPROTO,
                         "%s refuses a copy to %s (HTTP 412), although that key is free; see "
                         "`ckptfs doctor`",
                         move->store->location, key);
    if (rc == -ESTALE || rc == -ENOENT || rc == OBJECT_GONE || rc == STORE_COLD) {
        move->blocked = true;
        return 0;
    }
    if (rc < 0)
        return rc;
    g_free(entry->key);
    g_free(entry->etag);
    entry->key = g_steal_pointer(&key);
    entry->etag = etag;
    entry->note_id = (struct token){""};
    return 0;
}

static int record_moves(struct record *record, void *context, struct error *error G_GNUC_UNUSED)
{
    const struct move *move = context;
    g_autoptr(GHashTable) copies = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct entry, entry, move->entries)
        g_hash_table_insert(copies, entry->id.text, entry);

    guint garbage_before = record->garbage->len;
    bool marked = false;
    g_autoptr(GHashTable) referred = record_referred_keys(record);
    g_autoptr(GHashTable) seen = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct manifest, manifest, record->manifests)
        FOR_EACH (struct entry, entry, manifest->entries) {
            const struct entry *copy = g_hash_table_lookup(copies, entry->id.text);
            if (!copy || g_hash_table_contains(referred, entry->key))
                continue;
            bool first = g_hash_table_add(seen, entry->id.text);
            bool same_key = g_str_equal(copy->key, entry->key);
            if (same_key && copy->stays && !entry->stays)
                marked = entry->stays = true;
            if (same_key || copy->stays)
                continue;
            if (first)
                record_add_garbage(record, entry->key, entry_note_id(entry), entry->etag);
            entry_set_object(entry, copy);
        }
    /* Another node dropped these while they were being copied. */
    FOR_EACH (struct entry, copy, move->entries)
        if (!g_hash_table_contains(seen, copy->id.text))
            record_add_garbage(record, copy->key, &copy->id, copy->etag);
    return marked || record->garbage->len > garbage_before;
}

static int move_objects(struct store *store, struct record **record, const struct tidying *tidying,
                        bool inward, bool *blocked, struct error *error)
{
    g_autoptr(GPtrArray) entries = find_misplaced(store, *record, tidying, inward);
    struct move move = {store, *record, inward, entries, false};
    int rc = parallel_run(entries->len, ARCHIVE_WIDTH, copy_entry, &move, error);
    *blocked |= move.blocked;
    if (rc == 0)
        rc = record_update(store, record, record_moves, &move, error);
    return rc < 0 ? rc : archive_sweep(store, record, NULL, false, error);
}

int archive_tidy(struct store *store, struct record **record, const struct tidying *tidying,
                 struct error *error)
{
    /* Reload first: an old version of the record may show as trash what has since been
     * undeleted. */
    struct record *latest;
    int rc = record_load(store, (*record)->directory, (*record)->name, &latest, error);
    if (rc < 0)
        return rc;
    record_unref(*record);
    *record = latest;

    bool blocked = false;
    rc = drop_and_sweep(store, record, &(struct dropping){store, .tidying = tidying}, error)
             ?: move_objects(store, record, tidying, false, &blocked, error)
             ?: move_objects(store, record, tidying, true, &blocked, error);
    if (rc == 0 && blocked)
        return error_set(error, -EBUSY,
                         "some of its objects cannot be moved: they are cold or missing, or "
                         "another tool's objects are at their paths");
    return rc;
}

bool archive_is_untidy(const struct store *store, const struct record *record,
                       const struct tidying *tidying)
{
    FOR_EACH (struct manifest, manifest, record->manifests)
        if (is_finished(manifest, tidying))
            return true;
    g_autoptr(GPtrArray) outward = find_misplaced(store, record, tidying, false);
    g_autoptr(GPtrArray) inward = find_misplaced(store, record, tidying, true);
    return record->garbage->len + outward->len + inward->len > 0;
}

int archive_purge(struct store *store, struct record **record, GPtrArray *doomed,
                  struct error *error)
{
    auto_record struct record *judged = record_ref(*record);
    return drop_and_sweep(store, record,
                          &(struct dropping){store, .judged = judged, .doomed = doomed}, error);
}
