/* The calls of vfs.h as this node's own tree answers them. cache/vfs.c sends each call here, unless
 * its path is in a shared run. */
#pragma once

#include <fcntl.h>

#include "cache/vfs.h"

int local_stat(struct cache_call *call, const char *path, struct stat *attributes);
int local_readlink(struct cache_call *call, const char *path, char **target);
int local_opendir(struct cache_call *call, const char *path);

int local_mkdir(struct cache_call *call, const char *path, mode_t mode);
int local_mknod(struct cache_call *call, const char *path, mode_t mode, dev_t device);
int local_symlink(struct cache_call *call, const char *target, const char *path);
int local_link(struct cache_call *call, const char *from, const char *to);
int local_unlink(struct cache_call *call, const char *path);
int local_rmdir(struct cache_call *call, const char *path);
int local_rename(struct cache_call *call, const char *from, const char *to, unsigned flags);
/* unlinkat() and renameat2() with no regard to what the archive has, so never CACHE_RETRY. */
int local_remove(struct cache_call *call, const char *path, int flags);
int local_move(struct cache_call *call, const char *from, const char *to, unsigned flags);

int local_chmod(struct cache_call *call, const char *path, mode_t mode);
int local_chown(struct cache_call *call, const char *path, uid_t uid, gid_t gid);
int local_utimens(struct cache_call *call, const char *path, const struct timespec times[2]);

int local_getxattr(struct cache_call *call, const char *path, const char *name, void *value,
                   size_t size);
int local_listxattr(struct cache_call *call, const char *path, char *names, size_t size);
int local_setxattr(struct cache_call *call, const char *path, const char *name, const void *value,
                   size_t size, int flags);
int local_removexattr(struct cache_call *call, const char *path, const char *name);
/* Whether users may have an attribute of this name. */
bool xattr_is_users(const char *name);
int xattr_check_settable(const char *path, const char *name);
/* Returns `length` or -ERANGE, as getxattr() does. */
int xattr_copy_out(const char *data, size_t length, void *value, size_t size);

static inline bool open_writes(int flags)
{
    return (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC;
}

int local_file_open(struct cache_call *call, const char *path, int flags, mode_t mode,
                    struct cache_file **file);
int local_file_open_unnamed(struct cache_call *call, const char *directory, int flags, mode_t mode,
                            struct cache_file **file);
int local_file_link(struct cache_call *call, struct cache_file *file, const char *path);
/* For a file that has no name in the tree. Takes `fd`, which may be a negative errno. */
int local_file_adopt(struct cache *cache, int fd, int flags, struct cache_file **file);
void local_file_close(struct cache_file *file);
struct cache *local_file_cache(const struct cache_file *file);
bool local_file_is_writer(const struct cache_file *file);
/* The path of a file that is open for writing, which the caller frees; NULL if it has none. Tells
 * whether its size or mtime has changed since the last call. */
char *local_file_path(struct cache_file *file, bool *changed);
