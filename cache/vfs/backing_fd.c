#include "cache/vfs.h"

#include <fcntl.h>
#include <linux/mount.h>
#include <sys/file.h>
#include <sys/syscall.h>

#include "base/file.h"
#include "base/scope.h"
#include "cache/disk/mark.h"

/* The wheel is built with headers from before Linux 5.12. */
#ifndef MOUNT_ATTR_SIZE_VER0
#define SYS_mount_setattr 442
struct mount_attr {
    uint64_t attr_set, attr_clr, propagation, userns_fd;
};
#endif

/* Reopens the file through a detached, read-only mount of that one file. The mount ends when the
 * descriptor is closed. */
static int reopen_confined(int fd)
{
    struct mount_attr limits = {.attr_set = MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID};
    auto_close int mount = or_errno(
        syscall(SYS_open_tree, fd, "", AT_EMPTY_PATH | OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC));
    if (mount < 0 ||
        syscall(SYS_mount_setattr, mount, "", AT_EMPTY_PATH, &limits, sizeof limits) < 0)
        return -EPERM;
    return file_reopen(mount, O_RDONLY);
}

int cache_file_lend(struct cache_file *file, bool confined)
{
    int fd = cache_file_fd(file);
    int mode = fcntl(fd, F_GETFL) & O_ACCMODE;
    if (mode != O_RDONLY && mode != O_RDWR)
        return -EBADF;
    if (!cache_file_is_local(file))
        return -ENODATA;
    return confined ? reopen_confined(fd) : reopen_as_owner(fd, O_RDONLY);
}

/* The lock belongs to the open file, and so lasts as long as any duplicate or mapping of it does.
 */
int cache_file_lend_to_write(struct cache_file *file)
{
    int fd = cache_file_fd(file);
    auto_close int lent = reopen_as_owner(fd, fcntl(fd, F_GETFL) & (O_ACCMODE | O_SYNC | O_DSYNC));
    int rc = lent < 0 ? lent : or_errno(flock(lent, LOCK_SH | LOCK_NB));
    return rc < 0 ? rc : steal_fd(&lent);
}

bool cache_file_is_lent(struct cache_file *file)
{
    int fd = cache_file_fd(file);
    return flock(fd, LOCK_EX | LOCK_NB) < 0 || flock(fd, LOCK_UN) < 0;
}
