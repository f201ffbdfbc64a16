#include "cache/disk/writeback.h"

#include <fcntl.h>

#include "base/file.h"
#include "cache/disk/mark.h"

/* Limits on watched files, since each costs a descriptor. For a file that is not watched, the
 * kernel still reports a failure to the first sync, unless it has dropped the inode from memory by
 * then. */
#define WATCHED_MAX 8192
#define WATCHED_MAX_SMALL 1024
/* The kernel starts to write a page back within 30 seconds. */
#define WATCH_AFTER_CLOSE (5 * MINUTE)

struct watched {
    uint64_t inode;
    int fd; /* read-only, so that the sealer does not see it as a writer */
    unsigned writers;
    uint64_t opens; /* tells whether the file was written to during a sync */
    int64_t closed_at;
    int failure;
    bool reported;
    bool marked; /* the failure is in the file's mark, durably */
};

struct writeback {
    pthread_mutex_t lock;
    GHashTable *files; /* by inode */
    atomic_bool any_failure;
};

static void watched_free(void *item)
{
    struct watched *file = item;
    scope_close(&file->fd);
    g_free(file);
}

struct writeback *writeback_new(void)
{
    struct writeback *writeback = g_new0(struct writeback, 1);
    pthread_mutex_init(&writeback->lock, NULL);
    writeback->files = g_hash_table_new_full(g_int64_hash, g_int64_equal, NULL, watched_free);
    return writeback;
}

void writeback_free(struct writeback *writeback)
{
    g_hash_table_unref(writeback->files);
    g_free(writeback);
}

/* The next four are called with the table's lock. */

static struct watched *find(struct writeback *writeback, uint64_t inode)
{
    return g_hash_table_lookup(writeback->files, &inode);
}

/* Takes `fd`. */
static struct watched *add(struct writeback *writeback, int fd, uint64_t inode)
{
    struct watched *file = find(writeback, inode);
    if (file) {
        close(fd);
        return file;
    }
    file = g_new(struct watched, 1);
    *file = (struct watched){.inode = inode, .fd = fd, .closed_at = clock_steady()};
    g_hash_table_insert(writeback->files, &file->inode, file);
    return file;
}

static int poll_failure(struct writeback *writeback, struct watched *file)
{
    if (!file->failure && (file->failure = file_check_writeback(file->fd)))
        writeback->any_failure = true;
    return file->failure;
}

/* Stops watching a file, unless it has a writer or a failure that is not in its mark yet. Returns
 * its descriptor, or -1. The caller closes it after unlocking, because closing a deleted file is
 * slow. */
static int stop_watching(struct writeback *writeback, struct watched *file)
{
    if (file->writers > 0 || (poll_failure(writeback, file) && !file->marked))
        return -1;
    int fd = steal_fd(&file->fd);
    g_hash_table_remove(writeback->files, &file->inode);
    return fd;
}

static bool was_durable(struct disk *disk, const struct mark *mark)
{
    return mark->stub || mark->recalled ||
           disk->host.was_synced(disk->host.context, &mark->content);
}

static int mark_lost(struct disk *disk, int fd, int failure)
{
    struct mark mark;
    {
        LOCK_SCOPE(&disk->mark_lock);
        int rc = mark_read(fd, &mark);
        if (rc == 0 && mark_exists(&mark) && unlinkat(disk->held_fd, mark.content.text, 0) < 0 &&
            errno != ENOENT)
            rc = -errno;
        disk->host.note_lost(disk->host.context, &mark.content);
        if (rc < 0 || (rc = mark_write(fd, &(struct mark){.lost = failure})) < 0)
            return rc;
    }
    return or_errno(fsync(fd));
}

int writeback_check(struct disk *disk, ino_t inode)
{
    struct writeback *writeback = disk->writeback;
    auto_close int fd = -1;
    int failure;
    bool reported;
    {
        LOCK_SCOPE(&writeback->lock);
        struct watched *file = find(writeback, inode);
        failure = file ? poll_failure(writeback, file) : 0;
        if (!failure || file->marked)
            return failure;
        fd = fcntl(file->fd, F_DUPFD_CLOEXEC, 0);
        reported = file->reported;
        file->reported = true;
    }
    /* Before the mark, which the same disk may refuse too. */
    if (!reported)
        disk->host.report(disk->host.context, failure);
    if (fd < 0 || mark_lost(disk, fd, failure) < 0)
        return failure;
    LOCK_SCOPE(&writeback->lock);
    struct watched *file = find(writeback, inode);
    if (file)
        file->marked = true;
    return failure;
}

int writeback_unmarked_loss(struct disk *disk, ino_t inode)
{
    struct writeback *writeback = disk->writeback;
    if (!writeback->any_failure)
        return 0;
    LOCK_SCOPE(&writeback->lock);
    const struct watched *file = find(writeback, inode);
    return file ? file->failure : 0;
}

int writeback_open(struct disk *disk, int fd, ino_t inode)
{
    struct writeback *writeback = disk->writeback;
    int own = reopen_as_owner(fd, O_RDONLY);
    if (own < 0)
        return own;
    LOCK_SCOPE(&writeback->lock);
    struct watched *file = add(writeback, own, inode);
    file->writers++;
    file->opens++;
    return 0;
}

void writeback_close(struct disk *disk, ino_t inode)
{
    struct writeback *writeback = disk->writeback;
    G_GNUC_UNUSED auto_close int finished = -1;
    LOCK_SCOPE(&writeback->lock);
    struct watched *file = find(writeback, inode);
    file->writers--;
    file->closed_at = clock_steady();
    struct stat attributes = {.st_nlink = 1};
    (void)fstat(file->fd, &attributes);
    bool small = (uint64_t)attributes.st_size < SMALL_FILE;
    if (attributes.st_nlink == 0 ||
        g_hash_table_size(writeback->files) > (small ? WATCHED_MAX_SMALL : WATCHED_MAX))
        finished = stop_watching(writeback, file);
}

bool writeback_has_writer(struct disk *disk, ino_t inode)
{
    LOCK_SCOPE(&disk->writeback->lock);
    const struct watched *file = find(disk->writeback, inode);
    return file && file->writers > 0;
}

void writeback_note_unlinked(struct disk *disk, ino_t inode)
{
    G_GNUC_UNUSED auto_close int finished = -1;
    LOCK_SCOPE(&disk->writeback->lock);
    struct watched *file = find(disk->writeback, inode);
    struct stat attributes;
    if (file && fstat(file->fd, &attributes) == 0 && attributes.st_nlink == 0) {
        file->marked = true;
        finished = stop_watching(disk->writeback, file);
    }
}

/* How many times the file has been opened for writing; UINT64_MAX while it is open. */
static uint64_t count_opens(struct writeback *writeback, ino_t inode)
{
    LOCK_SCOPE(&writeback->lock);
    const struct watched *file = find(writeback, inode);
    return !file ? 0 : file->writers > 0 ? UINT64_MAX : file->opens;
}

static void note_failure(struct disk *disk, int fd, ino_t inode, int failure)
{
    struct writeback *writeback = disk->writeback;
    int own = reopen_as_owner(fd, O_RDONLY);
    own = own < 0 ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : own;
    LOCK_SCOPE(&writeback->lock);
    struct watched *file = own < 0 ? find(writeback, inode) : add(writeback, own, inode);
    if (file && !file->failure)
        file->failure = failure;
    writeback->any_failure = true;
}

int writeback_sync(struct disk *disk, int fd, bool data_only)
{
    struct writeback *writeback = disk->writeback;
    struct stat attributes;
    struct mark mark;
    int rc = or_errno(fstat(fd, &attributes));
    if (rc < 0 || (rc = mark_read(fd, &mark)) < 0 || mark.lost)
        return rc < 0 ? rc : mark.lost;
    uint64_t opens = count_opens(writeback, attributes.st_ino);
    rc = or_errno(data_only ? fdatasync(fd) : fsync(fd));
    if (rc < 0 && !was_durable(disk, &mark))
        note_failure(disk, fd, attributes.st_ino, rc);
    int failure = writeback_check(disk, attributes.st_ino);
    if (rc < 0 || failure < 0)
        return rc < 0 ? rc : failure;

    G_GNUC_UNUSED auto_close int finished = -1;
    LOCK_SCOPE(&writeback->lock);
    struct watched *file = find(writeback, attributes.st_ino);
    if (file && file->opens == opens)
        finished = stop_watching(writeback, file);
    return 0;
}

static GArray *list_inodes(struct writeback *writeback)
{
    GArray *inodes = g_array_new(false, false, sizeof(uint64_t));
    LOCK_SCOPE(&writeback->lock);
    FOR_EACH_VALUE (struct watched, file, writeback->files)
        g_array_append_val(inodes, file->inode);
    return inodes;
}

void writeback_sweep(struct disk *disk)
{
    struct writeback *writeback = disk->writeback;
    g_autoptr(GArray) inodes = list_inodes(writeback);
    for (guint i = 0; i < inodes->len; i++) {
        ino_t inode = g_array_index(inodes, uint64_t, i);
        writeback_note_unlinked(disk, inode);
        (void)writeback_check(disk, inode);
        G_GNUC_UNUSED auto_close int finished = -1;
        LOCK_SCOPE(&writeback->lock);
        struct watched *file = find(writeback, inode);
        if (file && (file->marked || clock_steady() - file->closed_at > WATCH_AFTER_CLOSE))
            finished = stop_watching(writeback, file);
    }
}

int writeback_finish(struct disk *disk)
{
    struct writeback *writeback = disk->writeback;
    g_autoptr(GArray) inodes = list_inodes(writeback);
    int rc = 0;
    for (guint i = 0; i < inodes->len; i++) {
        ino_t inode = g_array_index(inodes, uint64_t, i);
        auto_close int fd = fcntl(find(writeback, inode)->fd, F_DUPFD_CLOEXEC, 0);
        if (writeback_sync(disk, fd, true) == 0)
            continue;
        int failure = writeback_check(disk, inode);
        if (failure < 0 && !find(writeback, inode)->marked)
            rc = failure;
    }
    return rc;
}
