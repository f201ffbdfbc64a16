#include "cache/seal/set_aside.h"

#include <fcntl.h>
#include <sys/xattr.h>

#include "base/file.h"
#include "base/log.h"
#include "base/path.h"
#include "cache/disk/ballast.h"
#include "cache/disk/tree.h"
#include "cache/model/folder.h"
#include "cache/model/install.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/model/membership.h"
#include "cache/model/persist.h"
#include "formats/classify.h"

#define FOLDER_PREFIX "torn-"
/* Where the save was, so that it can be listed even if the index is lost. */
#define ORIGIN_NAME CACHE_XATTR_PREFIX "origin"

/* Locked. */
static struct unit *make_placeholder(struct cache *cache, const struct unit *torn, const char *why)
{
    struct token token = token_new();
    g_autofree char *folder = g_strconcat(FOLDER_PREFIX, token.text, NULL);
    struct unit *unit =
        unit_get(cache, torn->directory, folder, unit_is_save(torn) ? torn->kind : KIND_UNNUMBERED);
    unit->aside_path = unit_path(cache, torn);
    unit->aside = g_steal_pointer(&folder);
    unit->step = torn->step;
    unit->disk_failure = torn->disk_failure;
    unit->saved_order = MAX(unit_order(torn), torn->saved_order);
    unit->waiting_for = g_strdup(why);
    unit_changed(cache, unit);
    return unit_ref(unit);
}

/* Whatever the archive has under the name comes back with the next listing. */
static void disown(struct cache *cache, struct unit *unit)
{
    unit->part.unfinished = true;
    unit->base = (struct token){""};
    unit_abandon_upload(cache, unit);
    unit_set_sealed(cache, unit, NULL);
    folder_request(cache, unit->directory);
}

static int move_out(struct cache *cache, struct unit *unit, uint64_t touches, int folder_fd,
                    bool own)
{
    EXCLUSIVE_SCOPE(cache->disk);
    LOCK_SCOPE(&cache->lock);
    int rc = unit->touches == touches ? install_undo(cache, unit, NULL, folder_fd) : UNIT_CHANGED;
    if (rc < 0)
        return rc;
    unit->part.unfinished = true;
    unit->commit_hook_pending &= !membership_sharing(cache, unit->directory);
    if (own)
        disown(cache, unit);
    return 0;
}

/* Files that the torn save left alone are back in the tree, and must not stay linked from here. */
static void unlink_shared(struct cache *cache, const char *folder, const struct manifest *restored)
{
    FOR_EACH (struct entry, entry, restored->entries) {
        g_autofree char *path = g_strjoin("/", folder, entry->path, NULL);
        auto_close int fd = entry->type == ENTRY_FILE
                                ? open_as_owner(cache->disk->held_fd, path, O_RDONLY | O_NONBLOCK)
                                : -1;
        struct mark mark;
        if (fd >= 0 && mark_read(fd, &mark) == 0 && token_equal(&mark.content, &entry->content))
            (void)unlinkat(cache->disk->held_fd, path, 0);
    }
}

/* For a save that lay directly in a directory such as last/. A run at the root is left alone. */
static void remove_if_empty(struct cache *cache, const char *directory)
{
    EXCLUSIVE_SCOPE(cache->disk);
    LOCK_SCOPE(&cache->lock);
    if (!strchr(directory, '/') || folder_lacks_entries(cache, directory) ||
        unlinkat(cache->disk->tree_fd, directory, AT_REMOVEDIR) < 0)
        return;
    tree_tell_observer(cache->disk, directory, false);
    members_note_gone(cache, directory);
}

/* With `own_reason`, it is a sealed save that only this node has, and otherwise a torn one. */
static int set_aside(struct cache *cache, struct unit *unit, const char *own_reason)
{
    auto_unit struct unit *placeholder = NULL;
    auto_manifest struct manifest *previous = NULL;
    uint64_t touches;
    {
        LOCK_SCOPE(&cache->lock);
        if (!(own_reason || unit_is_torn(unit)) || unit->members->len == 0)
            return 0;
        touches = unit->touches;
        struct manifest *earlier = own_reason ? record_find(unit->record, MANIFEST_CURRENT)
                                   : unit_is_removed(unit) ? NULL
                                                           : unit->sealed;
        previous = earlier ? manifest_ref(earlier) : NULL;
        placeholder = make_placeholder(cache, unit, own_reason ? own_reason : unit->waiting_for);
    }
    persist_try_flush(cache);

    bool restores = previous && !own_reason;
    int rc = or_errno(mkdirat(cache->disk->held_fd, placeholder->aside, 0700));
    auto_close int fd =
        rc < 0 ? rc : file_open_beneath(cache->disk->held_fd, placeholder->aside, O_RDONLY, 0);
    g_autofree char *origin = path_join(unit->directory, path_name(placeholder->aside_path));
    if (fd >= 0)
        (void)fsetxattr(fd, ORIGIN_NAME, origin, strlen(origin), 0);
    if (fd < 0)
        rc = fd;
    else if (restores)
        rc = install(cache, unit, &(struct installation){previous, NULL, touches, fd, NULL});
    else
        rc = move_out(cache, unit, touches, fd, own_reason != NULL);

    if (rc == 0 && previous)
        unlink_shared(cache, placeholder->aside, previous);
    if (rc == 0) {
        log_info("set aside %s%s: %s", placeholder->aside_path,
                 restores ? ", and restored its previous generation" : "",
                 own_reason ? own_reason : "it is torn");
        links_restore(cache, unit->directory);
        if (!previous && g_str_equal(unit->name, SAVE_IN_PLACE))
            remove_if_empty(cache, unit->directory);
    } else if (unlinkat(cache->disk->held_fd, placeholder->aside, AT_REMOVEDIR) == 0 ||
               errno == ENOENT) {
        LOCK_SCOPE(&cache->lock);
        if (!unit_is_forgotten(placeholder))
            unit_forget(cache, placeholder);
    }
    return rc;
}

/* Deletes the torn save instead, for a disk that is too full to create its folder in held/. */
static int discard_torn(struct cache *cache, struct unit *unit, int failure)
{
    g_autoptr(GPtrArray) doomed = g_ptr_array_new_with_free_func(g_free);
    int rc = failure;
    {
        EXCLUSIVE_SCOPE(cache->disk);
        LOCK_SCOPE(&cache->lock);
        g_autofree char *path = unit_path(cache, unit);
        if (unit_is_torn(unit) && (!unit->sealed || unit_is_removed(unit)) && unit_is_save(unit) &&
            (rc = install_undo(cache, unit, doomed, -1)) == 0) {
            unit->part.unfinished = true;
            log_info("dropped %s: it is torn, and the disk has no room to set it aside", path);
        }
    }
    tree_delete(cache->disk, doomed);
    return rc;
}

static int set_torn_aside(struct cache *cache, struct unit *unit)
{
    int rc = set_aside(cache, unit, NULL);
    if (ballast_release(cache->disk, rc))
        rc = set_aside(cache, unit, NULL);
    /* After a power cut a whole save can be torn, so a mount that is starting deletes none. */
    return file_is_full(rc) && !cache->disk->unclean_reboot ? discard_torn(cache, unit, rc) : rc;
}

static int explain(const struct unit *unit, int rc, struct error *error)
{
    return rc < 0 ? error_system(error, rc, "cannot set the save /%s/%s aside", unit->directory,
                                 unit->name)
                  : 0;
}

int aside_own(struct cache *cache, struct unit *unit, const char *why, struct error *error)
{
    {
        LOCK_SCOPE(&cache->lock);
        if (!unit_is_part(unit) &&
            !(unit_is_save(unit) && unit_is_whole(unit) && unit_in_conflict(unit)))
            return 0;
        if (unit_is_dirty(unit) || unit->task.busy || (unit->sending && unit->abandoned))
            return UNIT_CHANGED;
        if (unit->members->len == 0) {
            /* Among peers the name has gone for all, so the last generation must not come back. */
            const struct membership *shared = membership_sharing(cache, unit->directory);
            struct token base = shared && shared->rank == 0 ? unit->base : (struct token){""};
            disown(cache, unit);
            unit->base = base;
            return 0;
        }
        (void)unit_claim(cache, unit);
    }
    int rc = set_aside(cache, unit, why);
    LOCK_SCOPE(&cache->lock);
    unit_unclaim(cache, unit);
    return explain(unit, rc, error);
}

static bool is_permitted(struct cache *cache, struct unit *unit, struct removal_check check)
{
    if (!check.allows)
        return true;
    g_autoptr(GPtrArray) members = g_ptr_array_new_with_free_func(g_free);
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH (char, member, unit->members)
            g_ptr_array_add(members, g_strdup(member));
    }
    FOR_EACH (char, member, members)
        if (!check.allows(check.context, member))
            return false;
    return true;
}

int aside_torn(struct cache *cache, const char *path, struct removal_check check,
               struct error *error)
{
    g_autoptr(GPtrArray) torn = unit_array_new();
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH_VALUE (struct unit, unit, cache->units)
            if (unit_is_torn(unit) && unit_matches(unit, path))
                g_ptr_array_add(torn, unit_ref(unit));
    }
    FOR_EACH (struct unit, unit, torn) {
        int rc = is_permitted(cache, unit, check) ? set_torn_aside(cache, unit) : 0;
        if (rc < 0 && rc != UNIT_CHANGED)
            return explain(unit, rc, error);
    }
    return 0;
}

void aside_torn_overwrites(struct cache *cache)
{
    g_autoptr(GPtrArray) torn = unit_array_new();
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH_VALUE (struct unit, unit, cache->units)
            if (unit_is_torn(unit) && unit->sealed && unit_is_save(unit))
                g_ptr_array_add(torn, unit_ref(unit));
    }
    FOR_EACH (struct unit, unit, torn)
        (void)set_torn_aside(cache, unit);
}

static bool is_known(struct cache *cache, const char *folder)
{
    FOR_EACH_VALUE (struct unit, unit, cache->units)
        if (g_strcmp0(unit->aside, folder) == 0)
            return true;
    return false;
}

void aside_adopt(struct cache *cache, const char *folder)
{
    g_autoptr(GPtrArray) names = NULL;
    struct stat attributes;
    if (!g_str_has_prefix(folder, FOLDER_PREFIX) || is_known(cache, folder) ||
        unlinkat(cache->disk->held_fd, folder, AT_REMOVEDIR) == 0)
        return;
    auto_close int fd = file_open_beneath(cache->disk->held_fd, folder, O_RDONLY | O_DIRECTORY, 0);
    if (fd < 0 || fstat(fd, &attributes) < 0 || file_list(fd, "", &names) < 0 || names->len == 0)
        return;
    char origin[PATH_MAX] = "";
    bool known = fgetxattr(fd, ORIGIN_NAME, origin, sizeof origin - 1) > 0;
    g_autofree char *directory = path_parent(origin);
    struct unit *unit = unit_get(cache, directory, folder, KIND_UNNUMBERED);
    unit->aside = g_strdup(folder);
    unit->aside_path = g_strdup(known ? origin : names->pdata[0]);
    unit->saved_order = clock_from_timespec(attributes.st_mtim);
    unit->waiting_for = g_strdup("it was set aside before the index was lost");
    unit_changed(cache, unit);
}

int aside_restore(struct cache *cache, struct unit *unit)
{
    g_autoptr(GPtrArray) names = NULL;
    auto_close int fd =
        file_open_beneath(cache->disk->held_fd, unit->aside, O_RDONLY | O_DIRECTORY, 0);
    int rc = fd < 0 ? fd : file_list(fd, "", &names);
    if (rc < 0)
        return rc;

    EXCLUSIVE_SCOPE(cache->disk);
    LOCK_SCOPE(&cache->lock);
    if (unit_is_forgotten(unit))
        return -ENOENT;
    FOR_EACH (char, name, names) {
        g_autofree char *path = path_join(unit->directory, name);
        if (faccessat(cache->disk->tree_fd, path, F_OK, AT_SYMLINK_NOFOLLOW) == 0)
            return -EEXIST;
    }
    FOR_EACH (char, name, names) {
        g_autofree char *path = path_join(unit->directory, name);
        rc = tree_put(cache->disk, fd, unit->directory, name, false);
        if (rc < 0)
            return rc;
        members_note_change(cache, path, CHANGE_REWRITE);
    }
    (void)unlinkat(cache->disk->held_fd, unit->aside, AT_REMOVEDIR);
    unit_forget(cache, unit);
    return 0;
}
