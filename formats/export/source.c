#include "formats/export/source.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/scope.h"

/* O_DSYNC means nothing to a reader elsewhere. A ckptfs mount then fetches no more than is read. */
#define EXACT_READER (O_RDONLY | O_DSYNC)
#define FETCH_ROOM ((uint64_t)16 << 20)

struct source *source_new(const char *path)
{
    struct source *source = g_new(struct source, 1);
    *source = (struct source){.path = g_strdup(path), .fd = -1};
    return source;
}

void source_free(struct source *source)
{
    scope_close(&source->fd);
    g_free(source->path);
    g_free(source);
}

int open_one_of_many(int directory_fd, const char *path, int flags)
{
    int fd = or_errno(openat(directory_fd, path, flags | O_CLOEXEC, 0666));
    struct rlimit limit;
    if (fd != -EMFILE || getrlimit(RLIMIT_NOFILE, &limit) < 0 || limit.rlim_cur == limit.rlim_max)
        return fd;
    limit.rlim_cur = limit.rlim_max;
    return setrlimit(RLIMIT_NOFILE, &limit) < 0 ? fd : open_one_of_many(directory_fd, path, flags);
}

int source_open(struct source *source, struct error *error)
{
    if (source->fd >= 0)
        return 0;
    /* Opening a FIFO would otherwise wait for ever. */
    auto_close int fd = open_one_of_many(AT_FDCWD, source->path, EXACT_READER | O_NONBLOCK);
    if (fd == -ENOENT)
        return error_set(error, EXPORT_DAMAGED, "%s is missing", source->path);
    struct stat status = {0};
    int rc = fd < 0 ? fd : or_errno(fstat(fd, &status));
    if (rc < 0)
        return error_system(error, rc, "cannot open %s", source->path);
    if (!S_ISREG(status.st_mode))
        return error_set(error, EXPORT_UNSUPPORTED, "%s is not a regular file", source->path);
    /* Reads are large and run in parallel, and what lies beyond them is optimizer state. */
    (void)posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    source->size = (uint64_t)status.st_size;
    source->mtime = clock_from_timespec(status.st_mtim);
    source->fd = steal_fd(&fd);
    return 0;
}

int source_reopen(struct source *source, struct error *error)
{
    struct source again = {.path = source->path, .fd = -1};
    int rc = source_open(&again, error);
    auto_close int fd = again.fd;
    if (rc == 0 && (again.size != source->size || again.mtime != source->mtime))
        rc = error_set(error, -ESTALE, "%s has changed", source->path);
    if (rc == 0 && source->fd < 0)
        source->fd = steal_fd(&fd);
    return rc;
}

/* A mount can report a fetch that lacks room only as EIO. */
static bool is_on_full_disk(const struct source *source)
{
    struct statvfs disk;
    return fstatvfs(source->fd, &disk) == 0 && disk.f_blocks > 0 &&
           disk.f_bavail * disk.f_frsize < FETCH_ROOM;
}

int source_read(const struct source *source, void *buffer, size_t length, uint64_t offset,
                struct error *error)
{
    int rc =
        offset > source->size ? -ENODATA : file_read_exactly(source->fd, buffer, length, offset);
    if (rc == -ENODATA)
        return error_set(error, EXPORT_DAMAGED, "%s is cut short", source->path);
    if (rc == -EIO && is_on_full_disk(source))
        return error_system(error, rc, "cannot read %s, whose disk has no space left",
                            source->path);
    return rc < 0 ? error_system(error, rc, "cannot read %s", source->path) : 0;
}

int source_read_whole(struct source *source, size_t limit, GBytes **bytes, struct error *error)
{
    int rc = source_open(source, error);
    if (rc < 0)
        return rc;
    if (source->size > limit)
        return error_set(error, EXPORT_UNSUPPORTED, "%s is over the limit of %zu MiB", source->path,
                         limit >> 20);
    char *data = g_malloc(source->size + 1);
    *bytes = g_bytes_new_take(data, source->size);
    return source_read(source, data, source->size, 0, error);
}

int source_check_unchanged(const struct source *source, bool afresh, struct error *error)
{
    struct statx status;
    if (statx(source->fd, "", AT_EMPTY_PATH | (afresh ? AT_STATX_FORCE_SYNC : 0),
              STATX_SIZE | STATX_MTIME, &status) < 0)
        return error_system(error, -errno, "cannot check %s", source->path);
    struct timespec mtime = {status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec};
    if (status.stx_size == source->size && clock_from_timespec(mtime) == source->mtime)
        return 0;
    return error_set(error, -EBUSY, "%s was written during the export; wait for the save to end",
                     source->path);
}

int list_directory(const char *directory, GPtrArray **names, struct error *error)
{
    auto_close int fd = or_errno(open(directory, O_PATH | O_DIRECTORY | O_CLOEXEC));
    int rc = fd < 0 ? fd : file_list(fd, "", names);
    return rc < 0 ? error_system(error, rc, "cannot list %s", directory) : 0;
}
