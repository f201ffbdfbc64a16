/* The calls behind the filesystem. They return 0 or a negative errno for the application, check no
 * permissions, and follow no symlink.
 *
 * A call that takes a path runs between cache_enter() and cache_leave(), so that no rename can
 * change the path meanwhile. It never waits for the network there. If it needs something slow
 * first, it changes nothing and returns CACHE_RETRY:
 *
 *     do {
 *         cache_enter(cache, CACHE_SHARED);
 *         rc = cache_unlink(&call, path_of(node));
 *         cache_leave(cache);
 *     } while (cache_should_retry(&call, &rc));
 *
 * Calls on an open `cache_file` do not need cache_enter(). Those that may block must be made
 * outside it. */
#pragma once

#include <glib.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "cache/cache.h"

#define CACHE_RETRY (-100000)

/* One request. Zero it, then fill in the public part. */
struct cache_call {
    struct cache *cache;
    uid_t uid; /* the caller, who owns what the call creates */
    gid_t gid;
    pid_t thread;                       /* the caller's, or 0 */
    bool (*interrupted)(void *context); /* polled while waiting, to give -EINTR; may be NULL */
    void *context;

    bool current;  /* cache_stat() must not answer from what other nodes said earlier */
    bool fleeting; /* set by cache_stat() if its answer must not be cached, or given to another
                      caller */

    /* Private: what CACHE_RETRY is waiting for. */
    int (*prepare)(struct cache_call *call, const char *path);
    char *prepare_path;
    bool deep;
    bool freshened;
    bool completes; /* `prepare` gives the call's result */
    /* Private, in .weights/. */
    bool caught_up;
    unsigned stale_exports;
    struct exporter *exporter;
    struct exported *exported;
    /* Private, in a shared run. */
    int64_t asked_at; /* an answer to an earlier question is too old */
    bool done;        /* `prepare` has done the call's work, with this result: */
    int outcome;
    int directory_fd;
};

enum cache_access {
    CACHE_SHARED,
    CACHE_EXCLUSIVE, /* for cache_rename() and cache_rmdir() */
};

/* Not recursive. */
void cache_enter(struct cache *cache, enum cache_access access);
void cache_leave(struct cache *cache);
/* If `*rc` is CACHE_RETRY, blocks until the call has what it needs, and returns true. If that
 * fails, it returns false with the errno in `*rc`. Any other `*rc` gives false. */
bool cache_should_retry(struct cache_call *call, int *rc);

int cache_stat(struct cache_call *call, const char *path, struct stat *attributes);
/* The caller frees `*target`. */
int cache_readlink(struct cache_call *call, const char *path, char **target);
/* Returns a descriptor for cache_readdir() and fsync, which the caller closes. The directory holds
 * no entries of ckptfs's own. */
int cache_opendir(struct cache_call *call, const char *path);
/* Call before reading from offset 0. In a shared run, this is what asks for the listing. */
int cache_rewinddir(struct cache_call *call, const char *path, int fd);
/* Needs no lock. getdents64() from `offset`, which is 0 or an entry's d_off. Returns a length. */
int cache_readdir(int fd, off_t offset, void *entries, size_t size);
/* Needs no lock. */
int cache_statfs(struct cache *cache, struct statvfs *space);

int cache_mkdir(struct cache_call *call, const char *path, mode_t mode);
int cache_mknod(struct cache_call *call, const char *path, mode_t mode, dev_t device);
int cache_symlink(struct cache_call *call, const char *target, const char *path);
int cache_link(struct cache_call *call, const char *from, const char *to);
int cache_unlink(struct cache_call *call, const char *path);
int cache_rmdir(struct cache_call *call, const char *path);
/* `flags` as for renameat2(): RENAME_NOREPLACE or RENAME_EXCHANGE. */
int cache_rename(struct cache_call *call, const char *from, const char *to, unsigned flags);

int cache_chmod(struct cache_call *call, const char *path, mode_t mode);
int cache_chown(struct cache_call *call, const char *path, uid_t uid, gid_t gid);
int cache_utimens(struct cache_call *call, const char *path, const struct timespec times[2]);

/* These two return a length, like the system calls. CACHE_XATTR_PREFIX "tier" gives the tier. */
int cache_getxattr(struct cache_call *call, const char *path, const char *name, void *value,
                   size_t size);
int cache_listxattr(struct cache_call *call, const char *path, char *names, size_t size);
int cache_setxattr(struct cache_call *call, const char *path, const char *name, const void *value,
                   size_t size, int flags);
int cache_removexattr(struct cache_call *call, const char *path, const char *name);

/* An open regular file. It stays readable whatever happens to its name. */
struct cache_file;

/* open(2), with O_CREAT, O_EXCL, O_TRUNC, O_SYNC and O_DSYNC; O_APPEND is only a hint. To truncate
 * by name, open for writing (with O_TRUNC if the size is 0) and truncate the descriptor.
 *
 * Eviction and O_TRUNC put a new backing file under a name, so two opens of one path may differ in
 * the st_ino of their descriptors. Opening for writing clears setuid and setgid, unless by root. */
int cache_file_open(struct cache_call *call, const char *path, int flags, mode_t mode,
                    struct cache_file **file);
/* O_TMPFILE, and giving such a file a name. In a shared run they give -EOPNOTSUPP and -EXDEV. */
int cache_file_open_unnamed(struct cache_call *call, const char *directory, int flags, mode_t mode,
                            struct cache_file **file);
int cache_file_link(struct cache_call *call, struct cache_file *file, const char *path);
/* Opens the same backing file again, for a file that no longer has a name. Returns -ESTALE if that
 * would allow writes to bytes that a sealed generation still holds. */
int cache_file_reopen(struct cache_file *file, int flags, struct cache_file **again);
/* For each close(2), outside cache_enter(). In a shared run, it blocks until the other nodes can
 * see what was written, or have been unreachable for some seconds. */
void cache_file_flush(struct cache_file *file);
/* Must be called outside cache_enter(). */
void cache_file_close(struct cache_file *file);

/* Borrowed, with the access mode asked for. Read it only after cache_file_await(). */
int cache_file_fd(const struct cache_file *file);
/* True if every byte is on this disk, so that the kernel may read the descriptor directly. It is
 * true of every file open for writing, and never turns false. In a file that is not local, holes
 * are unfetched data and must not be reported as holes. */
bool cache_file_is_local(struct cache_file *file);
/* Blocks until the range, clipped to the file, is on this disk and verified, and reads ahead. */
int cache_file_await(struct cache_call *call, struct cache_file *file, uint64_t offset,
                     uint64_t length);
/* Whether it is a file of .weights/. Its descriptor then has none of its bytes, and only
 * cache_file_read() gives them. */
bool cache_file_is_exported(const struct cache_file *file);
typedef void cache_sink(void *context, const void *data, size_t length);
/* For such a file. On success it has called `sink` once, with the range clipped to the file. */
int cache_file_read(struct cache_call *call, struct cache_file *file, uint64_t offset,
                    size_t length, cache_sink *sink, void *context);
/* fsync(2). Once it has failed for bytes that were not durable yet, it fails every time. */
int cache_file_sync(struct cache_file *file, bool data_only);
int cache_file_stat(struct cache_file *file, struct stat *attributes);

/* For readers that cannot go through FUSE, such as cuFile. Returns a new read-only descriptor of
 * the backing file, which the caller closes. It keeps its bytes for as long as it is open, with or
 * without the daemon, because eviction renames a stub over a file and never empties it. Needs no
 * lock. -EBADF unless `file` is open for reading, and -ENODATA while some bytes are not local.
 *
 * A file's owner could reopen a read-only descriptor for writing, or change the file's mark through
 * it. With `confined`, the descriptor is on a read-only mount, which prevents both. That needs
 * CAP_SYS_ADMIN and Linux 5.12, and otherwise gives -EPERM. */
int cache_file_lend(struct cache_file *file, bool confined);
/* The same for a file that is open for writing, with its access mode. Nothing is sealed while the
 * descriptor or a mapping of it lasts. Keep `file` open until then, so that the save's quiet time
 * starts when the writing ends. */
int cache_file_lend_to_write(struct cache_file *file);
/* Whether any such descriptor or mapping of the backing file is left. Calls for one backing file
 * must not overlap with one another, or with cache_file_lend_to_write(). */
bool cache_file_is_lent(struct cache_file *file);

/* Whether the path is in a view: a read-only directory at the root, such as .tiers/, that is not on
 * the disk and that the root does not list. */
bool cache_is_view(const char *path);
/* The path in the tree that `path` stands for. It points into `path`. */
const char *cache_view_target(const char *path);
