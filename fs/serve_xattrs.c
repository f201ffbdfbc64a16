/* Handlers for extended attributes. On a file with no name left they use its descriptor, and must
 * then hide the cache's own attributes as the cache does. */
#include <linux/limits.h>
#include <sys/xattr.h>

#include "base/scope.h"
#include "fs/control/protocol.h"
#include "fs/handles.h"

/* ACLs are refused, because the kernel enforces only the mode on this mount. */
static bool is_acl(const char *name)
{
    return g_str_has_prefix(name, "system.posix_acl_");
}

static bool is_reserved(const char *name)
{
    return g_str_has_prefix(name, CACHE_XATTR_PREFIX);
}

/* `length` is a negative errno or that of `value`. A `size` of 0 asks for the length alone. */
static void reply_value(fuse_req_t req, int length, const char *value, size_t size)
{
    if (length < 0)
        fuse_reply_err(req, -length);
    else if (size == 0)
        fuse_reply_xattr(req, (size_t)length);
    else if ((size_t)length > size)
        fuse_reply_err(req, ERANGE);
    else
        fuse_reply_buf(req, value, (size_t)length);
}

static int get(struct request *request, const char *name, char *value, size_t size)
{
    if (is_acl(name))
        return -EOPNOTSUPP;
    int rc = AT_PATH(request, CACHE_SHARED, NULL,
                     cache_getxattr(&request->call, path, name, value, size));
    g_autoptr(handle_reference) handle =
        rc == -ESTALE || rc == -ENOENT ? handles_borrow(request) : NULL;
    if (!handle)
        return rc;
    if (is_reserved(name))
        return -ENODATA;
    return or_errno(fgetxattr(cache_file_fd(handle->file), name, value, size));
}

static void on_getxattr(fuse_req_t req, fuse_ino_t id, const char *name, size_t size)
{
    struct request request = request_begin(req, id);
    if (g_str_equal(name, CONTROL_XATTR)) {
        const char *directory = request.fs->cache_directory;
        reply_value(req, (int)strlen(directory), directory, size);
        return;
    }
    const char *invitation = request.fs->invitation;
    if (invitation && g_str_equal(name, CONTROL_INVITATION_XATTR)) {
        reply_value(req, (int)strlen(invitation), invitation, size);
        return;
    }
    g_autofree char *value = g_malloc(size);
    reply_value(req, get(&request, name, value, size), value, size);
}

static int list_open_file(int fd, char *names, size_t size)
{
    int length = or_errno(flistxattr(fd, names, size));
    int kept = 0;
    for (int at = 0, next; at < length; at = next) {
        next = at + (int)strlen(names + at) + 1;
        if (is_reserved(names + at))
            continue;
        memmove(names + kept, names + at, (size_t)(next - at));
        kept += next - at;
    }
    return length < 0 ? length : kept;
}

static void on_listxattr(fuse_req_t req, fuse_ino_t id, size_t size)
{
    struct request request = request_begin(req, id);
    g_autofree char *names = g_malloc(XATTR_LIST_MAX);
    int rc = AT_PATH(&request, CACHE_SHARED, NULL,
                     cache_listxattr(&request.call, path, names, XATTR_LIST_MAX));
    g_autoptr(handle_reference) handle = rc == -ESTALE ? handles_borrow(&request) : NULL;
    if (handle)
        rc = list_open_file(cache_file_fd(handle->file), names, XATTR_LIST_MAX);
    reply_value(req, rc, names, size);
}

static int set(struct request *request, const char *name, const char *value, size_t size, int flags)
{
    if (is_acl(name))
        return -EOPNOTSUPP;
    int rc = AT_PATH(request, CACHE_SHARED, NULL,
                     cache_setxattr(&request->call, path, name, value, size, flags));
    g_autoptr(handle_reference) handle = rc == -ESTALE ? handles_borrow(request) : NULL;
    if (!handle)
        return rc;
    if (is_reserved(name))
        return -EPERM;
    return or_errno(fsetxattr(cache_file_fd(handle->file), name, value, size, flags));
}

static void on_setxattr(fuse_req_t req, fuse_ino_t id, const char *name, const char *value,
                        size_t size, int flags)
{
    struct request request = request_begin(req, id);
    fuse_reply_err(req, -set(&request, name, value, size, flags));
}

static int unset(struct request *request, const char *name)
{
    if (is_acl(name))
        return -EOPNOTSUPP;
    int rc = AT_PATH(request, CACHE_SHARED, NULL, cache_removexattr(&request->call, path, name));
    g_autoptr(handle_reference) handle = rc == -ESTALE ? handles_borrow(request) : NULL;
    if (!handle)
        return rc;
    return is_reserved(name) ? -EPERM : or_errno(fremovexattr(cache_file_fd(handle->file), name));
}

static void on_removexattr(fuse_req_t req, fuse_ino_t id, const char *name)
{
    struct request request = request_begin(req, id);
    fuse_reply_err(req, -unset(&request, name));
}

void serve_xattrs(struct fuse_lowlevel_ops *handlers)
{
    handlers->getxattr = on_getxattr;
    handlers->listxattr = on_listxattr;
    handlers->setxattr = on_setxattr;
    handlers->removexattr = on_removexattr;
}
