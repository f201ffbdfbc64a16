#include "cache/disk/ctime.h"

struct hidden {
    uint64_t inode;
    struct timespec shown;
    int64_t real;  /* the ctime after the bookkeeping; INT64_MAX while that goes on */
    int64_t mtime; /* detects a write within the same clock tick, or reuse of the inode */
};

struct ctimes {
    pthread_mutex_t lock;
    GHashTable *files; /* by inode */
};

struct ctimes *ctimes_new(void)
{
    struct ctimes *ctimes = g_new0(struct ctimes, 1);
    pthread_mutex_init(&ctimes->lock, NULL);
    ctimes->files = g_hash_table_new_full(g_int64_hash, g_int64_equal, NULL, g_free);
    return ctimes;
}

void ctimes_free(struct ctimes *ctimes)
{
    g_hash_table_unref(ctimes->files);
    g_free(ctimes);
}

void ctime_apply(struct disk *disk, const struct mark *mark, struct stat *attributes)
{
    /* Each block that is fetched changes the real ctime of a stub. */
    bool fetched = mark->stub || mark->recalled;
    LOCK_SCOPE(&disk->ctimes->lock);
    const struct hidden *file =
        g_hash_table_lookup(disk->ctimes->files, &(uint64_t){attributes->st_ino});
    if (file && file->mtime == clock_from_timespec(attributes->st_mtim) &&
        (fetched || clock_from_timespec(attributes->st_ctim) <= file->real))
        attributes->st_ctim = file->shown;
    else if (fetched)
        attributes->st_ctim = attributes->st_mtim;
}

void ctime_forget(struct disk *disk, ino_t inode)
{
    LOCK_SCOPE(&disk->ctimes->lock);
    g_hash_table_remove(disk->ctimes->files, &(uint64_t){inode});
}

struct ctime_scope ctime_begin(struct disk *disk, int fd, const struct stat *shown)
{
    struct stat now;
    if (fd < 0 || fstat(fd, &now) < 0)
        return (struct ctime_scope){0};
    struct mark mark = {0};
    if (!shown) {
        if (S_ISREG(now.st_mode))
            (void)mark_read(fd, &mark);
        mark_apply(&mark, &now);
        ctime_apply(disk, &mark, &now);
        shown = &now;
    }
    struct hidden *file = g_new(struct hidden, 1);
    *file =
        (struct hidden){now.st_ino, shown->st_ctim, INT64_MAX, clock_from_timespec(shown->st_mtim)};
    LOCK_SCOPE(&disk->ctimes->lock);
    g_hash_table_replace(disk->ctimes->files, &file->inode, file);
    return (struct ctime_scope){disk, fd, now.st_ino};
}

void ctime_end(const struct ctime_scope *scope)
{
    if (!scope->disk)
        return;
    struct stat now = {0};
    (void)fstat(scope->fd, &now);
    LOCK_SCOPE(&scope->disk->ctimes->lock);
    struct hidden *file =
        g_hash_table_lookup(scope->disk->ctimes->files, &(uint64_t){scope->inode});
    if (file)
        file->real = clock_from_timespec(now.st_ctim);
}
