/* The tree decides what exists. Every unit in the index is compared with it, and any path that
 * belongs to no unit is assigned like a new write. Without an index, every directory is listed
 * again from the archive, and files that match are adopted. */
#include "cache/recovery.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/log.h"
#include "base/path.h"
#include "cache/disk/held.h"
#include "cache/job/thread.h"
#include "cache/listing/lister.h"
#include "cache/model/contents.h"
#include "cache/model/folder.h"
#include "cache/model/members.h"
#include "cache/model/persist.h"
#include "cache/model/replicas.h"
#include "cache/seal/assign.h"
#include "cache/seal/sealer.h"
#include "cache/seal/set_aside.h"

/* A pass can add members to a save, which then needs another pass. */
#define SEALING_ROUNDS 4

static void add_folder(struct cache *cache, const char *path)
{
    auto_close int fd = open_as_owner(cache->disk->tree_fd, path, O_RDONLY | O_DIRECTORY);
    if (!file_is_missing(fd))
        folder_add(cache, path, fd < 0 || mark_is_unfilled(fd) ? FOLDER_UNFILLED : FOLDER_STALE);
}

static bool is_in_tree(const struct cache *cache, const struct unit *unit)
{
    FOR_EACH (char, member, unit->members)
        if (faccessat(cache->disk->tree_fd, member, F_OK, AT_SYMLINK_NOFOLLOW) == 0 ||
            (errno != ENOENT && errno != ENOTDIR))
            return true;
    return false;
}

/* With `tree_in_doubt`, a unit may be missing because the tree lost it. That must not count as a
 * removal, which would remove it from the archive too. */
static void check_units(struct cache *cache, bool tree_in_doubt)
{
    LOCK_SCOPE(&cache->lock);
    g_autoptr(GPtrArray) units = unit_select(cache, "");
    add_folder(cache, "");
    FOR_EACH (struct unit, unit, units) {
        if (unit->aside && faccessat(cache->disk->held_fd, unit->aside, F_OK, 0) < 0 &&
            errno == ENOENT)
            unit_forget(cache, unit);
        if (unit->members->len == 0)
            continue;
        if (tree_in_doubt && !is_in_tree(cache, unit) &&
            !contents_are_moving(cache, unit, unit->sealed)) {
            unit->base = (struct token){""};
            unit->foreign = false;
            unit_changed(cache, unit);
        }
        if (unit->kind == KIND_DIRECTORY)
            add_folder(cache, unit->members->pdata[0]);
        members_touch(cache, unit, 0);
    }
}

static void note_held_files(struct cache *cache)
{
    g_autoptr(GPtrArray) names = NULL;
    if (file_list(cache->disk->held_fd, "", &names) < 0)
        return;
    LOCK_SCOPE(&cache->lock);
    FOR_EACH (char, name, names) {
        struct token content;
        if (token_parse(name, &content))
            held_note_candidate(cache->disk, &content);
        else
            aside_adopt(cache, name);
    }
}

/* Eviction puts the stub in held/ first, and then in the tree. After a crash between the two, held/
 * has a stub while the tree has the real file, so this links the real file again. It also notes
 * fetched data that the index had not recorded. */
static void account_for_files(struct cache *cache, struct unit *unit)
{
    bool fetched = false;
    bool any_stub = false;
    FOR_EACH (struct entry, entry, unit->sealed->entries) {
        if (entry->size < (unit_is_save(unit) ? SMALL_FILE : 1))
            continue;
        struct held held = held_look(cache->disk, &entry->content);
        g_autofree char *path = path_join(unit->directory, entry->path);
        auto_close int fd =
            held.names > 0 ? -1 : open_as_owner(cache->disk->tree_fd, path, O_RDONLY | O_NONBLOCK);
        struct mark mark;
        if (fd >= 0 && (held.stub || !held.exists) && mark_read(fd, &mark) == 0 &&
            token_equal(&mark.content, &entry->content) &&
            held_link(cache->disk, fd, &entry->content) == 0)
            held = held_look(cache->disk, &entry->content);
        fetched |= held.local_bytes >= MIN(entry->size, SMALL_FILE);
        any_stub |= held.stub;
    }
    unit->stubless = !any_stub && !unit_is_evicted(unit);
    if (fetched)
        unit_note_fetched(cache, unit);
}

static void account_for_space(struct cache *cache)
{
    LOCK_SCOPE(&cache->lock);
    g_autoptr(GPtrArray) units = unit_select(cache, "");
    FOR_EACH (struct unit, unit, units)
        if (unit->sealed && !unit_is_removed(unit))
            account_for_files(cache, unit);
}

/* Whether a save that a power cut may have damaged is still in the tree, and not sealed. */
static bool has_unsealed_saves(struct cache *cache)
{
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct unit, unit, cache->members)
        if (unit_is_save(unit) && (unit_is_torn(unit) || unit_is_dirty(unit)))
            return true;
    return g_hash_table_size(cache->sealer->unseen) > 0;
}

static char *find_occupied(struct cache *cache, GHashTable *seen)
{
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct folder, folder, cache->folders) {
        g_autoptr(GPtrArray) names = NULL;
        if (folder->state == FOLDER_UNFILLED && g_hash_table_add(seen, g_strdup(folder->path)) &&
            (!*folder->path ||
             (file_list(cache->disk->tree_fd, folder->path, &names) == 0 && names->len > 0)))
            return g_strdup(folder->path);
    }
    return NULL;
}

/* Fills in the root, and every unfilled directory that has entries. Otherwise files that are only
 * on this disk would not be archived until someone entered their directory. */
static int fill_occupied(struct cache *cache, struct error *error)
{
    g_autoptr(GHashTable) seen = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    int rc = 0;
    for (char *path; rc == 0 && (path = find_occupied(cache, seen)); g_free(path))
        rc = lister_fill(cache, path, error);
    return rc;
}

/* Skips the quiet time, since writers have had all the time since the last daemon stopped. */
static void seal_what_is_there(struct cache *cache)
{
    for (int round = 0; round < SEALING_ROUNDS; round++) {
        assign_changes(cache);
        {
            LOCK_SCOPE(&cache->lock);
            FOR_EACH_VALUE (struct unit, unit, cache->dirty) {
                unit->touched_at = unit->sealing.dirty_since = -DAY;
                unit->sealing.hurry = !unit_has_writer(unit);
            }
        }
        sealer_pass(cache);
    }
}

/* In a shared run, the other nodes may be about to finish the save. The next join sets it aside. */
static bool is_abandoned(void *context, const char *path)
{
    struct cache *cache = context;
    LOCK_SCOPE(&cache->lock);
    return cache->disk->unclean_reboot || !membership_sharing(cache, path);
}

int recovery_run(struct cache *cache, bool new_tree, struct error *error)
{
    bool fresh = false;
    int rc = memberships_load(cache, error);
    if (rc == 0)
        rc = persist_load(cache, &fresh, error);
    if (rc == 0)
        rc = replicas_load(cache, error);
    if (rc < 0)
        return error_prefix(error, rc,
                            "delete %s/index to have it rebuilt, since it cannot be read",
                            cache->config->directory);
    if (fresh && !new_tree) {
        log_warning("the index is missing, and is being rebuilt from the tree and the archive");
        rc = mark_set_unfilled(cache->disk->tree_fd, true);
        if (rc < 0)
            return error_system(error, rc, "cannot mark the tree");
    }
    check_units(cache, cache->disk->unclean_reboot || new_tree);
    note_held_files(cache);
    account_for_space(cache);
    rc = persist_load_deferred(cache, error);
    if (rc < 0)
        return rc;

    if (new_tree)
        seal_what_is_there(cache);
    rc = fill_occupied(cache, error);
    if (rc < 0 && (fresh || new_tree))
        return rc;
    if (rc < 0)
        state_report(cache, "%s", error->message);
    assign_directory(cache, "", true);
    seal_what_is_there(cache);
    if (aside_torn(cache, "", (struct removal_check){is_abandoned, cache}, error) < 0)
        state_report(cache, "%s", error->message);
    cache->disk->in_doubt = cache->disk->unclean_reboot && has_unsealed_saves(cache);
    persist_try_flush(cache);
    return 0;
}
