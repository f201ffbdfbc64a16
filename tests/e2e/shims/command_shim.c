/* Preloaded into a command, this fails one call of the function CKPTFS_FAIL_NAME: the one numbered
 * CKPTFS_FAIL_CALL, with CKPTFS_FAIL_ERRNO. The next call works again, as after a failed
 * write-back. It prints a line, so that a test can tell when there was no such call. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static long setting(const char *name)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : 0;
}

static bool fails(const char *name)
{
    static _Atomic long calls;
    const char *chosen = getenv("CKPTFS_FAIL_NAME");
    if (!chosen || strcmp(name, chosen) != 0 || ++calls != setting("CKPTFS_FAIL_CALL"))
        return false;
    dprintf(STDERR_FILENO, "failed call: %s\n", name);
    errno = (int)setting("CKPTFS_FAIL_ERRNO");
    return true;
}

#define FAILING(type, name, parameters, ...)                \
    type name parameters                                    \
    {                                                       \
        return fails(#name) ? -1 : REAL(name)(__VA_ARGS__); \
    }

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved. */
FAILING(int, fsync, (int fd), fd)
FAILING(int, mkdir, (const char *path, mode_t mode), path, mode)
FAILING(int, mkdirat, (int fd, const char *path, mode_t mode), fd, path, mode)
FAILING(int, renameat, (int a, const char *from, int b, const char *to), a, from, b, to)
FAILING(int, fallocate64, (int fd, int mode, off64_t at, off64_t size), fd, mode, at, size)
FAILING(ssize_t, pwrite64, (int fd, const void *data, size_t size, off64_t at), fd, data, size, at)
FAILING(int, sync_file_range, (int fd, off64_t at, off64_t size, unsigned flags), fd, at, size,
        flags)
FAILING(ssize_t, copy_file_range,
        (int a, off64_t *from, int b, off64_t *to, size_t size, unsigned flags), a, from, b, to,
        size, flags)

int close(int fd)
{
    bool was_written = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY;
    int result = REAL(close)(fd);
    return was_written && fails("close") ? -1 : result;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
