/* The calls of local.h that read and change attributes. */
#include <fcntl.h>
#include <linux/limits.h>
#include <sys/xattr.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/disk/mark.h"
#include "cache/fetch/tier.h"
#include "cache/model/members.h"
#include "cache/vfs/local.h"

static int note_changed(struct cache *cache, const char *path, int rc)
{
    if (rc < 0)
        return rc;
    LOCK_SCOPE(&cache->lock);
    struct unit *unit = members_owner(cache, path);
    if (unit)
        members_touch(cache, unit, clock_steady());
    return 0;
}

int local_chmod(struct cache_call *call, const char *path, mode_t mode)
{
    struct cache *cache = call->cache;
    if (cache_is_view(path))
        return -EROFS;
    return note_changed(cache, path, file_chmod(cache->disk->tree_fd, path, mode));
}

int local_chown(struct cache_call *call, const char *path, uid_t uid, gid_t gid)
{
    struct cache *cache = call->cache;
    if (cache_is_view(path))
        return -EROFS;
    return note_changed(
        cache, path,
        or_errno(fchownat(cache->disk->tree_fd, path_or_dot(path), uid, gid, AT_SYMLINK_NOFOLLOW)));
}

static int set_stub_mtime(struct cache *cache, const char *path, struct timespec time)
{
    g_autofree char *absolute = path_join(cache->disk->tree_path, path);
    struct mark mark;
    int rc = mark_read_path(absolute, &mark);
    if (rc < 0 || !mark.stub || time.tv_nsec == UTIME_OMIT)
        return rc;
    mark.mtime = time.tv_nsec == UTIME_NOW ? clock_wall() : clock_from_timespec(time);
    auto_close int fd = open_as_owner(cache->disk->tree_fd, path, O_RDONLY);
    return fd < 0 ? fd : mark_write(fd, &mark);
}

int local_utimens(struct cache_call *call, const char *path, const struct timespec times[2])
{
    struct cache *cache = call->cache;
    if (cache_is_view(path))
        return -EROFS;
    LOCK_SCOPE(&cache->disk->mark_lock);
    int rc =
        or_errno(utimensat(cache->disk->tree_fd, path_or_dot(path), times, AT_SYMLINK_NOFOLLOW));
    if (rc == 0)
        rc = set_stub_mtime(cache, path, times[1]);
    return note_changed(cache, path, rc);
}

/* Only user attributes are allowed. ACLs and capabilities are not, because the archive does not
 * store them. */
bool xattr_is_users(const char *name)
{
    return g_str_has_prefix(name, "user.") && !g_str_has_prefix(name, CACHE_XATTR_PREFIX);
}

int xattr_check_settable(const char *path, const char *name)
{
    if (cache_is_view(path))
        return -EROFS;
    if (!xattr_is_users(name))
        return g_str_has_prefix(name, CACHE_XATTR_PREFIX) ? -EPERM : -ENOTSUP;
    return g_utf8_validate(name, -1, NULL) ? 0 : -EILSEQ;
}

int xattr_copy_out(const char *data, size_t length, void *value, size_t size)
{
    if (size > 0 && size < length)
        return -ERANGE;
    if (size > 0)
        memcpy(value, data, length);
    return (int)length;
}

int local_getxattr(struct cache_call *call, const char *path, const char *name, void *value,
                   size_t size)
{
    bool in_view = cache_is_view(path);
    path = cache_view_target(path);
    if (g_str_equal(name, CACHE_XATTR_PREFIX "tier")) {
        const char *tier = tier_name(tier_of_path(call->cache, path));
        return xattr_copy_out(tier, strlen(tier), value, size);
    }
    if (!xattr_is_users(name))
        return -ENODATA;
    g_autofree char *absolute = path_join(call->cache->disk->tree_path, path);
    int length = or_errno(lgetxattr(absolute, name, value, size));
    return in_view && file_is_missing(length) ? -ENODATA : length;
}

int local_listxattr(struct cache_call *call, const char *path, char *names, size_t size)
{
    g_autofree char *absolute = path_join(call->cache->disk->tree_path, cache_view_target(path));
    g_autofree char *all = g_malloc(XATTR_LIST_MAX);
    int length = or_errno(llistxattr(absolute, all, XATTR_LIST_MAX));
    length = cache_is_view(path) && file_is_missing(length) ? 0 : length;
    g_autoptr(GString) shown = g_string_new(NULL);
    for (int at = 0; at < length; at += (int)strlen(all + at) + 1)
        if (xattr_is_users(all + at))
            g_string_append_len(shown, all + at, (gssize)strlen(all + at) + 1);
    return length < 0 ? length : xattr_copy_out(shown->str, shown->len, names, size);
}

int local_setxattr(struct cache_call *call, const char *path, const char *name, const void *value,
                   size_t size, int flags)
{
    g_autofree char *absolute = path_join(call->cache->disk->tree_path, path);
    int rc = xattr_check_settable(path, name);
    return rc < 0 ? rc
                  : note_changed(call->cache, path,
                                 or_errno(lsetxattr(absolute, name, value, size, flags)));
}

int local_removexattr(struct cache_call *call, const char *path, const char *name)
{
    g_autofree char *absolute = path_join(call->cache->disk->tree_path, path);
    int rc = xattr_check_settable(path, name);
    return rc < 0 ? rc : note_changed(call->cache, path, or_errno(lremovexattr(absolute, name)));
}
