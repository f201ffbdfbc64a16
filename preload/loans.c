/* System calls are made directly here, because calls.c has replaced their functions. */
#include "preload/loans.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fs/control/swap.h"
#include "gpu/lib/borrow.h"

#define MAX_DESCRIPTOR 65536
/* Above the numbers that programs choose for themselves, and well below the usual limit of 1024. */
#define FIRST_SHADOW 512
#define MAX_LOANS 128
#define FOREIGN_DEVICES 16
/* It marks a shadow's open file, and is the signal that would be sent anyway. */
#define SHADOW_SIGNAL SIGIO

struct identity {
    uint64_t inode;
    uint32_t major;
    uint32_t minor;
};

struct loan {
    atomic_int shadow; /* 0 for none; it is stored last */
    struct identity backing;
    atomic_int shadow_of; /* if this descriptor is itself a shadow */
};

static struct loan loans[MAX_DESCRIPTOR];
static atomic_int loan_count;
/* A child of vfork() shares this memory but not the descriptors, and so must change nothing. */
static pid_t owner;
/* The minor numbers of filesystems that have turned out not to be ckptfs. */
static atomic_uint foreign[FOREIGN_DEVICES];

static void restore_errno(const int *saved)
{
    errno = *saved;
}
#define KEEP_ERRNO __attribute__((cleanup(restore_errno), unused)) const int saved_errno = errno

static void own_the_records(void)
{
    owner = getpid();
}

__attribute__((constructor)) static void start(void)
{
    own_the_records();
    pthread_atfork(NULL, NULL, own_the_records);
}

/* False unless it is a regular file. It sends no request to a mount. */
static bool identify(int fd, struct identity *identity)
{
    struct statx found;
    if (syscall(SYS_statx, fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO,
                &found) < 0)
        return false;
    *identity = (struct identity){found.stx_ino, found.stx_dev_major, found.stx_dev_minor};
    return S_ISREG(found.stx_mode);
}

static bool still_is(int fd, const struct identity *expected)
{
    struct identity found;
    return identify(fd, &found) && memcmp(&found, expected, sizeof found) == 0;
}

/* The program may have closed it, and reused its number. The inode cannot tell, because a file in
 * the mount gets a new one when its sealed version is overwritten. */
static bool is_shadow_of(int shadow, int fd)
{
    return shadow && loans[shadow].shadow_of == fd &&
           syscall(SYS_fcntl, shadow, F_GETSIG) == SHADOW_SIGNAL;
}

static bool has_record(int fd)
{
    return fd >= 0 && fd < MAX_DESCRIPTOR && loans[fd].shadow;
}

/* Returns the shadow, or 0 if that cannot be had. */
static int make_shadow(int from, int fd)
{
    if (fd >= MAX_DESCRIPTOR || loan_count >= MAX_LOANS || getpid() != owner)
        return 0;
    long shadow = syscall(SYS_fcntl, from, F_DUPFD_CLOEXEC, FIRST_SHADOW);
    if (shadow < 0)
        return 0;
    if (shadow < MAX_DESCRIPTOR && syscall(SYS_fcntl, shadow, F_SETSIG, SHADOW_SIGNAL) == 0)
        return (int)shadow;
    loan_end((int)shadow);
    return 0;
}

static void record(int fd, int shadow, struct identity backing)
{
    loans[fd].backing = backing;
    loans[shadow].shadow_of = fd;
    loans[fd].shadow = shadow;
    loan_count++;
}

int loan_detach(int fd)
{
    if (!has_record(fd) || getpid() != owner)
        return 0;
    KEEP_ERRNO;
    int shadow = atomic_exchange(&loans[fd].shadow, 0);
    loan_count -= shadow != 0;
    return is_shadow_of(shadow, fd) ? shadow : 0;
}

int loan_end(int shadow)
{
    KEEP_ERRNO;
    return shadow && syscall(SYS_close, shadow) < 0 ? errno : 0;
}

int loan_shadow(int fd)
{
    if (!has_record(fd))
        return fd;
    KEEP_ERRNO;
    int shadow = loans[fd].shadow;
    if (still_is(fd, &loans[fd].backing) && is_shadow_of(shadow, fd))
        return shadow;
    loan_end(loan_detach(fd));
    return fd;
}

int loan_lock(int fd)
{
    KEEP_ERRNO;
    int shadow = loan_shadow(fd);
    if (shadow != fd)
        lseek(shadow, lseek(fd, 0, SEEK_CUR), SEEK_SET);
    return shadow;
}

int loan_share(int fd, int copy)
{
    if (copy < 0 || copy == fd)
        return copy;
    KEEP_ERRNO;
    loan_end(loan_detach(copy));
    int original = loan_shadow(fd);
    int shadow = original == fd ? 0 : make_shadow(original, copy);
    if (shadow)
        record(copy, shadow, loans[fd].backing);
    return copy;
}

static bool is_offered(int fd, int flags, const struct identity *file)
{
    atomic_uint *known = &foreign[file->minor % FOREIGN_DEVICES];
    if (file->major != 0 || *known == file->minor)
        return false;
    if (syscall(SYS_ioctl, fd, SWAP_OFFER_IOCTL, &(int32_t){flags}) == 0)
        return true;
    if (errno != SWAP_DECLINED && errno != ENOTCONN && errno != EINTR)
        *known = file->minor;
    return false;
}

/* Closing any descriptor of a file ends the process's POSIX locks on it, and a swap closes one. */
static bool has_own_lock(int fd)
{
    struct flock lock = {.l_type = F_WRLCK};
    return syscall(SYS_fcntl, fd, F_OFD_GETLK, &lock) < 0 ||
           (lock.l_type != F_UNLCK && lock.l_pid == getpid());
}

static bool swap(int fd, int backing)
{
    long status = syscall(SYS_fcntl, fd, F_GETFL);
    int close_on_exec = syscall(SYS_fcntl, fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0;
    /* fopen() seeks to the end of a file that it opens for appending. */
    off_t offset = lseek(fd, 0, SEEK_CUR);
    return syscall(SYS_fcntl, backing, F_SETFL, status) == 0 &&
           lseek(backing, offset, SEEK_SET) >= 0 &&
           syscall(SYS_dup3, backing, fd, close_on_exec) == fd;
}

int loan_take(int fd, int flags)
{
    if (fd < 0)
        return fd;
    KEEP_ERRNO;
    loan_end(loan_detach(fd));
    struct identity mounted, lent;
    if (flags & (O_PATH | O_DIRECTORY) || !identify(fd, &mounted) ||
        !is_offered(fd, flags, &mounted) || has_own_lock(fd))
        return fd;
    int shadow = make_shadow(fd, fd);
    const char *why;
    int backing = shadow ? borrow_backing_file(fd, SWAP_IOCTL, &why) : -1;
    if (backing >= 0 && identify(backing, &lent) && swap(fd, backing))
        record(fd, shadow, lent);
    else
        loan_end(shadow);
    if (backing >= 0)
        syscall(SYS_close, backing);
    return fd;
}

const char *descriptor_path(int fd, struct descriptor_path *space)
{
    snprintf(space->text, sizeof space->text, "/proc/self/fd/%d", fd);
    return space->text;
}

/* The rest of `text` after `prefix`, or NULL. */
static const char *after(const char *text, const char *prefix)
{
    return text && strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

const char *loan_path(const char *path, struct descriptor_path *space)
{
    if (loan_count == 0)
        return path;
    KEEP_ERRNO;
    snprintf(space->text, sizeof space->text, "/proc/%d/fd/", getpid());
    const char *number =
        after(path, "/proc/self/fd/") ?: after(path, "/dev/fd/") ?: after(path, space->text);
    char *end;
    long fd = number ? strtol(number, &end, 10) : -1;
    if (fd < 0 || fd >= MAX_DESCRIPTOR || end == number || *end)
        return path;
    return descriptor_path(loan_shadow((int)fd), space);
}
