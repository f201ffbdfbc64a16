/* Preloaded into the daemon, this counts the calls that change what a crash leaves behind, and
 * kills the process just after a chosen one. Those are changes to names and marks, or with
 * CKPTFS_COUNT_SYNCS set, the syncs that decide what a power cut leaves. The count is in the file
 * that CKPTFS_COUNTDOWN names, where the test sets it: the process dies when it reaches zero. */
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

enum {
    CHANGE = 1,
    SYNC = 2
};

static _Atomic int64_t *countdown;
static int counted;

__attribute__((constructor)) static void map_countdown(void)
{
    const char *path = getenv("CKPTFS_COUNTDOWN");
    int fd = path ? open(path, O_RDWR) : -1;
    countdown = mmap(NULL, sizeof *countdown, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (countdown == MAP_FAILED)
        abort();
    close(fd);
    counted = getenv("CKPTFS_COUNT_SYNCS") ? SYNC : CHANGE;
}

#define COUNTED(kind, name, parameters, ...)                                      \
    int name parameters                                                           \
    {                                                                             \
        int result = ((__typeof__(&name))dlsym(RTLD_NEXT, #name))(__VA_ARGS__);   \
        if (result == 0 && (kind)&counted && atomic_fetch_sub(countdown, 1) == 1) \
            kill(getpid(), SIGKILL);                                              \
        return result;                                                            \
    }

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved. */
COUNTED(SYNC, fsync, (int fd), fd)
/* This is how LMDB commits. */
COUNTED(SYNC | CHANGE, fdatasync, (int fd), fd)
COUNTED(CHANGE, mkdirat, (int fd, const char *path, mode_t mode), fd, path, mode)
COUNTED(CHANGE, unlinkat, (int fd, const char *path, int flags), fd, path, flags)
COUNTED(CHANGE, linkat, (int a, const char *from, int b, const char *to, int flags), a, from, b, to,
        flags)
COUNTED(CHANGE, renameat, (int a, const char *from, int b, const char *to), a, from, b, to)
COUNTED(CHANGE, renameat2, (int a, const char *from, int b, const char *to, unsigned flags), a,
        from, b, to, flags)
COUNTED(CHANGE, fsetxattr, (int fd, const char *name, const void *value, size_t size, int flags),
        fd, name, value, size, flags)
COUNTED(CHANGE, fremovexattr, (int fd, const char *name), fd, name)
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
