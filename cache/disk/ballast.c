#include "cache/disk/ballast.h"

#include <fcntl.h>
#include <sys/statvfs.h>

#include "base/file.h"

#define BALLAST_MIN (UINT64_C(512) << 10)
#define BALLAST_MAX (UINT64_C(16) << 20)
#define BALLAST_INODES 32

struct ballast {
    pthread_mutex_t lock;
    GArray *fds;
};

struct ballast *ballast_new(void)
{
    struct ballast *ballast = g_new(struct ballast, 1);
    pthread_mutex_init(&ballast->lock, NULL);
    ballast->fds = g_array_new(false, false, sizeof(int));
    return ballast;
}

struct disk_space disk_measure_space(const struct disk *disk)
{
    struct statvfs space;
    if (fstatvfs(disk->root_fd, &space) < 0)
        return (struct disk_space){0, INT64_MAX, INT64_MAX};
    return (struct disk_space){space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize,
                               space.f_files ? space.f_favail : INT64_MAX};
}

/* The files are unnamed, so their inodes are freed when the daemon stops. */
static int new_ballast_file(const struct disk *disk)
{
    return openat(disk->work_fd, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
}

void ballast_lay(struct disk *disk)
{
    LOCK_SCOPE(&disk->ballast->lock);
    if (disk->ballast->fds->len > 0)
        return;
    struct disk_space space = disk_measure_space(disk);
    uint64_t size = CLAMP(space.total_bytes / 1024, BALLAST_MIN, BALLAST_MAX);
    if (space.free_bytes < 4 * size || space.free_inodes < UINT64_C(2) * BALLAST_INODES)
        return;
    auto_close int named = file_open_beneath(disk->root_fd, BALLAST_FILE, O_WRONLY | O_CREAT, 0600);
    if (named >= 0)
        (void)posix_fallocate(named, 0, (off_t)size);
    for (int fd; disk->ballast->fds->len < BALLAST_INODES && (fd = new_ballast_file(disk)) >= 0;)
        g_array_append_val(disk->ballast->fds, fd);
}

static void close_files(struct ballast *ballast)
{
    for (guint i = 0; i < ballast->fds->len; i++)
        close(g_array_index(ballast->fds, int, i));
    g_array_set_size(ballast->fds, 0);
}

void ballast_free(struct ballast *ballast)
{
    close_files(ballast);
    g_array_unref(ballast->fds);
    g_free(ballast);
}

bool ballast_release(struct disk *disk, int rc)
{
    if (!file_is_full(rc))
        return false;
    LOCK_SCOPE(&disk->ballast->lock);
    bool freed = disk->ballast->fds->len > 0;
    close_files(disk->ballast);
    return unlinkat(disk->root_fd, BALLAST_FILE, 0) == 0 || freed;
}
