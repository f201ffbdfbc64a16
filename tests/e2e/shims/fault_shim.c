/* Preloaded into the daemon, this counts its calls on files below CKPTFS_FAULT_ROOT, and fails a
 * chosen one, or all from that one on. The test sets `struct plan` in the file that CKPTFS_FAULTS
 * names.
 *
 * A sync fails as it does on Linux. What was written since the last sync turns into zeros, each
 * descriptor that is open reports the failure once, and the next sync succeeds. */
/* Both forms of the calls that take an offset are replaced: LMDB uses the short names. */
#undef _FILE_OFFSET_BITS
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/openat2.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/xattr.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define MAX_RANGES 65536
#define MAX_DESCRIPTORS 16384
/* A page whose write-back failed stays in memory for a while, which lets reads in flight finish. */
#define MICROSECONDS_IN_MEMORY 100000

enum kind {
    TAKES = 1, /* needs space */
    FREES = 2,
    READS = 4,
    SYNCS = 8,
    INDEXES = 16, /* writes LMDB's meta page */
};

struct plan {
    _Atomic int64_t left; /* the call that takes this to zero fails */
    _Atomic int64_t error;
    _Atomic int64_t kinds;
    _Atomic int64_t lasting;
    _Atomic int64_t failures;
};

static struct plan *plan;
static const char *root;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct range {
    ino_t inode;
    off_t offset;
    off_t length;
} unsynced[MAX_RANGES];
static size_t unsynced_count;
static struct {
    _Atomic ino_t inode; /* 0 unless it is open below the root */
    _Atomic int unreported;
} descriptors[MAX_DESCRIPTORS];

__attribute__((constructor)) static void map_plan(void)
{
    const char *path = getenv("CKPTFS_FAULTS");
    int fd = path ? REAL(open)(path, O_RDWR) : -1;
    plan = mmap(NULL, sizeof *plan, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    root = getenv("CKPTFS_FAULT_ROOT");
    if (plan == MAP_FAILED || !root)
        abort();
    REAL(close)(fd);
}

static bool is_below_root(int fd, const char *path)
{
    char link[32];
    char target[PATH_MAX] = "";
    if (path && path[0] == '/')
        return root && strncmp(path, root, strlen(root)) == 0;
    (void)snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, target, sizeof target - 1) > 0 && target[0] == '/' &&
           is_below_root(-1, target);
}

static bool fails(int kind, int fd, const char *path)
{
    if (!plan || !(kind & plan->kinds) || !is_below_root(fd, path))
        return false;
    int64_t left = plan->left--;
    if (left > 1 || (left < 1 && !plan->lasting))
        return false;
    plan->failures++;
    errno = (int)plan->error;
    return true;
}

static int note_opened(int fd)
{
    struct stat attributes;
    if (fd >= 0 && fd < MAX_DESCRIPTORS) {
        bool ours = is_below_root(fd, NULL) && fstat(fd, &attributes) == 0;
        descriptors[fd].unreported = 0;
        descriptors[fd].inode = ours ? attributes.st_ino : 0;
    }
    return fd;
}

static int take_unreported(int fd)
{
    errno = fd >= 0 && fd < MAX_DESCRIPTORS ? atomic_exchange(&descriptors[fd].unreported, 0) : 0;
    return errno ? -1 : 0;
}

static void write_zeros(int fd, const struct stat *attributes, const struct range *range)
{
    char link[32];
    (void)snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    int writer = REAL(open)(link, O_WRONLY);
    off_t length = attributes->st_size - range->offset;
    length = length < range->length ? length : range->length;
    char *zeros = length > 0 ? calloc(1, (size_t)length) : NULL;
    if (zeros && REAL(pwrite)(writer, zeros, (size_t)length, range->offset) == length)
        REAL(futimens)(writer, (struct timespec[]){attributes->st_atim, attributes->st_mtim});
    free(zeros);
    REAL(close)(writer);
}

static int sync_file(int fd, int (*real)(int fd))
{
    int error = fails(TAKES | SYNCS, fd, NULL) ? errno : 0;
    struct stat attributes;
    if (fstat(fd, &attributes) < 0 || !is_below_root(fd, NULL))
        return real(fd);
    pthread_mutex_lock(&lock);
    bool reported = false;
    for (size_t i = unsynced_count; i-- > 0;) {
        if (unsynced[i].inode != attributes.st_ino)
            continue;
        if (error && !reported) {
            for (int other = 0; other < MAX_DESCRIPTORS; other++)
                if (descriptors[other].inode == attributes.st_ino)
                    descriptors[other].unreported = error;
            usleep(MICROSECONDS_IN_MEMORY);
            reported = true;
        }
        if (error)
            write_zeros(fd, &attributes, &unsynced[i]);
        unsynced[i] = unsynced[--unsynced_count];
    }
    pthread_mutex_unlock(&lock);
    if (take_unreported(fd) < 0)
        return -1;
    errno = error;
    /* No test cuts the power under this shim, so the real sync would only take time. */
    return error ? -1 : 0;
}

/* The blocks of one file count as one call, or a large file would make most of the steps. */
static bool write_fails(int fd, bool meta_page)
{
    static _Atomic int last_fd = -1;
    bool again = atomic_exchange(&last_fd, fd) == fd && !(plan && plan->lasting && plan->left < 1);
    return (meta_page || !again) && fails(meta_page ? TAKES | INDEXES : TAKES, fd, NULL);
}

static ssize_t write_file(int fd, const struct iovec *pieces, int count, off_t offset)
{
    struct stat attributes;
    bool synchronous = fcntl(fd, F_GETFL) & O_DSYNC;
    if (!is_below_root(fd, NULL) || fstat(fd, &attributes) < 0)
        return REAL(pwritev)(fd, pieces, count, offset);
    if (write_fails(fd, synchronous))
        return -1;
    pthread_mutex_lock(&lock);
    ssize_t written = REAL(pwritev)(fd, pieces, count, offset);
    if (written > 0 && !synchronous && unsynced_count < MAX_RANGES)
        unsynced[unsynced_count++] = (struct range){attributes.st_ino, offset, written};
    pthread_mutex_unlock(&lock);
    return written;
}

static int open_kind(uint64_t flags)
{
    return flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? TAKES : READS;
}

#define FAILING(type, kind, name, fd, path, parameters, ...)         \
    type name parameters                                             \
    {                                                                \
        return fails(kind, fd, path) ? -1 : REAL(name)(__VA_ARGS__); \
    }

#define OPENING(name, fd, parameters, ...)                                                   \
    int name parameters                                                                      \
    {                                                                                        \
        va_list rest;                                                                        \
        va_start(rest, flags);                                                               \
        mode_t mode = open_kind((unsigned)flags) == TAKES ? va_arg(rest, mode_t) : 0;        \
        va_end(rest);                                                                        \
        if (fails(open_kind((unsigned)flags), fd, path))                                     \
            return -1;                                                                       \
        return note_opened(((int(*) parameters)dlsym(RTLD_NEXT, #name))(__VA_ARGS__, mode)); \
    }

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved. */
OPENING(open64, AT_FDCWD, (const char *path, int flags, ...), path, flags)
OPENING(openat64, fd, (int fd, const char *path, int flags, ...), fd, path, flags)

/*
 * openat2() has no wrapper. Like glibc's, this passes on six arguments however many it was given,
 * so it may read a stack slot that is not its own.
 */
__attribute__((no_sanitize_address)) long syscall(long number, ...)
{
    va_list rest;
    va_start(rest, number);
    int fd = va_arg(rest, int);
    const char *path = va_arg(rest, const char *);
    const struct open_how *how = va_arg(rest, const struct open_how *);
    long fourth = va_arg(rest, long);
    long fifth = va_arg(rest, long);
    long sixth = va_arg(rest, long);
    va_end(rest);
    if (number == SYS_openat2 && fails(open_kind(how->flags), fd, NULL))
        return -1;
    long result = REAL(syscall)(number, fd, path, how, fourth, fifth, sixth);
    return number == SYS_openat2 ? note_opened((int)result) : result;
}

int close(int fd)
{
    if (fd >= 0 && fd < MAX_DESCRIPTORS) {
        descriptors[fd].unreported = 0;
        descriptors[fd].inode = 0;
    }
    return REAL(close)(fd);
}

int fsync(int fd)
{
    return sync_file(fd, REAL(fsync));
}

int fdatasync(int fd)
{
    return sync_file(fd, REAL(fdatasync));
}

int sync_file_range(int fd, off64_t offset, off64_t length, unsigned flags)
{
    return take_unreported(fd) ?: REAL(sync_file_range)(fd, offset, length, flags);
}

ssize_t pwrite(int fd, const void *data, size_t length, off_t offset)
{
    return write_file(fd, &(struct iovec){(void *)data, length}, 1, offset);
}

ssize_t pwrite64(int fd, const void *data, size_t length, off64_t offset)
{
    return pwrite(fd, data, length, offset);
}

/* LMDB seeks, and then writes its pages with this. */
ssize_t writev(int fd, const struct iovec *pieces, int count)
{
    return is_below_root(fd, NULL) ? write_file(fd, pieces, count, lseek(fd, 0, SEEK_CUR))
                                   : REAL(writev)(fd, pieces, count);
}

FAILING(int, TAKES, ftruncate64, fd, NULL, (int fd, off64_t size), fd, size)
FAILING(int, TAKES, mkdirat, fd, NULL, (int fd, const char *path, mode_t mode), fd, path, mode)
FAILING(int, TAKES, symlinkat, fd, NULL, (const char *to, int fd, const char *path), to, fd, path)
FAILING(int, TAKES, linkat, b, NULL, (int a, const char *from, int b, const char *to, int flags), a,
        from, b, to, flags)
FAILING(int, TAKES, renameat, b, NULL, (int a, const char *from, int b, const char *to), a, from, b,
        to)
FAILING(int, TAKES, renameat2, b, NULL,
        (int a, const char *from, int b, const char *to, unsigned flags), a, from, b, to, flags)
FAILING(int, TAKES, fsetxattr, fd, NULL,
        (int fd, const char *name, const void *value, size_t size, int flags), fd, name, value,
        size, flags)
FAILING(int, FREES, fremovexattr, fd, NULL, (int fd, const char *name), fd, name)
FAILING(int, FREES, unlinkat, fd, NULL, (int fd, const char *path, int flags), fd, path, flags)
FAILING(int, FREES, futimens, fd, NULL, (int fd, const struct timespec times[2]), fd, times)
FAILING(ssize_t, READS, pread64, fd, NULL, (int fd, void *data, size_t size, off64_t at), fd, data,
        size, at)
FAILING(int, READS, fstatat64, fd, path, (int fd, const char *path, struct stat64 *to, int flags),
        fd, path, to, flags)
FAILING(int, READS, lstat64, AT_FDCWD, path, (const char *path, struct stat64 *to), path, to)
FAILING(int, READS, faccessat, fd, path, (int fd, const char *path, int mode, int flags), fd, path,
        mode, flags)
FAILING(ssize_t, READS, fgetxattr, fd, NULL, (int fd, const char *name, void *value, size_t size),
        fd, name, value, size)
FAILING(ssize_t, READS, lgetxattr, AT_FDCWD, path,
        (const char *path, const char *name, void *value, size_t size), path, name, value, size)
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
