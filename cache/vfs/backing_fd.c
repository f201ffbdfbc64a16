#include "cache/vfs.h"

#include <fcntl.h>
#include <linux/mount.h>
#include <sys/syscall.h>

#include "base/file.h"
#include "base/scope.h"
#include "cache/disk/mark.h"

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
