/* The normal sequence:
 *   1. Each new file gets a key: its own path if that is free, else a spare one.
 *   2. An intent that lists those keys is added to the record, which hides and reserves them.
 *   3. The objects are copied or sent, never over an existing one, the framework's marker last.
 *   4. Every object is confirmed to be there.
 *   5. One conditional write turns the intent into the current manifest.
 *
 * Stopped before 5, other nodes still see the previous generation, and a second call picks up the
 * objects and parts that are there. If another node commits meanwhile, it removes our intent; we
 * then start again, and end as a conflict. */
#include <errno.h>

#include "backends/archive/archive.h"
#include "backends/archive/bundle.h"
#include "backends/archive/husk.h"
#include "backends/archive/object.h"
#include "backends/archive/reference.h"
#include "backends/archive/tags.h"
#include "backends/archive/tidy.h"
#include "base/parallel.h"
#include "base/path.h"
#include "base/scope.h"

struct committer {
    struct store *store;
    const struct commit *commit;
    struct record *record;     /* as it was when keys were picked */
    struct manifest *manifest; /* private: gains keys, ETags and checksums */
    GHashTable *shared;        /* entry id to the entry of an earlier generation that has it */
    GHashTable *taken;         /* keys that the record uses for other objects */
    GPtrArray *missing;        /* the entries of `manifest` that are not shared */
};

static void free_origin(void *origin)
{
    record_unref(((struct origin *)origin)->record);
    g_free(origin);
}

GHashTable *origins_new(void)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, g_free, free_origin);
}

void origins_add(GHashTable *origins, const struct token *id, struct record *record,
                 const struct entry *entry)
{
    struct origin origin = {record_ref(record), entry};
    g_hash_table_insert(origins, g_strdup(id->text), g_memdup2(&origin, sizeof origin));
}

static void note_objects(struct committer *committer, const struct record *record)
{
    FOR_EACH (struct manifest, manifest, record->manifests) {
        if (token_equal(&manifest->id, &committer->manifest->id))
            continue;
        FOR_EACH (struct entry, entry, manifest->entries) {
            if (entry->type != ENTRY_FILE)
                continue;
            g_hash_table_add(committer->taken, entry->key);
            if (entry->etag && manifest->state != MANIFEST_INTENT)
                g_hash_table_insert(committer->shared, entry->id.text, entry);
        }
    }
    FOR_EACH (struct garbage, garbage, record->garbage)
        g_hash_table_add(committer->taken, garbage->key);
    FOR_EACH (struct reference, reference, record->references)
        g_hash_table_add(committer->taken, reference->key);
}

static void survey_record(struct committer *committer)
{
    note_objects(committer, committer->record);
    if (committer->commit->whole)
        note_objects(committer, committer->commit->whole);
    FOR_EACH (struct entry, entry, committer->manifest->entries) {
        if (entry->type != ENTRY_FILE)
            continue;
        const struct entry *earlier = g_hash_table_lookup(committer->shared, entry->id.text);
        entry_set_object(entry,
                         earlier ? earlier : &(struct entry){.block_size = entry->block_size});
        if (!earlier)
            g_ptr_array_add(committer->missing, entry);
    }
}

/* 1 if the key is free or already holds this entry, whose ETag is then set. */
static int try_key(struct store *store, struct entry *entry, const char *key, struct error *error)
{
    auto_object struct store_object object = {0};
    int rc = store->ops->head(store, key, &object, error);
    if (rc < 0 && rc != -ENOENT)
        return rc;
    if (rc == 0 && !(object_has_id(&object, &entry->id) && object.size == entry->size))
        return 0;
    entry->key = g_strdup(key);
    entry->etag = g_steal_pointer(&object.etag);
    return 1;
}

/* Listings do not read the records of parts. So an uncommitted object of a part is hidden from them
 * only if its path is covered by the round's intent in the save's record. */
static bool is_hidden(const struct committer *committer, const struct entry *entry)
{
    if (!committer->commit->whole)
        return true;
    const struct manifest *round =
        record_find_id(committer->commit->whole, &committer->manifest->round);
    FOR_EACH (struct entry, cover, round->entries)
        if (path_within(entry->path, cover->path))
            return true;
    return false;
}

static int pick_key(void *context, size_t index, struct error *error)
{
    struct committer *committer = context;
    struct entry *entry = committer->missing->pdata[index];
    g_autofree char *own = record_own_key(committer->record, entry);
    g_autofree char *spare = record_spare_key(entry);
    int rc = g_hash_table_contains(committer->taken, own) || !is_hidden(committer, entry)
                 ? 0
                 : try_key(committer->store, entry, own, error);
    if (rc == 0)
        rc = try_key(committer->store, entry, spare, error);
    if (rc <= 0)
        return rc ?: error_set(error, OBJECT_GONE, "%s holds something else", spare);
    const struct origin *origin = g_hash_table_lookup(committer->commit->origins, entry->id.text);
    rc = entry->etag ? 0 : reference_is_needed(committer->store, origin, error);
    if (rc > 0)
        reference_assign(entry, origin);
    return MIN(rc, 0);
}

static int add_intent(struct record *record, void *context, struct error *error G_GNUC_UNUSED)
{
    struct committer *committer = context;
    struct manifest *earlier = record_find_id(record, &committer->manifest->id);
    if (earlier)
        g_ptr_array_remove(record->manifests, earlier);
    struct manifest *intent = manifest_copy(committer->manifest);
    intent->state = MANIFEST_INTENT;
    g_ptr_array_add(record->manifests, intent);
    return 1;
}

struct transfer {
    struct committer *committer;
    GPtrArray *entries;
    bool *copied; /* for each; the others are sent from disk */
};

static int copy_from_origin(void *context, size_t index, struct error *error)
{
    struct transfer *transfer = context;
    const struct commit *commit = transfer->committer->commit;
    struct entry *entry = transfer->entries->pdata[index];
    const struct origin *found = g_hash_table_lookup(commit->origins, entry->id.text);
    const struct entry *origin = found ? found->entry : NULL;
    if (!origin)
        return 0;
    if (!entry->etag) {
        g_autofree char *note = object_note(entry);
        struct store_write write = {.note = note, .if_absent = true, .tags = commit->tags};
        int rc = object_copy(transfer->committer->store, origin, entry->key, &entry->id, &write,
                             &entry->etag, error);
        if (rc < 0)
            return rc == OBJECT_GONE || rc == STORE_COLD ? 0 : rc;
    }
    entry->block_size = origin->block_size;
    entry->crcs = origin->crcs ? g_bytes_ref(origin->crcs) : NULL;
    transfer->copied[index] = true;
    commit->source->advance(commit->source->context, entry->size);
    return 0;
}

static int store_objects(struct committer *committer, bool marker, struct error *error)
{
    g_autoptr(GPtrArray) entries = g_ptr_array_new();
    FOR_EACH (struct entry, entry, committer->missing)
        if (!entry->owner && (g_strcmp0(entry->path, committer->manifest->marker) == 0) == marker)
            g_ptr_array_add(entries, entry);
    g_autofree bool *copied = g_new0(bool, entries->len);
    struct transfer transfer = {committer, entries, copied};
    int rc = parallel_run(entries->len, ARCHIVE_WIDTH, copy_from_origin, &transfer, error);
    if (rc < 0)
        return rc;

    g_autofree struct upload *uploads = g_new(struct upload, entries->len);
    g_autoptr(GPtrArray) notes = g_ptr_array_new_with_free_func(g_free);
    for (guint i = 0; i < entries->len; i++) {
        struct entry *entry = entries->pdata[i];
        if (copied[i])
            continue;
        char *note = object_note(entry);
        uploads[notes->len] = (struct upload){
            entry, {.note = note, .if_absent = true, .tags = committer->commit->tags}};
        g_ptr_array_add(notes, note);
    }
    return upload_files(committer->store, committer->commit->source, uploads, notes->len, error);
}

static void supersede(struct record *record, const struct commit *commit, bool contested)
{
    FOR_EACH (struct manifest, manifest, record->manifests) {
        bool ours = token_equal(&manifest->writer, &commit->manifest->writer);
        if (manifest->state == MANIFEST_CURRENT && (contested || commit->trash_replaced)) {
            manifest->state = MANIFEST_TRASH;
            manifest->expires = commit->trash_expires;
        } else if (manifest->state == MANIFEST_CURRENT || manifest->state == MANIFEST_INTENT ||
                   (manifest->state == MANIFEST_CONFLICT && ours)) {
            manifest->state = MANIFEST_REPLACED;
        }
    }
}

static bool is_done(const struct manifest *stored, const struct commit *commit)
{
    return stored && (stored->state == MANIFEST_CURRENT ||
                      (stored->state == MANIFEST_CONFLICT && !commit->overrule));
}

static int publish(struct record *record, void *context, struct error *error)
{
    struct committer *committer = context;
    const struct commit *commit = committer->commit;
    struct manifest *stored = record_find_id(record, &commit->manifest->id);
    if (is_done(stored, commit))
        return 0;
    /* Whoever changed the record since may have moved or deleted the objects that we confirmed. */
    if (g_strcmp0(record->etag, committer->record->etag) != 0)
        return error_set(error, -EAGAIN, "another node changed it during the upload");
    if (stored)
        g_ptr_array_remove(record->manifests, stored);

    const struct manifest *current = record_find(record, MANIFEST_CURRENT);
    bool contested = current && !(commit->base && token_equal(&current->id, &commit->base->id)) &&
                     !token_equal(&current->writer, &commit->manifest->writer);
    bool wins = !contested || commit->overrule || commit->manifest->kind == KIND_DIRECTORY;
    if (wins)
        supersede(record, commit, contested && commit->overrule);
    struct manifest *published = manifest_copy(committer->manifest);
    published->state = wins ? MANIFEST_CURRENT : MANIFEST_CONFLICT;
    g_ptr_array_add(record->manifests, published);

    /* A replaced manifest with no objects leaves nothing to delete. */
    for (guint i = record->manifests->len; i-- > 0;) {
        const struct manifest *manifest = record->manifests->pdata[i];
        if (manifest->state == MANIFEST_REPLACED &&
            (manifest->kind == KIND_DIRECTORY || manifest->kind == KIND_SYMLINK))
            g_ptr_array_remove_index(record->manifests, i);
    }
    return 1;
}

static int refer(struct committer *committer, struct record **record, struct error *error)
{
    int rc = reference_make(committer->store, record, committer->missing,
                            committer->commit->origins, error);
    const struct manifest *intent = record_find_id(*record, &committer->manifest->id);
    if (rc == 0 && !(intent && intent->state == MANIFEST_INTENT))
        return error_set(error, -EAGAIN, "another node changed it during the upload");
    return rc
               ?: tags_follow_references(committer->store, committer->manifest, committer->missing,
                                         error);
}

static int send_data(struct committer *committer, struct record **record, struct error *error)
{
    int rc = parallel_run(committer->missing->len, ARCHIVE_WIDTH, pick_key, committer, error);
    if (rc == 0)
        rc = record_update(committer->store, record, add_intent, committer, error);
    if (rc == 0)
        rc = refer(committer, record, error);
    if (rc == 0)
        rc = store_objects(committer, false, error);
    if (rc == 0)
        rc = store_objects(committer, true, error);
    return rc;
}

/* Whether a directory's commit can be skipped because only its mtime differs. Every node of a job
 * creates the run's directories, and each save changes their mtimes. */
static bool can_defer(const struct record *record, const struct commit *commit)
{
    const struct manifest *current = record_find(record, MANIFEST_CURRENT);
    if (!current || commit->manifest->kind != KIND_DIRECTORY || !(commit->defers || !commit->base))
        return false;
    struct entry ours = *manifest_first(commit->manifest);
    ours.mtime = manifest_first(current)->mtime;
    return entry_same(&ours, manifest_first(current));
}

int archive_commit(struct store *store, const struct commit *commit, struct record **record,
                   struct error *error)
{
    int rc = record_load(store, commit->directory, commit->name, record, error);
    if (rc < 0 || is_done(record_find_id(*record, &commit->manifest->id), commit) ||
        can_defer(*record, commit))
        return rc;

    auto_record struct record *surveyed = record_ref(*record);
    auto_manifest struct manifest *manifest = manifest_copy(commit->manifest);
    g_autoptr(GHashTable) shared = g_hash_table_new(g_str_hash, g_str_equal);
    g_autoptr(GHashTable) taken = g_hash_table_new(g_str_hash, g_str_equal);
    g_autoptr(GPtrArray) missing = g_ptr_array_new();
    struct committer committer = {store, commit, surveyed, manifest, shared, taken, missing};
    survey_record(&committer);

    if (missing->len > 0)
        rc = send_data(&committer, record, error);
    if (rc == 0)
        rc = object_confirm_all(store, manifest, error);
    if (rc == 0)
        rc = tags_follow_pin(store, record_find(surveyed, MANIFEST_CURRENT), manifest, error);
    if (rc < 0)
        return rc;
    auto_record struct record *confirmed = record_ref(*record);
    committer.record = confirmed;
    return record_update(store, record, publish, &committer, error);
}

struct shift {
    const struct token *id;
    enum manifest_state from;
    enum manifest_state to;
    int64_t expires;
};

static int shift_manifest(struct record *record, void *context, struct error *error)
{
    const struct shift *shift = context;
    struct manifest *manifest = record_find_id(record, shift->id);
    if (!manifest || manifest->state != shift->from)
        return 0;
    if (shift->to == MANIFEST_CURRENT && record_find(record, MANIFEST_CURRENT))
        return error_set(error, -EEXIST, "the archive has a newer save under that name");
    record_retire(record, manifest, shift->to, shift->expires);
    return 1;
}

int archive_remove_marker(struct store *store, const char *directory, const char *path,
                          struct error *error)
{
    g_autofree char *key = path_join(directory, path);
    return store->ops->remove_marker ? store->ops->remove_marker(store, key, error) : 0;
}

int archive_shift(struct store *store, struct record **record, const struct token *id,
                  enum manifest_state from, enum manifest_state to, int64_t expires,
                  struct error *error)
{
    const struct manifest *leaving = from == MANIFEST_CURRENT ? record_find_id(*record, id) : NULL;
    int rc = 0;
    if (leaving && (leaving->adopted || leaving->kind == KIND_DIRECTORY))
        FOR_EACH (struct entry, entry, leaving->entries)
            if (entry->type == ENTRY_DIRECTORY)
                rc = rc ?: archive_remove_marker(store, (*record)->directory, entry->path, error);
    g_autofree char *inside = leaving && leaving->kind == KIND_DIRECTORY
                                  ? record_own_key(*record, manifest_first(leaving))
                                  : NULL;
    if (inside)
        rc = rc ?: bundle_remove_all(store, inside, error);
    if (leaving && to == MANIFEST_TRASH && archive_leaves_in_place(store, *record, leaving))
        rc = rc ?: husk_mark(store, (*record)->directory, "", error);
    struct shift shift = {id, from, to, expires};
    return rc ?: record_update(store, record, shift_manifest, &shift, error);
}
