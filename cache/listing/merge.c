/* Each record of the listing is compared with the unit of the same name:
 *   - If a task on the unit ended after the listing began, the listing may be out of date, so the
 *     unit is left alone.
 *   - If the unit has local changes, it only stores the record. Its commit may later lose as a
 *     conflict.
 *   - Otherwise the record's current manifest is installed as stubs. If there is none, the unit is
 *     removed from the tree.
 * Files that are already in the tree, but unknown to the index, are kept if they match. */
#include "cache/listing/merge.h"

#include <fcntl.h>

#include "backends/archive/archive.h"
#include "base/file.h"
#include "base/log.h"
#include "base/path.h"
#include "cache/disk/held.h"
#include "cache/disk/tree.h"
#include "cache/fetch/cold.h"
#include "cache/mirror/on_commit.h"
#include "cache/model/contents.h"
#include "cache/model/drop.h"
#include "cache/model/folder.h"
#include "cache/model/foreign.h"
#include "cache/model/install.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/model/part.h"

/* How long to leave the tidying of a record to the node that changed it. */
#define TIDY_GRACE (10 * MINUTE)

struct merger {
    struct cache *cache;
    const char *directory;
    uint64_t syncs;   /* cache->syncs when the listing began */
    GHashTable *seen; /* keys of units */
    bool lags;        /* the tree could not be made to show some change yet */
};

static bool has_own_changes(const struct unit *unit)
{
    if (unit_is_orphan(unit) || part_has_landed(unit))
        return false;
    bool unarchived = unit->sealed && !unit_is_removed(unit) && !unit->foreign &&
                      !token_equal(&unit->sealed->id, &unit->base);
    return unit_is_dirty(unit) || unit_is_torn(unit) || unit_is_due(unit) || unit->sending ||
           unarchived || (unit_is_removed(unit) && unit->members->len > 0);
}

static void postpone_tidying(const struct cache *cache, struct unit *unit)
{
    /* This node may have committed it without getting to tell its index. */
    const struct manifest *current = unit_current(unit);
    bool ours = unit->owns_tidying || (current && token_equal(&current->writer, &cache->disk->id));
    if (unit->tidy_at == TIDY_NOW && !ours)
        unit->tidy_at = clock_wall() + TIDY_GRACE;
}

static void learn_record(struct cache *cache, struct unit *unit, const struct record *record)
{
    if (unit->record && g_strcmp0(unit->record->etag, record->etag) == 0)
        return;
    unit_set_record(cache, unit, record);
    postpone_tidying(cache, unit);
}

static void take_as_base(struct cache *cache, struct unit *unit, const struct record *record,
                         struct manifest *current)
{
    unit->base = current->id;
    unit->foreign = false;
    unit_set_presence(cache, unit, PRESENT);
    if (unit_is_orphan(unit))
        unit_set_tree(cache, unit, TREE_SETTLED);
    unit_set_sealed(cache, unit, current);
    unit_set_record(cache, unit, record);
    members_from_sealed(cache, unit);
}

/* For each file of the manifest that matches a file in the tree, copies that file's content id.
 * Returns how many entries matched. */
static int recognise(struct cache *cache, const char *directory, struct manifest *manifest)
{
    int matches = 0;
    FOR_EACH (struct entry, entry, manifest->entries) {
        g_autofree char *path = path_join(directory, entry->path);
        struct stat attributes;
        struct mark mark;
        int rc = tree_stat(cache->disk, path, &attributes, &mark);
        if (file_is_missing(rc))
            continue;
        if (rc < 0)
            return rc;
        bool same_file = entry->type == ENTRY_FILE && mark_exists(&mark) &&
                         (uint64_t)attributes.st_size == entry->size &&
                         clock_from_timespec(attributes.st_mtim) == entry->mtime;
        if (same_file)
            entry->content = mark.content;
        matches += same_file || (manifest->kind == KIND_DIRECTORY && S_ISDIR(attributes.st_mode)) ||
                   (manifest->kind == KIND_SYMLINK && S_ISLNK(attributes.st_mode));
    }
    return matches;
}

static void mark_unfilled(struct cache *cache, const char *path)
{
    auto_close int fd = open_as_owner(cache->disk->tree_fd, path, O_RDONLY | O_DIRECTORY);
    if (fd >= 0)
        (void)mark_set_unfilled(fd, true);
    folder_add(cache, path, FOLDER_UNFILLED);
}

/* 1 if the tree had the files already, 0 if not, or an errno. */
static int take_in_place(struct merger *merger, struct unit *unit, const struct record *record,
                         struct manifest *current)
{
    struct cache *cache = merger->cache;
    int matches = recognise(cache, merger->directory, current);
    if (matches <= 0)
        return matches;
    LOCK_SCOPE(&cache->lock);
    /* The directory has just been adopted, so the files are that save's. */
    if (!folder_find(cache, merger->directory))
        return 1;
    take_as_base(cache, unit, record, current);
    FOR_EACH (struct entry, entry, current->entries)
        if (unit_is_evicted(unit) ||
            (entry->size > 0 && !contents_are_local(cache, &entry->content)))
            unit_set_bytes(cache, unit, BYTES_FETCHED);
    if (unit->kind == KIND_DIRECTORY)
        mark_unfilled(cache, unit->members->pdata[0]);
    members_touch(cache, unit, 0);
    return 1;
}

/* `current` is the current manifest of `listed`. For a directory that another tool made, both are
 * synthetic. If it is to replace a part, `*part` gets a reference to that. */
static int take_current(struct merger *merger, struct unit *unit, const struct record *listed,
                        struct manifest *current, struct manifest **part)
{
    struct cache *cache = merger->cache;
    auto_record struct record *record = NULL;
    struct installation installation = {.displaced_fd = -1};
    bool unknown;
    {
        LOCK_SCOPE(&cache->lock);
        record = install_name_contents(cache, unit, listed, &current);
        *part = part_has_landed(unit) ? manifest_ref(unit->sealed) : NULL;
        installation = (struct installation){current, record, unit->touches, -1, *part};
        if (has_own_changes(unit))
            return 0;
        unit->reason = REASON_RECOVERED;
        unknown = (!unit->sealed || unit_is_orphan(unit)) && !foreign_holds(cache, unit, current);
        bool directory = unit->kind == KIND_DIRECTORY;
        if (unit_is_whole(unit) &&
            (directory || manifest_matches(unit->sealed, current, MATCH_ALL))) {
            take_as_base(cache, unit, record, current);
            return directory ? tree_set_attributes(cache->disk, unit->members->pdata[0],
                                                   manifest_first(current))
                             : 0;
        }
    }
    int rc = unknown ? take_in_place(merger, unit, record, current) : 0;
    if (rc != 0)
        return MIN(rc, 0);
    rc = install(cache, unit, &installation);
    if (rc == 0 && current->kind == KIND_SYMLINK) {
        g_autofree char *path = path_join(unit->directory, manifest_first(current)->path);
        links_note(cache, path);
    }
    merger->lags |= rc == UNIT_CHANGED;
    return rc == UNIT_CHANGED || rc == -EEXIST || rc == -ENOENT ? 0 : rc;
}

static bool is_unwanted(struct cache *cache, struct unit *unit)
{
    if (!unit_is_whole(unit) || unit_is_due(unit) || unit_current(unit))
        return false;
    if (unit->kind != KIND_DIRECTORY)
        return true;
    const char *path = unit->members->pdata[0];
    g_autoptr(GPtrArray) names = NULL;
    folder_want_fresh(cache, path);
    return file_list(cache->disk->tree_fd, path, &names) == 0 && names->len == 0;
}

static bool is_all_local(struct cache *cache, const struct manifest *manifest)
{
    FOR_EACH (struct entry, entry, manifest->entries)
        if (entry->type == ENTRY_FILE && !contents_are_local(cache, &entry->content))
            return false;
    return true;
}

/* For a unit that the archive no longer shows. Returns whether it should leave the tree.
 *
 * A save that another node removed is still in the record, as trash for example. If it is not, the
 * archive may have lost it, so a save that this node wrote and still has is uploaded again. */
static bool note_absent(struct cache *cache, struct unit *unit, const struct record *record)
{
    bool traced = unit->sealed && record_find_id(record, &unit->sealed->id);
    if (unit->record || record->etag)
        unit_set_record(cache, unit, record);
    if (!unit_is_whole(unit))
        return false;
    if (traced || unit->reason == REASON_RECOVERED || unit->kind == KIND_DIRECTORY ||
        !is_all_local(cache, unit->sealed))
        return true;
    g_autofree char *path = unit_path(cache, unit);
    log_warning("%s has vanished from the archive; sending it again", path);
    unit_renew(cache, unit);
    return false;
}

/* In a shared run, the archive lags behind what peers have told one another. Taking such a record
 * could bring back a name that has been removed. */
static bool is_behind_peers(struct cache *cache, const struct unit *unit,
                            const struct manifest *current)
{
    const struct membership *membership = membership_sharing(cache, unit->directory);
    if (!membership)
        return false;
    const char *discarded = g_hash_table_lookup(membership->discarded, unit->key);
    if (unit_is_save(unit))
        return discarded && *discarded &&
               (g_str_equal(discarded, current->id.text) ||
                (g_str_equal(discarded, current->round.text) &&
                 token_equal(&current->writer, &current->round)));
    return roster_has_writer(membership->roster, &current->writer) &&
           (unit->kind != KIND_DIRECTORY || unit->members->len == 0);
}

/* Whether rank 0 has just committed a save whose directory a peer had removed or renamed. */
static bool has_left_shared_run(struct cache *cache, const struct unit *unit,
                                const struct manifest *current)
{
    const struct entry *top = manifest_first(current);
    g_autofree char *path = path_join(unit->directory, top->path);
    return unit->commit_hook_pending && top->type == ENTRY_DIRECTORY &&
           membership_sharing(cache, unit->directory) &&
           !g_hash_table_contains(cache->members, path) &&
           !g_hash_table_contains(cache->changed, path);
}

/* Locked. Whether the tree shows the record's files as another tool's. */
static bool is_shown_as_foreign(struct cache *cache, const struct record *record)
{
    const struct manifest *current = record_find(record, MANIFEST_CURRENT);
    return current &&
           foreign_holds(cache, &(struct unit){.directory = record->directory}, current) &&
           !unit_of_record(cache, record, false);
}

enum step {
    STEP_NONE,
    STEP_TAKE,
    STEP_LEAVE
};

static enum step decide(struct merger *merger, const struct record *record, struct unit **found)
{
    struct cache *cache = merger->cache;
    const struct manifest *current = record_find(record, MANIFEST_CURRENT);
    LOCK_SCOPE(&cache->lock);
    struct unit *unit = *found ? *found : unit_of_record(cache, record, false);
    const struct folder *folder = folder_find(cache, merger->directory);
    if (!unit && folder &&
        (folder->forgot_at <= merger->syncs || is_shown_as_foreign(cache, record))) {
        unit = unit_of_record(cache, record, true);
        unit_note_removed(cache, unit);
    }
    bool ours = current && unit && token_equal(&current->id, &unit->base);
    if (unit && !unit_is_forgotten(unit))
        g_hash_table_add(merger->seen, g_strdup(unit->key));
    if (!unit || unit_is_forgotten(unit) || unit->task.busy || unit->task.synced > merger->syncs) {
        merger->lags |=
            !ours && (current || (unit && (unit->base.text[0] || unit_is_submitted(unit))));
        return STEP_NONE;
    }
    *found = *found ? *found : unit_ref(unit);

    part_learn(cache, unit, record);
    if (current && has_left_shared_run(cache, unit, current)) {
        unit->commit_hook_pending = false;
        unit->base = current->id;
        unit_changed(cache, unit);
    }
    ours = current && token_equal(&current->id, &unit->base);
    if (ours || has_own_changes(unit)) {
        /* For a loose file, the stored record is what the next commit is conditional on, so another
         * node's version must not replace it. */
        if (ours || unit->kind != KIND_LOOSE)
            learn_record(cache, unit, record);
        return STEP_NONE;
    }
    if (current)
        return !is_behind_peers(cache, unit, current) && unit_claim(cache, unit) ? STEP_TAKE
                                                                                 : STEP_NONE;
    return note_absent(cache, unit, record) ? STEP_LEAVE : STEP_NONE;
}

/* `known` is the record's unit, or NULL to look it up. */
static int merge_record(struct merger *merger, const struct record *record, struct unit *known,
                        bool foreign)
{
    struct cache *cache = merger->cache;
    auto_unit struct unit *unit = known ? unit_ref(known) : NULL;
    cache->peers->absorb(cache, record);
    enum step step = decide(merger, record, &unit);
    if (step == STEP_LEAVE)
        (void)drop_unit(cache, unit, is_unwanted, "it is no longer in the archive");
    if (step != STEP_TAKE)
        return 0;

    auto_manifest struct manifest *part = NULL;
    enum reason reason;
    {
        LOCK_SCOPE(&cache->lock);
        reason = unit->reason;
    }
    int rc = take_current(merger, unit, record, record_find(record, MANIFEST_CURRENT), &part);
    LOCK_SCOPE(&cache->lock);
    if (part && unit_is_archived(unit)) {
        part_absorb(cache, unit, part, reason);
        /* Peers must hear of the commit even if it added nothing to this tree. */
        FOR_EACH (char, member, unit->members)
            (void)cache->disk->host.note_replaced(cache, member);
    }
    if (unit->commit_hook_pending && unit_data_is_archived(unit)) {
        unit->commit_hook_pending = false;
        hook_note_commit(cache, unit);
    }
    if (foreign && unit->sealed && unit_is_archived(unit)) {
        unit->foreign = true;
        unit->base = (struct token){""};
        unit_set_record(cache, unit, NULL);
    }
    postpone_tidying(cache, unit);
    unit_unclaim(cache, unit);
    return rc;
}

/* A directory that another tool's keys imply has no record, so this makes up a temporary one. */
static int merge_foreign_directory(struct merger *merger, const struct listing *listing,
                                   const char *name)
{
    {
        LOCK_SCOPE(&merger->cache->lock);
        const struct unit *unit = unit_find(merger->cache, merger->directory, name, KIND_DIRECTORY);
        if (unit)
            g_hash_table_add(merger->seen, g_strdup(unit->key));
        /* In a shared run, the keys may be those of a peer's files that are about to go. */
        if (unit || membership_sharing(merger->cache, merger->directory))
            return 0;
    }
    g_autofree char *record_name = g_strconcat(name, "/", NULL);
    auto_record struct record *record = record_new(merger->directory, record_name);
    struct manifest *manifest = manifest_new(KIND_DIRECTORY);
    struct entry entry = {.path = (char *)name,
                          .type = ENTRY_DIRECTORY,
                          .mode = 0755,
                          .uid = geteuid(),
                          .gid = getegid(),
                          .mtime = clock_wall()};
    listing_take_owner(listing, &entry);
    manifest->state = MANIFEST_CURRENT;
    g_ptr_array_add(manifest->entries, entry_copy(&entry));
    g_ptr_array_add(record->manifests, manifest);
    return merge_record(merger, record, NULL, true);
}

static int merge_named_directory(struct merger *merger, const char *name, struct error *error)
{
    g_autofree char *record_name = g_strconcat(name, "/", NULL);
    auto_record struct record *record = NULL;
    int rc = record_load(merger->cache->store, merger->directory, record_name, &record, error);
    if (rc == 0 && (rc = merge_record(merger, record, NULL, false)) < 0)
        return error_system(error, rc, "cannot make its directory");
    return rc;
}

/* Returns false if this node already has the name. Its record must then be read now. */
static bool try_to_defer(const struct merger *merger, const char *name)
{
    struct cache *cache = merger->cache;
    g_autofree char *path = path_join(merger->directory, name);
    SHARED_SCOPE(cache->disk);
    bool in_tree = faccessat(cache->disk->tree_fd, path, F_OK, AT_SYMLINK_NOFOLLOW) == 0;
    LOCK_SCOPE(&cache->lock);
    if (in_tree || unit_find(cache, merger->directory, name, KIND_DIRECTORY))
        return false;
    folder_defer(cache, path);
    return true;
}

static GPtrArray *find_archived(struct cache *cache, const char *directory, GHashTable *records)
{
    GPtrArray *units = unit_array_new();
    FOR_EACH_VALUE (struct unit, unit, cache->units) {
        if (!g_str_equal(unit->directory, directory) ||
            !(unit->record || unit->foreign || unit->base.text[0]))
            continue;
        /* A loose file that lost a conflict is stored under another key, so listings omit it. */
        if (unit->kind == KIND_LOOSE && record_find(unit->record, MANIFEST_CONFLICT))
            continue;
        g_ptr_array_add(units, unit_ref(unit));
        if (unit->record)
            g_hash_table_insert(records, archive_source_key(unit->record),
                                record_ref(unit->record));
    }
    return units;
}

static int merge_listing(struct merger *merger, const struct listing *listing,
                         const GPtrArray *known)
{
    /* These come last. They make the cache forget units, after which new ones wait for a listing.
     */
    g_autoptr(GPtrArray) adopted = g_ptr_array_new();
    int rc = 0;
    FOR_EACH (struct record, record, listing->records) {
        bool later;
        {
            LOCK_SCOPE(&merger->cache->lock);
            later = is_shown_as_foreign(merger->cache, record);
        }
        if (later)
            g_ptr_array_add(adopted, record);
        else if (rc == 0 && !merger->cache->cancelled)
            rc = merge_record(merger, record, NULL, false);
    }
    FOR_EACH (char, name, listing->directories)
        if (rc == 0 && !merger->cache->cancelled)
            rc = merge_foreign_directory(merger, listing, name);
    FOR_EACH (struct record, record, adopted)
        rc = rc ?: merge_record(merger, record, NULL, false);
    if (merger->cache->cancelled)
        return -ECANCELED;

    /* Remove the units that the listing no longer has. If something else now has such a unit's
     * name, it could not be installed above, and the next listing installs it. */
    FOR_EACH (struct unit, unit, known) {
        if (rc < 0 || g_hash_table_contains(merger->seen, unit->key))
            continue;
        auto_record struct record *nothing = record_new(unit->directory, unit->name);
        rc = merge_record(merger, nothing, unit, false);
    }
    return rc;
}

int merge_directory(struct cache *cache, const char *directory, bool first, bool *lags,
                    struct error *error)
{
    g_autoptr(GHashTable) seen = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_autoptr(GHashTable) records = listing_records_new();
    g_autoptr(GPtrArray) known = NULL;
    struct merger merger = {.cache = cache, .directory = directory, .seen = seen};
    {
        LOCK_SCOPE(&cache->lock);
        merger.syncs = cache->syncs;
        known = first ? unit_array_new() : find_archived(cache, directory, records);
    }
    struct listing listing;
    int rc = cold_list(cache, directory, records, &listing, error);
    FOR_EACH (char, name, listing.deferred)
        if (rc == 0 && !try_to_defer(&merger, name))
            rc = merge_named_directory(&merger, name, error);
    if (rc == 0 && (rc = merge_listing(&merger, &listing, known)) < 0) {
        rc = error_system(error, rc, "cannot make its stubs in the cache");
        merger.lags = true;
    }
    listing_clear(&listing);
    *lags = merger.lags;
    return rc;
}

int merge_deferred(struct cache *cache, const char *path, struct error *error)
{
    g_autoptr(GHashTable) seen = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_autofree char *directory = path_parent(path);
    struct merger merger = {.cache = cache, .directory = directory, .seen = seen};
    {
        LOCK_SCOPE(&cache->lock);
        merger.syncs = cache->syncs;
    }
    int rc = merge_named_directory(&merger, path_name(path), error);
    return rc < 0 ? rc : merger.lags;
}

/* Returns 1 if the save's record should be read now, 0 if a listing will cover it, or
 * UNIT_CHANGED. */
static int prepare_for_save(struct merger *merger, const char *name)
{
    struct cache *cache = merger->cache;
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = unit_find(cache, merger->directory, name, KIND_CHECKPOINT);
    merger->syncs = cache->syncs;
    if (unit && unit->task.busy)
        return UNIT_CHANGED;
    if (g_hash_table_contains(cache->folders, merger->directory))
        return !folder_is_unfilled(cache, merger->directory);
    FOR_EACH_VALUE (struct folder, folder, cache->folders)
        if (path_within(merger->directory, folder->path))
            folder_request(cache, folder->path);
    /* The directory is gone, but this node may still hold a part that was removed with it. */
    return unit != NULL;
}

int merge_save(struct cache *cache, const char *directory, const char *name, struct error *error)
{
    g_autoptr(GHashTable) seen = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    struct merger merger = {.cache = cache, .directory = directory, .seen = seen};
    int rc = prepare_for_save(&merger, name);
    if (rc <= 0)
        return rc;
    auto_record struct record *record = NULL;
    rc = record_load(cache->store, directory, name, &record, error);
    if (rc < 0)
        return rc;
    rc = merge_record(&merger, record, NULL, false);
    if (rc < 0)
        return error_system(error, rc, "cannot make the stubs of /%s/%s", directory, name);
    links_restore(cache, directory);
    return merger.lags ? UNIT_CHANGED : 0;
}
