/* Handlers for open files. With passthrough, reads and writes never arrive here. Locks have no
 * handlers, so the kernel keeps them itself. */
#include <fcntl.h>
#include <sys/uio.h>

#include "base/scope.h"
#include "fs/loans.h"
#include "fs/passthrough.h"

/* One copy_file_range() does this much at most, and holds the target's inode lock meanwhile. */
#define COPY_LIMIT ((size_t)256 << 20)

static int descriptor(const struct fuse_file_info *info)
{
    return cache_file_fd(handle_of(info)->file);
}

/* False if the caller has gone. */
static bool reply_open(fuse_req_t req, const struct fuse_entry_param *entry,
                       struct fuse_file_info *info, struct handle *handle)
{
    info->fh = GPOINTER_TO_SIZE(handle);
    info->direct_io = handle->direct;
    info->keep_cache = handle->keep_cache;
    if (passthrough_reply_open(req, entry, info, handle->backing_id) != -ENOENT)
        return true;
    handle_close(handle);
    return false;
}

static void on_open(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
    struct request request = request_begin(req, id);
    struct handle *handle = NULL;
    loans_collect(request.node);
    int rc = handle_open(&request, info->flags, &handle);
    if (rc < 0)
        fuse_reply_err(req, -rc);
    else
        reply_open(req, NULL, info, handle);
}

struct creation {
    const char *name;
    int flags;
    mode_t mode;
    struct cache_file *file;
    struct node *node;
    struct stat attributes;
};

static int create_file(struct request *request, const char *path, struct creation *new)
{
    /* Always use O_EXCL. If the file has appeared since the kernel's lookup, the kernel has not
     * checked its permissions, and -ESTALE makes it start again. */
    int rc = new->name
                 ? cache_file_open(&request->call, path, new->flags | O_CREAT | O_EXCL, new->mode,
                                   &new->file)
                 : cache_file_open_unnamed(&request->call, path, new->flags, new->mode, &new->file);
    if (rc == -EEXIST && !(new->flags &O_EXCL))
        return -ESTALE;
    if (rc == 0)
        rc = or_errno(fstat(cache_file_fd(new->file), &new->attributes));
    /* The kernel takes one off for a file that has no name. */
    new->attributes.st_nlink = 1;
    if (rc == 0)
        new->node = nodes_add(request->nodes, request->node, new->name, NULL, &new->attributes);
    return rc;
}

static void on_create(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode,
                      struct fuse_file_info *info)
{
    name = g_str_equal(name, LIBFUSE_NO_NAME) ? NULL : name;
    struct request request = request_begin(req, parent);
    struct creation new = {.name = name, .flags = info->flags, .mode = mode & ALLPERMS};
    int rc = AT_PATH(&request, CACHE_SHARED, name, create_file(&request, path, &new));
    if (rc < 0) {
        g_clear_pointer(&new.file, cache_file_close);
        fuse_reply_err(req, -rc);
        return;
    }

    struct handle *handle = NULL;
    rc = handle_adopt(request.nodes, new.node, new.file, info->flags, &handle);
    struct fuse_entry_param entry = request_entry(&request, new.node, &new.attributes);
    if (rc < 0)
        fuse_reply_err(req, -rc);
    if (rc < 0 || !reply_open(req, &entry, info, handle))
        nodes_release(request.nodes, new.node, 1);
}

#if LIBFUSE_AT_LEAST(17)
static void on_tmpfile(fuse_req_t req, fuse_ino_t parent, mode_t mode, struct fuse_file_info *info)
{
    on_create(req, parent, LIBFUSE_NO_NAME, mode, info);
}
#endif

/* close() waits for this, and not for RELEASE. It also fails if the daemon has died. */
static void on_flush(fuse_req_t req, G_GNUC_UNUSED fuse_ino_t id, struct fuse_file_info *info)
{
    struct handle *handle = handle_of(info);
    if (!loan_is_swapping(handle)) {
        loans_collect(handle->node);
        cache_file_flush(handle->file);
    }
    fuse_reply_err(req, 0);
}

static void on_release(fuse_req_t req, G_GNUC_UNUSED fuse_ino_t id, struct fuse_file_info *info)
{
    handle_close(handle_of(info));
    fuse_reply_err(req, 0);
}

static void reply_bytes(void *req, const void *data, size_t length)
{
    fuse_reply_buf(req, data, length);
}

static void on_read(fuse_req_t req, fuse_ino_t id, size_t size, off_t offset,
                    struct fuse_file_info *info)
{
    /* Hold the handle, because RELEASE can arrive while the reply is still using its descriptor. */
    g_autoptr(handle_reference) handle = handle_hold(handle_of(info));
    struct request request = request_begin(req, id);
    bool exported = cache_file_is_exported(handle->file);
    int rc = exported ? cache_file_read(&request.call, handle->file, (uint64_t)offset, size,
                                        reply_bytes, req)
                      : cache_file_await(&request.call, handle->file, (uint64_t)offset, size);
    if (rc < 0)
        fuse_reply_err(req, -rc);
    if (rc < 0 || exported)
        return;
    struct fuse_bufvec data = FUSE_BUFVEC_INIT(size);
    /* Without the retry, a short read would be taken for the end of the file. */
    data.buf[0].flags = FUSE_BUF_IS_FD | FUSE_BUF_FD_SEEK | FUSE_BUF_FD_RETRY;
    data.buf[0].fd = cache_file_fd(handle->file);
    data.buf[0].pos = offset;
    fuse_reply_data(req, &data, 0);
}

static void reply_written(fuse_req_t req, int written)
{
    if (written < 0)
        fuse_reply_err(req, -written);
    else
        fuse_reply_write(req, (size_t)written);
}

static void on_write(fuse_req_t req, fuse_ino_t id, const char *data, size_t size, off_t offset,
                     struct fuse_file_info *info)
{
    const struct handle *handle = handle_of(info);
    /* The kernel appends at the size that it last heard of. */
    bool to_end = handle->beside_loan && info->flags & O_APPEND && !info->writepage;
    int written = or_errno(to_end ? pwritev2(descriptor(info), &(struct iovec){(void *)data, size},
                                             1, offset, RWF_APPEND)
                                  : pwrite(descriptor(info), data, size, offset));
    /* A direct write bypasses the page cache, so drop the pages that other handles have cached. A
     * write-back from a mapping comes from those pages, so it needs no invalidation. */
    if (written > 0 && handle->direct && !info->writepage && handle_has_company(handle)) {
        const struct filesystem *fs = fuse_req_userdata(req);
        fuse_lowlevel_notify_inval_inode(fs->session, id, offset, written);
    }
    reply_written(req, written);
}

static void on_copy_file_range(fuse_req_t req, fuse_ino_t from_id, off_t from_offset,
                               struct fuse_file_info *from, G_GNUC_UNUSED fuse_ino_t to_id,
                               off_t to_offset, struct fuse_file_info *to, size_t length, int flags)
{
    length = MIN(length, COPY_LIMIT);
    struct request request = request_begin(req, from_id);
    struct cache_file *source = handle_of(from)->file;
    /* The kernel then copies it with reads and writes. */
    int rc = cache_file_is_exported(source)
                 ? -EOPNOTSUPP
                 : cache_file_await(&request.call, source, (uint64_t)from_offset, length);
    if (rc == 0)
        rc = or_errno(copy_file_range(descriptor(from), &from_offset, descriptor(to), &to_offset,
                                      length, (unsigned)flags));
    reply_written(req, rc);
}

static void on_fsync(fuse_req_t req, G_GNUC_UNUSED fuse_ino_t id, int data_only,
                     struct fuse_file_info *info)
{
    fuse_reply_err(req, -cache_file_sync(handle_of(info)->file, data_only));
}

static void on_fallocate(fuse_req_t req, G_GNUC_UNUSED fuse_ino_t id, int mode, off_t offset,
                         off_t length, struct fuse_file_info *info)
{
    fuse_reply_err(req, -or_errno(fallocate(descriptor(info), mode, offset, length)));
}

/* The holes in a file that is not local are data that has yet to be fetched. */
static off_t seek_data_or_hole(struct cache_file *file, off_t offset, int whence)
{
    if (cache_file_is_local(file)) {
        off_t found = lseek(cache_file_fd(file), offset, whence);
        return found < 0 ? -errno : found;
    }
    struct stat attributes;
    int rc = cache_file_stat(file, &attributes);
    if (rc < 0)
        return rc;
    if (offset < 0 || offset >= attributes.st_size)
        return -ENXIO;
    return whence == SEEK_HOLE ? attributes.st_size : offset;
}

static void on_lseek(fuse_req_t req, G_GNUC_UNUSED fuse_ino_t id, off_t offset, int whence,
                     struct fuse_file_info *info)
{
    off_t found = seek_data_or_hole(handle_of(info)->file, offset, whence);
    if (found < 0)
        fuse_reply_err(req, (int)-found);
    else
        fuse_reply_lseek(req, found);
}

void serve_files(struct fuse_lowlevel_ops *handlers)
{
    handlers->open = on_open;
    handlers->create = on_create;
#if LIBFUSE_AT_LEAST(17)
    handlers->tmpfile = on_tmpfile;
#endif
    handlers->flush = on_flush;
    handlers->release = on_release;
    handlers->read = on_read;
    handlers->write = on_write;
    handlers->copy_file_range = on_copy_file_range;
    handlers->fsync = on_fsync;
    handlers->fallocate = on_fallocate;
    handlers->lseek = on_lseek;
}
