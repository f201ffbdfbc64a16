/* The functions of libc that this library replaces. Those that open a file take a loan, and those
 * that would tell the backing file from the mount's go to the shadow. Reads, writes and mmap are
 * not replaced at all.
 *
 * Each is defined under a name of its own, since libc's headers rename and inline the real ones. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fs/control/swap.h"
#include "preload/loans.h"

#define REPLACE(type, name, parameters)                                                    \
    __attribute__((visibility("default"))) type replaced_##name parameters __asm__(#name); \
    type replaced_##name parameters

/* The function that was replaced. */
#define NEXT(name)                                         \
    ({                                                     \
        static void *_Atomic next;                         \
        if (!next)                                         \
            next = dlsym(RTLD_NEXT, #name);                \
        (__typeof__(replaced_##name) *)atomic_load(&next); \
    })

#define LAST_ARGUMENT(type, before)         \
    ({                                      \
        va_list rest;                       \
        va_start(rest, before);             \
        type argument = va_arg(rest, type); \
        va_end(rest);                       \
        argument;                           \
    })

#define PATH loan_path(path, &(struct descriptor_path){""})
#define MODE \
    (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? LAST_ARGUMENT(mode_t, flags) : 0)

/* Opening. */

#define OPEN(name, parameters, ...)                       \
    REPLACE(int, name, parameters)                        \
    {                                                     \
        return loan_take(NEXT(name)(__VA_ARGS__), flags); \
    }

OPEN(open, (const char *path, int flags, ...), PATH, flags, MODE)
OPEN(open64, (const char *path, int flags, ...), PATH, flags, MODE)
OPEN(openat, (int directory, const char *path, int flags, ...), directory, PATH, flags, MODE)
OPEN(openat64, (int directory, const char *path, int flags, ...), directory, PATH, flags, MODE)
OPEN(__open_2, (const char *path, int flags), PATH, flags)
OPEN(__open64_2, (const char *path, int flags), PATH, flags)
OPEN(__openat_2, (int directory, const char *path, int flags), directory, PATH, flags)
OPEN(__openat64_2, (int directory, const char *path, int flags), directory, PATH, flags)

/* A stream counts as closed on exec, since the next program would not get its buffer anyway. */
static FILE *take_stream(FILE *stream, const char *mode)
{
    if (stream)
        loan_take(fileno(stream), O_CLOEXEC | (*mode == 'w' ? O_TRUNC : 0));
    return stream;
}

#define OPEN_STREAM(open, reopen)                                            \
    REPLACE(FILE *, open, (const char *path, const char *mode))              \
    {                                                                        \
        return take_stream(NEXT(open)(PATH, mode), mode);                    \
    }                                                                        \
    REPLACE(FILE *, reopen, (const char *path, const char *mode, FILE *old)) \
    {                                                                        \
        struct descriptor_path own;                                          \
        int fd = descriptor_of(old);                                         \
        if (!path && loan_shadow(fd) != fd)                                  \
            path = descriptor_path(loan_shadow(fd), &own);                   \
        FILE *stream = NEXT(reopen)(PATH, mode, old);                        \
        loan_end(loan_detach(fd));                                           \
        return stream;                                                       \
    }

/* A stream in memory has none, which is no error here. */
static int descriptor_of(FILE *stream)
{
    int saved = errno;
    int fd = stream ? fileno(stream) : -1;
    errno = saved;
    return fd;
}

OPEN_STREAM(fopen, freopen)
OPEN_STREAM(fopen64, freopen64)

/* Closing. The shadow goes last, so that the daemon finds the file finished. */

static int finish_closing(int result, int shadow)
{
    int failure = loan_end(shadow);
    if (result < 0 || failure == 0)
        return result;
    errno = failure;
    return -1;
}

REPLACE(int, close, (int fd))
{
    int shadow = loan_detach(fd);
    return finish_closing(NEXT(close)(fd), shadow);
}

REPLACE(int, fclose, (FILE * stream))
{
    int shadow = loan_detach(descriptor_of(stream));
    return finish_closing(NEXT(fclose)(stream), shadow);
}

/* Duplicating, and locking. */

REPLACE(int, dup, (int fd))
{
    return loan_share(fd, NEXT(dup)(fd));
}

REPLACE(int, dup2, (int fd, int copy))
{
    return loan_share(fd, NEXT(dup2)(fd, copy));
}

REPLACE(int, dup3, (int fd, int copy, int flags))
{
    return loan_share(fd, NEXT(dup3)(fd, copy, flags));
}

static int control(int (*next)(int, int, ...), int fd, int command, void *argument)
{
    switch (command) {
    case F_DUPFD:
    case F_DUPFD_CLOEXEC:
        return loan_share(fd, next(fd, command, argument));
    case F_GETLK:
    case F_SETLK:
    case F_SETLKW:
    case F_OFD_GETLK:
    case F_OFD_SETLK:
    case F_OFD_SETLKW:
    case F_GETLEASE:
    case F_SETLEASE:
        return next(loan_lock(fd), command, argument);
    default:
        return next(fd, command, argument);
    }
}

REPLACE(int, fcntl, (int fd, int command, ...))
{
    return control(NEXT(fcntl), fd, command, LAST_ARGUMENT(void *, command));
}

REPLACE(int, fcntl64, (int fd, int command, ...))
{
    return control(NEXT(fcntl64), fd, command, LAST_ARGUMENT(void *, command));
}

/* Everything else that the mount must answer. */

#define FORWARD(type, name, parameters, ...) \
    REPLACE(type, name, parameters)          \
    {                                        \
        return NEXT(name)(__VA_ARGS__);      \
    }
#define FD loan_shadow(fd)
#define FD_IF_EMPTY (flags & AT_EMPTY_PATH ? loan_shadow(fd) : fd)

FORWARD(int, flock, (int fd, int operation), FD, operation)
FORWARD(int, lockf, (int fd, int command, off_t length), loan_lock(fd), command, length)
FORWARD(int, lockf64, (int fd, int command, off_t length), loan_lock(fd), command, length)
FORWARD(int, fsync, (int fd), FD)
FORWARD(int, fdatasync, (int fd), FD)
FORWARD(int, fstat, (int fd, void *out), FD, out)
FORWARD(int, fstat64, (int fd, void *out), FD, out)
FORWARD(int, __fxstat, (int version, int fd, void *out), version, FD, out)
FORWARD(int, __fxstat64, (int version, int fd, void *out), version, FD, out)
FORWARD(int, fstatat, (int fd, const char *path, void *out, int flags), FD_IF_EMPTY, path, out,
        flags)
FORWARD(int, fstatat64, (int fd, const char *path, void *out, int flags), FD_IF_EMPTY, path, out,
        flags)
FORWARD(int, __fxstatat, (int version, int fd, const char *path, void *out, int flags), version,
        FD_IF_EMPTY, path, out, flags)
FORWARD(int, __fxstatat64, (int version, int fd, const char *path, void *out, int flags), version,
        FD_IF_EMPTY, path, out, flags)
FORWARD(int, statx, (int fd, const char *path, int flags, unsigned mask, void *out), FD_IF_EMPTY,
        path, flags, mask, out)
FORWARD(int, fstatfs, (int fd, void *out), FD, out)
FORWARD(int, fstatfs64, (int fd, void *out), FD, out)
FORWARD(int, fstatvfs, (int fd, void *out), FD, out)
FORWARD(int, fstatvfs64, (int fd, void *out), FD, out)
FORWARD(int, fchmod, (int fd, mode_t mode), FD, mode)
FORWARD(int, fchown, (int fd, uid_t uid, gid_t gid), FD, uid, gid)
FORWARD(int, futimens, (int fd, const void *times), FD, times)
FORWARD(int, futimes, (int fd, const void *times), FD, times)
FORWARD(int, linkat, (int fd, const char *path, int directory, const char *name, int flags),
        FD_IF_EMPTY, PATH, directory, name, flags)
FORWARD(ssize_t, flistxattr, (int fd, char *names, size_t size), FD, names, size)
FORWARD(ssize_t, fgetxattr, (int fd, const char *name, void *value, size_t size), FD, name, value,
        size)
FORWARD(int, fsetxattr, (int fd, const char *name, const void *value, size_t size, int flags), FD,
        name, value, size, flags)
FORWARD(int, fremovexattr, (int fd, const char *name), FD, name)

REPLACE(int, ioctl, (int fd, unsigned long request, ...))
{
    return NEXT(ioctl)(_IOC_TYPE(request) == CKPTFS_IOCTL_TYPE ? FD : fd, request,
                       LAST_ARGUMENT(void *, request));
}

/* Not by NEXT(): jemalloc calls this while it starts, and an old dlsym() allocates. */
REPLACE(ssize_t, readlink, (const char *path, char *target, size_t size))
{
    return syscall(SYS_readlinkat, AT_FDCWD, PATH, target, size);
}
