/* Sends each call of vfs.h that takes a path to vfs/, or if the path is in a shared run, to peers/.
 * Such a run is like another filesystem: nothing is renamed or linked into or out of it, and it
 * cannot itself be moved or removed. */
#include "cache/vfs.h"

#include <stdio.h>
#include <sys/xattr.h>

#include "base/json.h"
#include "cache/peers/shared.h"
#include "cache/vfs/call.h"
#include "cache/vfs/local.h"
#include "cache/vfs/view.h"

/* The shared run that has `path` below it. */
static struct shared_run *run_above(const struct cache_call *call, const char *path)
{
    g_autoptr(shared_run) run = run_find(call->cache, path);
    return run && !g_str_equal(run->path, path) ? g_steal_pointer(&run) : NULL;
}

static bool holds_run(const struct cache_call *call, const char *path)
{
    g_autoptr(GPtrArray) runs = run_select(call->cache, path);
    return runs->len > 0;
}

int cache_stat(struct cache_call *call, const char *path, struct stat *attributes)
{
    g_autoptr(shared_run) run = run_find(call->cache, path);
    int rc = run ? shared_stat(run, call, path, attributes) : local_stat(call, path, attributes);
    /* The kernel must have no name cached when a run becomes shared. */
    call->fleeting |= call->cache->shared_runs->joining > 0;
    return rc;
}

int cache_readlink(struct cache_call *call, const char *path, char **target)
{
    g_autoptr(shared_run) run = run_above(call, path);
    return run ? shared_readlink(run, call, path, target) : local_readlink(call, path, target);
}

int cache_opendir(struct cache_call *call, const char *path)
{
    g_autoptr(shared_run) run = run_find(call->cache, path);
    return run ? shared_opendir(run, call, path) : local_opendir(call, path);
}

int cache_rewinddir(struct cache_call *call, const char *path, int fd)
{
    g_autoptr(shared_run) run = run_find(call->cache, path);
    struct stat opened;
    if (!run && (cache_is_view(path) || (fstat(fd, &opened) == 0 && S_ISDIR(opened.st_mode))))
        return 0;
    /* The run may have stopped being shared since the directory was opened. */
    call->directory_fd = fd;
    return run ? shared_rewinddir(run, call, path) : view_replace(fd, local_opendir(call, path));
}

int cache_mkdir(struct cache_call *call, const char *path, mode_t mode)
{
    g_autoptr(shared_run) run = run_above(call, path);
    return run ? shared_make(run, call, path, mode, NULL) : local_mkdir(call, path, mode);
}

int cache_mknod(struct cache_call *call, const char *path, mode_t mode, dev_t device)
{
    g_autoptr(shared_run) run = run_above(call, path);
    if (!run)
        return local_mknod(call, path, mode, device);
    return S_ISREG(mode) ? shared_link(run, call, NULL, path, mode) : -EPERM;
}

int cache_symlink(struct cache_call *call, const char *target, const char *path)
{
    g_autoptr(shared_run) run = run_above(call, path);
    return run ? shared_make(run, call, path, 0, target) : local_symlink(call, target, path);
}

int cache_link(struct cache_call *call, const char *from, const char *to)
{
    g_autoptr(shared_run) source = run_above(call, from);
    g_autoptr(shared_run) run = run_above(call, to);
    if (source != run)
        return -EXDEV;
    return run ? shared_link(run, call, from, to, 0) : local_link(call, from, to);
}

int cache_unlink(struct cache_call *call, const char *path)
{
    if (call_need_adopted(call, path, false))
        return CACHE_RETRY;
    g_autoptr(shared_run) run = run_above(call, path);
    if (!run)
        return local_unlink(call, path);
    struct peer_change change = peer_change_new(PEER_UNLINK, run->rank, path);
    return shared_change(run, call, &change);
}

int cache_rmdir(struct cache_call *call, const char *path)
{
    if (call_need_adopted(call, path, false))
        return CACHE_RETRY;
    g_autoptr(shared_run) run = run_above(call, path);
    if (!run)
        return holds_run(call, path) ? -EBUSY : local_rmdir(call, path);
    struct peer_change change = peer_change_new(PEER_RMDIR, run->rank, path);
    return shared_change(run, call, &change);
}

int cache_rename(struct cache_call *call, const char *from, const char *to, unsigned flags)
{
    if (call_need_adopted(call, from, true))
        return CACHE_RETRY;
    g_autoptr(shared_run) run = run_above(call, from);
    g_autoptr(shared_run) target = run_above(call, to);
    if (run != target)
        return -EXDEV;
    if (!run)
        return holds_run(call, from) || holds_run(call, to) ? -EBUSY
                                                            : local_rename(call, from, to, flags);
    struct peer_change change = peer_change_new(PEER_RENAME, run->rank, from);
    change.to = to;
    change.no_replace = flags & RENAME_NOREPLACE;
    return flags & RENAME_EXCHANGE ? -EINVAL : shared_change(run, call, &change);
}

static struct peer_change new_attributes(const struct shared_run *run, const char *path)
{
    return peer_change_new(PEER_SET_ATTRIBUTES, run->rank, path);
}

int cache_chmod(struct cache_call *call, const char *path, mode_t mode)
{
    if (call_need_adopted(call, path, false))
        return CACHE_RETRY;
    g_autoptr(shared_run) run = run_above(call, path);
    if (!run)
        return local_chmod(call, path, mode);
    struct peer_change change = new_attributes(run, path);
    change.mode = mode;
    return shared_change(run, call, &change);
}

int cache_chown(struct cache_call *call, const char *path, uid_t uid, gid_t gid)
{
    if (call_need_adopted(call, path, false))
        return CACHE_RETRY;
    g_autoptr(shared_run) run = run_above(call, path);
    if (!run)
        return local_chown(call, path, uid, gid);
    struct peer_change change = new_attributes(run, path);
    change.uid = uid == (uid_t)-1 ? PEER_UNCHANGED : uid;
    change.gid = gid == (gid_t)-1 ? PEER_UNCHANGED : gid;
    return shared_change(run, call, &change);
}

/* Peers do not share access times. */
int cache_utimens(struct cache_call *call, const char *path, const struct timespec times[2])
{
    if (call_need_adopted(call, path, false))
        return CACHE_RETRY;
    g_autoptr(shared_run) run = run_above(call, path);
    if (!run)
        return local_utimens(call, path, times);
    if (times[1].tv_nsec == UTIME_OMIT)
        return 0;
    struct peer_change change = new_attributes(run, path);
    change.mtime = times[1].tv_nsec == UTIME_NOW ? clock_wall() : clock_from_timespec(times[1]);
    return shared_change(run, call, &change);
}

int cache_getxattr(struct cache_call *call, const char *path, const char *name, void *value,
                   size_t size)
{
    g_autoptr(shared_run) run = run_above(call, path);
    return run ? shared_getxattr(run, call, path, name, value, size)
               : local_getxattr(call, path, name, value, size);
}

int cache_listxattr(struct cache_call *call, const char *path, char *names, size_t size)
{
    g_autoptr(shared_run) run = run_above(call, path);
    return run ? shared_getxattr(run, call, path, NULL, names, size)
               : local_listxattr(call, path, names, size);
}

/* `value` is NULL to remove the attribute. */
static int set_shared_xattr(struct shared_run *run, struct cache_call *call, const char *path,
                            const char *name, GBytes *value, int flags)
{
    int rc = xattr_check_settable(path, name);
    if (rc == 0 && flags && !call->done) {
        rc = shared_getxattr(run, call, path, name, NULL, 0);
        if (flags & XATTR_CREATE)
            rc = rc >= 0 ? -EEXIST : rc == -ENODATA ? 0 : rc;
    }
    if (rc < 0)
        return rc;
    struct peer_change change = new_attributes(run, path);
    G_GNUC_UNUSED json_auto_t *text = change.value = json_from_bytes(value);
    change.xattr = name;
    return shared_change(run, call, &change);
}

int cache_setxattr(struct cache_call *call, const char *path, const char *name, const void *value,
                   size_t size, int flags)
{
    if (call_need_adopted(call, path, false))
        return CACHE_RETRY;
    g_autoptr(shared_run) run = run_above(call, path);
    g_autoptr(GBytes) bytes = run ? g_bytes_new(value, size) : NULL;
    return run ? set_shared_xattr(run, call, path, name, bytes, flags)
               : local_setxattr(call, path, name, value, size, flags);
}

int cache_removexattr(struct cache_call *call, const char *path, const char *name)
{
    if (call_need_adopted(call, path, false))
        return CACHE_RETRY;
    g_autoptr(shared_run) run = run_above(call, path);
    return run ? set_shared_xattr(run, call, path, name, NULL, 0)
               : local_removexattr(call, path, name);
}

int cache_file_open(struct cache_call *call, const char *path, int flags, mode_t mode,
                    struct cache_file **file)
{
    g_autoptr(shared_run) run = run_above(call, path);
    return run ? shared_file_open(run, call, path, flags, mode, file)
               : local_file_open(call, path, flags, mode, file);
}

int cache_file_open_unnamed(struct cache_call *call, const char *directory, int flags, mode_t mode,
                            struct cache_file **file)
{
    g_autoptr(shared_run) run = run_find(call->cache, directory);
    return run ? -EOPNOTSUPP : local_file_open_unnamed(call, directory, flags, mode, file);
}

int cache_file_link(struct cache_call *call, struct cache_file *file, const char *path)
{
    g_autoptr(shared_run) run = run_above(call, path);
    return run ? -EXDEV : local_file_link(call, file, path);
}

void cache_file_flush(struct cache_file *file)
{
    shared_file_closed(file, true);
}

/* A mapping may have written to the file since it was flushed. */
void cache_file_close(struct cache_file *file)
{
    shared_file_closed(file, false);
    local_file_close(file);
}
