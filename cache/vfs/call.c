#include "cache/vfs/call.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/path.h"
#include "base/process.h"
#include "cache/adopt/adopt.h"
#include "cache/listing/lister.h"
#include "cache/model/dropped.h"
#include "cache/model/folder.h"
#include "cache/model/members.h"
#include "cache/vfs/local.h"

void cache_enter(struct cache *cache, enum cache_access access)
{
    disk_lock_tree(cache->disk, access == CACHE_EXCLUSIVE);
}

void cache_leave(struct cache *cache)
{
    disk_unlock_tree(cache->disk);
}

static int check_interrupted(void *context)
{
    const struct cache_call *call = context;
    return call->interrupted && call->interrupted(call->context) ? -EINTR : 0;
}

struct fetch_patience call_patience(struct cache_call *call)
{
    return (struct fetch_patience){check_interrupted, call};
}

int call_errno(int rc)
{
    return rc == 0 || rc == -EINTR || file_is_full(rc) ? rc : -EIO;
}

int call_defer(struct cache_call *call, int (*prepare)(struct cache_call *, const char *),
               const char *path)
{
    call->prepare = prepare;
    call->prepare_path = g_strdup(path);
    return CACHE_RETRY;
}

int call_hand_over(struct cache_call *call, int (*complete)(struct cache_call *, const char *),
                   const char *argument)
{
    call->completes = true;
    return call_defer(call, complete, argument);
}

bool cache_should_retry(struct cache_call *call, int *rc)
{
    if (*rc != CACHE_RETRY)
        return false;
    g_autofree char *path = g_steal_pointer(&call->prepare_path);
    bool completes = call->completes;
    call->completes = false;
    int result = call->prepare(call, path);
    *rc = completes ? result : call_errno(result);
    return !completes && *rc == 0;
}

static int await_filled(struct cache_call *call, const char *directory)
{
    struct fetch_patience patience = call_patience(call);
    return lister_await(call->cache, directory, &patience, NULL);
}

static int await_found(struct cache_call *call, const char *path)
{
    struct fetch_patience patience = call_patience(call);
    return lister_await_found(call->cache, path, &patience, NULL);
}

static int await_entries(struct cache_call *call, const char *directory)
{
    struct fetch_patience patience = call_patience(call);
    return lister_await_entries(call->cache, directory, &patience, NULL);
}

int call_need_filled(struct cache_call *call, const char *directory)
{
    LOCK_SCOPE(&call->cache->lock);
    return folder_lacks_entries(call->cache, directory) ? call_defer(call, await_entries, directory)
                                                        : 0;
}

int call_need_parent(struct cache_call *call, const char *path)
{
    g_autofree char *parent = path_parent(path);
    LOCK_SCOPE(&call->cache->lock);
    if (*path && folder_is_unfilled(call->cache, parent))
        return call_defer(call, await_filled, parent);
    return folder_is_deferred(call->cache, path) ? call_defer(call, await_found, path) : 0;
}

static int await_fresh(struct cache_call *call, const char *directory)
{
    call->freshened = true;
    lister_freshen(call->cache, directory, FRESHEN_ONE);
    return 0;
}

int call_need_fresh(struct cache_call *call, const char *path, bool opening)
{
    struct cache *cache = call->cache;
    if (!cache->config->read_only || call->freshened)
        return 0;
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = members_owner(cache, path);
    struct folder *folder =
        unit && unit->kind != KIND_DIRECTORY ? folder_find(cache, unit->directory) : NULL;
    if (!folder)
        return 0;
    /* A fixed name is often overwritten, and a stub of the old bytes could not be read. */
    if (opening && !unit->series && unit_is_evicted(unit) && !folder->failure &&
        clock_steady() - folder->listed_at > SECOND)
        folder->fresh_until = 0;
    return folder_is_stale(cache, folder->path) ? call_defer(call, await_fresh, folder->path) : 0;
}

static int await_adopted(struct cache_call *call, const char *path)
{
    struct fetch_patience patience = call_patience(call);
    return adopt_before_change(call->cache, path, call->deep, &patience);
}

int call_need_adopted(struct cache_call *call, const char *path, bool deep)
{
    LOCK_SCOPE(&call->cache->lock);
    call->deep = deep;
    return adopt_is_pending(call->cache, path, deep) ? call_defer(call, await_adopted, path) : 0;
}

/* A trainer may remove its old saves with `rm -r`, through a shell. */
#define HELPER_DEPTH 2

bool call_sees_dropped(struct cache_call *call, const char *path, struct stat *attributes)
{
    struct cache *cache = call->cache;
    {
        LOCK_SCOPE(&cache->lock);
        if (!dropped_has(cache, path))
            return false;
    }
    uint64_t process = process_of_thread(call->thread);
    for (unsigned level = 0; level <= HELPER_DEPTH; level++) {
        {
            LOCK_SCOPE(&cache->lock);
            if (dropped_stat(cache, path, process, attributes))
                return true;
        }
        if (!(process = process_parent(process)))
            break;
    }
    return false;
}

/* A trainer that still sees a dropped checkpoint's directory saves into it without making it. */
static int revive_parent(struct cache_call *call, const char *path)
{
    g_autofree char *parent = path_parent(path);
    struct stat attributes;
    if (!call_sees_dropped(call, parent, &attributes) || !S_ISDIR(attributes.st_mode))
        return 0;
    int rc = local_mkdir(call, parent, attributes.st_mode & 07777);
    return rc == -EEXIST ? 0 : rc;
}

int call_check_name(const char *path)
{
    if (cache_is_view(path))
        return -EROFS;
    if (strlen(path) > CALL_MAX_PATH)
        return -ENAMETOOLONG;
    if (!g_utf8_validate(path, -1, NULL))
        return -EILSEQ;
    return g_str_equal(path, ARCHIVE_OWN) ? -EPERM : 0;
}

int call_may_create(struct cache_call *call, const char *path)
{
    int rc = call_check_name(path);
    if (rc == 0)
        rc = call_need_parent(call, path);
    return rc < 0 ? rc : revive_parent(call, path);
}

static void give_to_caller(const struct cache_call *call, const char *path)
{
    int tree_fd = call->cache->disk->tree_fd;
    g_autofree char *parent = path_parent(path);
    struct stat above;
    struct stat made;
    if (fstatat(tree_fd, path_or_dot(parent), &above, 0) < 0 ||
        fstatat(tree_fd, path, &made, AT_SYMLINK_NOFOLLOW) < 0)
        return;
    gid_t gid = above.st_mode & S_ISGID ? above.st_gid : call->gid;
    /* Changing the owner clears these bits. */
    if (fchownat(tree_fd, path, call->uid, gid, AT_SYMLINK_NOFOLLOW) == 0 &&
        S_ISREG(made.st_mode) && made.st_mode & (S_ISUID | S_ISGID))
        (void)file_chmod(tree_fd, path, made.st_mode & 07777);
}

void call_created(struct cache_call *call, const char *path)
{
    struct cache *cache = call->cache;
    if (call->uid != cache->disk->uid || call->gid != cache->disk->gid)
        give_to_caller(call, path);
    call_wrote(call, path);
}

void call_wrote(struct cache_call *call, const char *path)
{
    struct cache *cache = call->cache;
    uint64_t process = process_of_thread(call->thread);
    LOCK_SCOPE(&cache->lock);
    dropped_forget(cache, path);
    members_note_change(cache, path, CHANGE_REWRITE);
    members_note_writer(cache, path, process);
    members_note_parent(cache, path);
}
