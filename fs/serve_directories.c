/* Handlers for open directories. The handle is a descriptor, and offsets are the disk's own. */
#include <dirent.h>

#include "base/scope.h"
#include "fs/request.h"

static void on_opendir(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
    struct request request = request_begin(req, id);
    int fd = AT_PATH(&request, CACHE_SHARED, NULL, cache_opendir(&request.call, path));
    if (fd < 0) {
        fuse_reply_err(req, -fd);
        return;
    }
    info->fh = (uint64_t)fd;
    if (fuse_reply_open(req, info) == -ENOENT) /* the caller has gone */
        close(fd);
}

/* A directory that has no name any more is read as it was opened. */
static int rewind_directory(fuse_req_t req, fuse_ino_t id, int fd)
{
    struct request request = request_begin(req, id);
    struct stat opened;
    int rc = AT_PATH(&request, CACHE_SHARED, NULL, cache_rewinddir(&request.call, path, fd));
    return rc == -ESTALE && fstat(fd, &opened) == 0 &&
                   (S_ISDIR(opened.st_mode) || opened.st_size > 0)
               ? 0
               : rc;
}

static void on_readdir(fuse_req_t req, fuse_ino_t id, size_t size, off_t offset,
                       struct fuse_file_info *info)
{
    g_autofree char *entries = g_malloc(size);
    int rc = offset == 0 ? rewind_directory(req, id, (int)info->fh) : 0;
    int length = rc < 0 ? rc : cache_readdir((int)info->fh, offset, entries, size);
    if (length < 0) {
        fuse_reply_err(req, -length);
        return;
    }

    g_autofree char *reply = g_malloc(size);
    size_t used = 0;
    for (ssize_t at = 0; at < length;) {
        const struct dirent64 *entry = (const void *)(entries + at);
        struct stat attributes = {.st_ino = entry->d_ino, .st_mode = DTTOIF(entry->d_type)};
        size_t needed = fuse_add_direntry(req, reply + used, size - used, entry->d_name,
                                          &attributes, entry->d_off);
        if (needed > size - used)
            break;
        used += needed;
        at += entry->d_reclen;
    }
    fuse_reply_buf(req, reply, used);
}

static void on_fsyncdir(fuse_req_t req, G_GNUC_UNUSED fuse_ino_t id, int data_only,
                        struct fuse_file_info *info)
{
    int fd = (int)info->fh;
    fuse_reply_err(req, -or_errno(data_only ? fdatasync(fd) : fsync(fd)));
}

static void on_releasedir(fuse_req_t req, G_GNUC_UNUSED fuse_ino_t id, struct fuse_file_info *info)
{
    close((int)info->fh);
    fuse_reply_err(req, 0);
}

void serve_directories(struct fuse_lowlevel_ops *handlers)
{
    handlers->opendir = on_opendir;
    handlers->readdir = on_readdir;
    handlers->fsyncdir = on_fsyncdir;
    handlers->releasedir = on_releasedir;
}
