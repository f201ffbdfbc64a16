/* Handlers for stat, chmod, chown, truncate, utimens and statfs. They use the node's path, or an
 * open file if the node has no name left. */
#include <fcntl.h>

#include "base/scope.h"
#include "fs/handles.h"

static int stat_nameless(const struct request *request, struct stat *attributes)
{
    g_autoptr(handle_reference) handle = handles_borrow(request);
    if (handle)
        return cache_file_stat(handle->file, attributes);

    /* A removed directory or FIFO can still be open, or be somebody's working directory. */
    LOCK_SCOPE(&request->nodes->lock);
    *attributes = request->node->attributes;
    attributes->st_nlink = 0;
    return request->node->removed ? 0 : -ESTALE;
}

static void reply_attributes(fuse_req_t req, struct request *request)
{
    struct stat attributes;
    int rc = AT_PATH(request, CACHE_SHARED, NULL, cache_stat(&request->call, path, &attributes));
    if (rc == 0)
        handles_correct(request, request->node, &attributes);
    /* -ENOENT means that an unlink has removed the file, but has not updated the nodes yet. */
    if (rc == -ESTALE || rc == -ENOENT)
        rc = stat_nameless(request, &attributes);
    if (rc < 0)
        fuse_reply_err(req, -rc);
    else
        fuse_reply_attr(req, &attributes, request_attribute_seconds(request, request->node));
}

static void on_getattr(fuse_req_t req, fuse_ino_t id, G_GNUC_UNUSED struct fuse_file_info *info)
{
    struct request request = request_begin(req, id);
    reply_attributes(req, &request);
}

static int set_size(struct request *request, off_t size, const struct fuse_file_info *info)
{
    g_autoptr(handle_reference) opened = NULL;
    int rc = info ? 0 : handle_open(request, O_WRONLY | (size == 0 ? O_TRUNC : 0), &opened);
    if (rc < 0)
        return rc;
    rc = or_errno(ftruncate(cache_file_fd((info ? handle_of(info) : opened)->file), size));
    if (opened)
        cache_file_flush(opened->file);
    return rc;
}

static int set_owner(struct request *request, const struct stat *wanted, int fields)
{
    uid_t uid = fields & FUSE_SET_ATTR_UID ? wanted->st_uid : (uid_t)-1;
    gid_t gid = fields & FUSE_SET_ATTR_GID ? wanted->st_gid : (gid_t)-1;
    int rc = AT_PATH(request, CACHE_SHARED, NULL, cache_chown(&request->call, path, uid, gid));
    g_autoptr(handle_reference) handle = rc == -ESTALE ? handles_borrow(request) : NULL;
    return handle ? or_errno(fchown(cache_file_fd(handle->file), uid, gid)) : rc;
}

static int set_mode(struct request *request, mode_t mode)
{
    int rc = AT_PATH(request, CACHE_SHARED, NULL, cache_chmod(&request->call, path, mode));
    g_autoptr(handle_reference) handle = rc == -ESTALE ? handles_borrow(request) : NULL;
    return handle ? or_errno(fchmod(cache_file_fd(handle->file), mode)) : rc;
}

static struct timespec choose_time(struct timespec given, bool set, bool now)
{
    if (now)
        return (struct timespec){.tv_nsec = UTIME_NOW};
    return set ? given : (struct timespec){.tv_nsec = UTIME_OMIT};
}

static int set_times(struct request *request, const struct stat *wanted, int fields)
{
    const struct timespec times[2] = {
        choose_time(wanted->st_atim, fields & FUSE_SET_ATTR_ATIME,
                    fields & FUSE_SET_ATTR_ATIME_NOW),
        choose_time(wanted->st_mtim, fields & FUSE_SET_ATTR_MTIME,
                    fields & FUSE_SET_ATTR_MTIME_NOW),
    };
    int rc = AT_PATH(request, CACHE_SHARED, NULL, cache_utimens(&request->call, path, times));
    g_autoptr(handle_reference) handle = rc == -ESTALE ? handles_borrow(request) : NULL;
    return handle ? or_errno(futimens(cache_file_fd(handle->file), times)) : rc;
}

static void on_setattr(fuse_req_t req, fuse_ino_t id, struct stat *wanted, int fields,
                       struct fuse_file_info *info)
{
    struct request request = request_begin(req, id);
    int rc = 0;
    if (fields & FUSE_SET_ATTR_SIZE)
        rc = set_size(&request, wanted->st_size, info);
    if (rc == 0 && (fields & (FUSE_SET_ATTR_UID | FUSE_SET_ATTR_GID)))
        rc = set_owner(&request, wanted, fields);
    if (rc == 0 && (fields & FUSE_SET_ATTR_MODE))
        rc = set_mode(&request, wanted->st_mode & ALLPERMS);
    if (rc == 0 && (fields & (FUSE_SET_ATTR_ATIME | FUSE_SET_ATTR_MTIME)))
        rc = set_times(&request, wanted, fields);
    if (rc < 0)
        fuse_reply_err(req, -rc);
    else
        reply_attributes(req, &request);
}

static void on_statfs(fuse_req_t req, fuse_ino_t id)
{
    struct statvfs space;
    int rc = cache_statfs(request_begin(req, id).call.cache, &space);
    if (rc < 0)
        fuse_reply_err(req, -rc);
    else
        fuse_reply_statfs(req, &space);
}

void serve_attributes(struct fuse_lowlevel_ops *handlers)
{
    handlers->getattr = on_getattr;
    handlers->setattr = on_setattr;
    handlers->statfs = on_statfs;
}
