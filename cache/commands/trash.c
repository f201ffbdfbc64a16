/* The commands that remove checkpoints, and bring them back. */
#include "cache/commands/trash.h"

#include "backends/archive/archive.h"
#include "base/log.h"
#include "base/path.h"
#include "cache/commands/command.h"
#include "cache/disk/tree.h"
#include "cache/model/drop.h"
#include "cache/model/install.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/model/membership.h"
#include "cache/model/replicas.h"
#include "cache/seal/assign.h"
#include "cache/seal/set_aside.h"
#include "cache/vfs/local.h"

static bool always(struct cache *cache G_GNUC_UNUSED, struct unit *unit G_GNUC_UNUSED)
{
    return true;
}

/* Does what rm -r would, and lifts the rule that keeps a series' newest visible. */
static int remove_save(struct cache *cache, struct unit *unit, GPtrArray *doomed)
{
    EXCLUSIVE_SCOPE(cache->disk);
    LOCK_SCOPE(&cache->lock);
    if (unit_is_forgotten(unit))
        return 0;
    int rc = install_undo(cache, unit, doomed, -1);
    if (rc < 0)
        return rc;
    unit_note_removed(cache, unit);
    unit_set_presence(cache, unit, REMOVED_BY_NAME);
    unit_changed(cache, unit);
    FOR_EACH (struct kept_part, kept, replicas_all(cache))
        kept->withdrawn |= notice_is_of(kept->set->save, unit->directory, unit->name);
    return 0;
}

static int note_trashed(struct cache *cache, struct unit *unit, const struct record *record,
                        uint64_t touches, struct error *error)
{
    g_autoptr(GPtrArray) doomed = g_ptr_array_new_with_free_func(g_free);
    int rc;
    {
        EXCLUSIVE_SCOPE(cache->disk);
        LOCK_SCOPE(&cache->lock);
        g_autofree char *path = unit_path(cache, unit);
        unit->base = (struct token){""};
        unit_set_record(cache, unit, record);
        log_info("moved %s to the archive's trash: its run was finished", path);
        rc = unit->touches == touches && !unit_is_due(unit) ? install_undo(cache, unit, doomed, -1)
                                                            : -EBUSY;
        if (rc < 0)
            error_system(error, rc, "%s is in the trash, but stays on this node", path);
    }
    tree_delete(cache->disk, doomed);
    return rc;
}

int trash_save(struct cache *cache, struct unit *unit, int64_t expires, struct error *error)
{
    auto_record struct record *record = NULL;
    struct token id;
    uint64_t touches;
    {
        LOCK_SCOPE(&cache->lock);
        if (!unit_claim(cache, unit))
            return 0;
        bool same = unit_is_removed(unit)
                        ? unit->members->len == 0 && !unit_is_due(unit)
                        : unit_is_whole(unit) && unit_is_archived(unit) && !unit->sealed->pinned;
        if (!same || !unit_current(unit)) {
            unit_unclaim(cache, unit);
            return same ? 0 : error_set(error, -EBUSY, "%s has just changed", unit->name);
        }
        record = record_ref(unit->record);
        id = unit->base;
        touches = unit->touches;
    }
    int rc =
        archive_shift(cache->store, &record, &id, MANIFEST_CURRENT, MANIFEST_TRASH, expires, error);
    if (rc == 0 && record_find(record, MANIFEST_CURRENT))
        rc = error_set(error, -EBUSY, "another node has just changed %s", unit->name);
    if (rc == 0)
        rc = note_trashed(cache, unit, record, touches, error);
    LOCK_SCOPE(&cache->lock);
    unit_unclaim(cache, unit);
    return rc;
}

static GPtrArray *find_removable(struct cache *cache, const char *path)
{
    LOCK_SCOPE(&cache->lock);
    g_autoptr(GPtrArray) units = unit_select(cache, path);
    GPtrArray *saves = unit_array_new();
    const struct unit *owner = members_owner(cache, path);
    if (owner && !g_hash_table_contains(cache->members, path))
        return saves;
    FOR_EACH (struct unit, unit, units) {
        /* A save that was set aside is removed only if no other save has its name. */
        bool there = unit->aside
                         ? !owner || !unit_is_save(owner)
                         : unit->members->len > 0 || unit_current(unit) || unit_is_due(unit);
        if (unit_is_save(unit) && there)
            g_ptr_array_add(saves, unit_ref(unit));
    }
    return saves;
}

static uint64_t total_bytes(struct cache *cache, const GPtrArray *units)
{
    LOCK_SCOPE(&cache->lock);
    uint64_t bytes = 0;
    FOR_EACH (struct unit, unit, units)
        bytes += unit_manifest(unit) ? manifest_bytes(unit_manifest(unit)) : 0;
    return bytes;
}

static int begin(struct command *command, struct cache *cache, const char *path,
                 const struct cache_watch *watch, struct error *error)
{
    command_begin(command, cache, watch, "listing");
    int rc = command_need_writable(cache, error);
    return rc < 0 ? rc : command_look(command, path, error);
}

static bool is_rank_0s(struct cache *cache, const char *path)
{
    LOCK_SCOPE(&cache->lock);
    return membership_sharing(cache, path) && membership_follows(cache, path);
}

int cache_remove(struct cache *cache, const char *path, const struct cache_watch *watch,
                 json_t **result, struct error *error)
{
    struct command command;
    int rc = begin(&command, cache, path, watch, error);
    if (rc < 0)
        return rc;
    if (is_rank_0s(cache, path))
        return error_set(error, -EPERM, "among peers, run this on rank 0, or use plain `rm -r`");
    bool has_foreign = command_warn_of_foreign(&command, path);
    g_autoptr(GPtrArray) saves = find_removable(cache, path);
    if (saves->len == 0 && has_foreign)
        return error_set(error, -ENOENT,
                         "nothing there is adopted; adopt it, or use plain `rm -r`");
    if (saves->len == 0)
        return error_set(error, -ENOENT,
                         "%s/%s is no checkpoint and holds none; plain rm removes other files",
                         cache->config->mountpoint, path);
    if ((rc = access_filter(&command, saves, ACCESS_REMOVE, error)) < 0)
        return rc;

    uint64_t bytes = total_bytes(cache, saves);
    g_autoptr(GPtrArray) doomed = g_ptr_array_new_with_free_func(g_free);
    FOR_EACH (struct unit, unit, saves)
        if (rc == 0 || rc == UNIT_CHANGED)
            rc = unit->aside ? drop_unit(cache, unit, always, "torn, and removed on request")
                             : remove_save(cache, unit, doomed);
    tree_delete(cache->disk, doomed);
    if (rc < 0 && rc != UNIT_CHANGED)
        return error_system(error, rc, "cannot remove %s", path);
    rc = command_await(&command, path, GOAL_IDLE, result, error);
    if (rc == 0)
        *result = command_totals(saves->len, bytes);
    return rc;
}

/* No listing covers a directory that was removed, so its trash has to be read from the archive. */
static int learn_trash(struct cache *cache, const char *directory, struct error *error)
{
    struct listing listing;
    int rc = archive_list(cache->store, directory, NULL, &listing, error);
    LOCK_SCOPE(&cache->lock);
    FOR_EACH (struct record, record, listing.records) {
        if (rc < 0 || !record_find(record, MANIFEST_TRASH))
            continue;
        struct unit *unit = unit_of_record(cache, record, true);
        if (!unit->sealed && !unit->task.busy && !unit_current(unit)) {
            unit_note_removed(cache, unit);
            unit_set_record(cache, unit, record);
        }
    }
    listing_clear(&listing);
    return rc;
}

/* The trash does not keep a directory's mode, and it may have been private. */
static int make_directories(struct cache *cache, const char *path, uid_t uid, gid_t gid)
{
    g_autofree char *parent = path_parent(path);
    int rc = *parent ? make_directories(cache, parent, uid, gid) : 0;
    struct cache_call call = {.cache = cache, .uid = uid, .gid = gid};
    if (rc < 0 || !*path)
        return rc;
    do {
        SHARED_SCOPE(cache->disk);
        rc = local_mkdir(&call, path, 0700);
    } while (cache_should_retry(&call, &rc));
    if (rc == 0) {
        EXCLUSIVE_SCOPE(cache->disk);
        tree_tell_observer(cache->disk, path, false);
    }
    return rc == -EEXIST ? 0 : rc;
}

static int undelete_archived(struct cache *cache, struct unit *unit, uint64_t *bytes,
                             struct error *error)
{
    auto_record struct record *record = NULL;
    struct token id;
    uint64_t touches;
    {
        LOCK_SCOPE(&cache->lock);
        const struct manifest *wanted =
            unit_current(unit) ? unit_current(unit) : record_find(unit->record, MANIFEST_TRASH);
        if (!wanted)
            return error_set(error, -ENOENT, "it has left the trash");
        id = wanted->id;
        record = record_ref(unit->record);
        touches = unit->touches;
    }
    int rc = archive_shift(cache->store, &record, &id, MANIFEST_TRASH, MANIFEST_CURRENT, 0, error);
    struct manifest *manifest = record_find(record, MANIFEST_CURRENT);
    if (rc == 0 && (!manifest || !token_equal(&manifest->id, &id)))
        rc = error_set(error, -ENOENT, "it has left the trash");
    if (rc < 0)
        return rc;

    auto_record struct record *named = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        named = install_name_contents(cache, unit, record, &manifest);
        unit->reason = unit->reason == REASON_NONE ? REASON_RECOVERED : unit->reason;
    }
    *bytes += manifest_bytes(manifest);
    rc = install(cache, unit, &(struct installation){manifest, named, touches, -1, NULL});
    return rc < 0 ? error_system(error, rc, "cannot put it back") : 0;
}

static int undelete_removed(struct cache *cache, struct unit *unit, uint64_t *bytes,
                            struct error *error)
{
    auto_manifest struct manifest *unsent = NULL;
    uint64_t touches;
    {
        LOCK_SCOPE(&cache->lock);
        if (!unit_claim(cache, unit))
            return error_set(error, -ENOENT, "it has left the trash");
        unsent = unit->sealed && unit_is_due(unit) ? manifest_ref(unit->sealed) : NULL;
        touches = unit->touches;
    }
    int rc;
    if (unsent) {
        *bytes += manifest_bytes(unsent);
        rc = install(cache, unit, &(struct installation){unsent, NULL, touches, -1, NULL});
        rc = rc < 0 ? error_system(error, rc, "cannot put it back") : 0;
    } else {
        rc = undelete_archived(cache, unit, bytes, error);
    }
    LOCK_SCOPE(&cache->lock);
    unit_unclaim(cache, unit);
    return rc;
}

/* Newest first, so that of several under one name the last comes back. */
static GPtrArray *find_undeletable(struct cache *cache, const char *path, bool *name_taken)
{
    LOCK_SCOPE(&cache->lock);
    g_autoptr(GPtrArray) units = unit_select(cache, path);
    g_autoptr(GHashTable) names = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    GPtrArray *found = unit_array_new();
    for (guint i = units->len; i-- > 0;) {
        struct unit *unit = units->pdata[i];
        bool trashed = record_find(unit->record, MANIFEST_TRASH) != NULL;
        bool waiting = unit_is_removed(unit) && (unit_current(unit) || unit_is_due(unit));
        /* A torn save would be resumed from, so it comes back only when it is named. */
        if (!unit_is_save(unit) ||
            !(trashed || waiting || (unit->aside && g_str_equal(unit->aside_path, path))))
            continue;
        bool taken =
            unit->members->len > 0 || (unit->aside && g_hash_table_contains(cache->members, path));
        *name_taken |= taken;
        if (!taken && g_hash_table_add(names, unit_path(cache, unit)))
            g_ptr_array_add(found, unit_ref(unit));
    }
    return found;
}

static int undelete(struct cache *cache, struct unit *unit, uint64_t *bytes, struct error *error)
{
    struct entry owner = {.uid = cache->disk->uid, .gid = cache->disk->gid};
    {
        LOCK_SCOPE(&cache->lock);
        if (unit_manifest(unit))
            owner = *manifest_first(unit_manifest(unit));
    }
    int rc = make_directories(cache, unit->directory, owner.uid, owner.gid);
    if (rc < 0)
        return error_system(error, rc, "cannot make its directory");
    assign_changes(cache);
    if (unit->aside) {
        struct usage usage = {0};
        tree_measure(cache->disk, "held", unit->aside, &usage);
        *bytes += usage.bytes;
        rc = aside_restore(cache, unit);
        return rc < 0 ? error_system(error, rc, "cannot put it back") : 0;
    }
    rc = undelete_removed(cache, unit, bytes, error);
    links_restore(cache, unit->directory);
    return rc;
}

int cache_undelete(struct cache *cache, const char *path, const struct cache_watch *watch,
                   json_t **result, struct error *error)
{
    struct command command;
    int rc = begin(&command, cache, path, watch, error);
    if (rc < 0)
        return rc;

    bool name_taken = false;
    g_autofree char *parent = path_parent(path);
    g_autoptr(GPtrArray) units = find_undeletable(cache, path, &name_taken);
    if (units->len == 0 && !name_taken) {
        rc = learn_trash(cache, path, error);
        if (rc == 0)
            rc = learn_trash(cache, parent, error);
        if (rc < 0)
            return rc;
        g_ptr_array_unref(units);
        units = find_undeletable(cache, path, &name_taken);
    }
    if (units->len == 0)
        return error_set(
            error, name_taken ? -EEXIST : -ENOENT, "%s/%s %s", cache->config->mountpoint, path,
            name_taken ? "has been saved again; rename it to get the removed one back"
                       : "has nothing in the trash, which keeps only what was archived");
    if ((rc = access_filter(&command, units, ACCESS_RESTORE, error)) < 0)
        return rc;

    uint64_t bytes = 0;
    FOR_EACH (struct unit, unit, units) {
        rc = undelete(cache, unit, &bytes, error);
        if (rc < 0)
            return error_prefix(error, rc, "cannot undelete /%s/%s", unit->directory, unit->name);
    }
    *result = command_totals(units->len, bytes);
    return 0;
}
