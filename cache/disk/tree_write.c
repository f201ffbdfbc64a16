/* The functions of tree.h that build and move entries.
 *
 * Each entry is built in work/ and renamed into place, so a file never appears without its mark.
 * ext4 and XFS journal these steps in order, so that holds after a power cut too. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/xattr.h>

#include "base/file.h"
#include "base/json.h"
#include "base/path.h"
#include "cache/disk/ctime.h"
#include "cache/disk/held.h"
#include "cache/disk/tree.h"

int stage_open(struct disk *disk, struct stage *stage)
{
    *stage = (struct stage){disk, token_new(), -1};
    if (mkdirat(disk->work_fd, stage->name.text, 0700) < 0)
        return -errno;
    stage->fd = file_open_beneath(disk->work_fd, stage->name.text, O_RDONLY | O_DIRECTORY, 0);
    return MIN(stage->fd, 0);
}

void stage_close(struct stage *stage)
{
    if (!stage->disk)
        return;
    scope_close(&stage->fd);
    tree_delete_one(stage->disk, stage->name.text);
}

/* Skips any attribute that this filesystem cannot store. */
static int write_xattrs(int fd, json_t *xattrs)
{
    const char *name;
    json_t *text;
    json_object_foreach (xattrs, name, text) {
        g_autoptr(GBytes) value = json_to_bytes(text);
        if (value && g_str_has_prefix(name, "user.") &&
            !g_str_has_prefix(name, CACHE_XATTR_PREFIX) &&
            fsetxattr(fd, name, g_bytes_get_data(value, NULL), g_bytes_get_size(value), 0) < 0 &&
            errno == EIO)
            return -EIO;
    }
    return 0;
}

/* Without root the chown fails, and the entry stays owned by the daemon's user. */
static int write_attributes(int fd, const struct entry *entry)
{
    struct timespec time = clock_to_timespec(entry->mtime);
    int rc = write_xattrs(fd, entry->xattrs);
    if (rc < 0)
        return rc;
    if (fchown(fd, entry->uid, entry->gid) < 0 && errno != EPERM && errno != EINVAL)
        return -errno;
    if (fchmod(fd, entry->mode) < 0)
        return -errno;
    return or_errno(futimens(fd, (struct timespec[]){time, time}));
}

static int make_file(int directory_fd, const char *name, const struct entry *entry)
{
    auto_close int fd = file_open_beneath(directory_fd, name, O_RDWR | O_CREAT | O_EXCL, 0600);
    if (fd < 0)
        return fd;
    int rc = 0;
    if (entry->text) {
        rc = file_write_exactly(fd, g_bytes_get_data(entry->text, NULL),
                                g_bytes_get_size(entry->text), 0);
    } else if (entry->content.text[0]) {
        rc = mark_write(fd, &(struct mark){.content = entry->content,
                                           .stub = entry->size > 0,
                                           .nonce = g_random_int(),
                                           .mtime = entry->mtime});
        if (rc == 0)
            rc = or_errno(ftruncate(fd, (off_t)entry->size));
    }
    if (rc == 0)
        rc = write_attributes(fd, entry);
    return rc < 0 ? rc : steal_fd(&fd);
}

int tree_make_file(struct disk *disk, const char *name, const struct entry *entry)
{
    return make_file(disk->work_fd, name, entry);
}

static int build_file(struct stage *stage, const struct entry *entry)
{
    struct disk *disk = stage->disk;
    if (!entry->text &&
        linkat(disk->held_fd, entry->content.text, stage->fd, entry->path, 0) == 0) {
        auto_close int fd = open_as_owner(stage->fd, entry->path, O_RDONLY);
        return fd < 0 ? fd : write_attributes(fd, entry);
    }
    if (!entry->text && errno != ENOENT)
        return -errno;
    auto_close int fd = make_file(stage->fd, entry->path, entry);
    if (fd < 0 || entry->text)
        return MIN(fd, 0);
    int rc = held_link(disk, fd, &entry->content);
    held_note_candidate(disk, &entry->content);
    return rc;
}

static int build_symlink(const struct stage *stage, const struct entry *entry)
{
    struct timespec time = clock_to_timespec(entry->mtime);
    if (symlinkat(entry->target, stage->fd, entry->path) < 0)
        return -errno;
    (void)fchownat(stage->fd, entry->path, entry->uid, entry->gid, AT_SYMLINK_NOFOLLOW);
    return or_errno(
        utimensat(stage->fd, entry->path, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW));
}

static int finish_directory(const struct stage *stage, const struct entry *entry, bool unfilled)
{
    auto_close int fd = file_open_beneath(stage->fd, entry->path, O_RDONLY | O_DIRECTORY, 0);
    int rc = fd < 0 ? fd : unfilled ? mark_set_unfilled(fd, true) : 0;
    return rc < 0 ? rc : write_attributes(fd, entry);
}

int stage_build(struct stage *stage, const GPtrArray *entries, bool unfilled)
{
    int rc = 0;
    for (guint i = 0; rc == 0 && i < entries->len; i++) {
        const struct entry *entry = entries->pdata[i];
        if (entry->type == ENTRY_DIRECTORY)
            rc = or_errno(mkdirat(stage->fd, entry->path, 0700));
        else
            rc = entry->type == ENTRY_FILE ? build_file(stage, entry) : build_symlink(stage, entry);
    }
    /* Set directories' attributes last. Adding entries changes a directory's mtime, and its final
     * mode may forbid adding them. */
    for (guint i = entries->len; rc == 0 && i-- > 0;) {
        const struct entry *entry = entries->pdata[i];
        if (entry->type == ENTRY_DIRECTORY)
            rc = finish_directory(stage, entry, unfilled);
    }
    return rc;
}

/* A directory that is about to be changed, and its attributes to put back afterwards. */
struct borrowed {
    int fd;
    struct stat before;
    bool unlocked;
    struct ctime_scope ctime;
};

static void borrow(int root_fd, const char *path, struct borrowed *directory)
{
    directory->fd = open_as_owner(root_fd, path, O_RDONLY | O_DIRECTORY);
    directory->unlocked = false;
    directory->ctime = (struct ctime_scope){0};
    if (directory->fd < 0 || fstat(directory->fd, &directory->before) < 0) {
        directory->before.st_mtim.tv_nsec = UTIME_OMIT;
        return;
    }
    if (geteuid() != 0 && (directory->before.st_mode & S_IRWXU) != S_IRWXU)
        directory->unlocked = fchmod(directory->fd, directory->before.st_mode | S_IRWXU) == 0;
}

static void give_back(struct borrowed *directory)
{
    if (directory->fd < 0)
        return;
    if (directory->unlocked)
        (void)fchmod(directory->fd, directory->before.st_mode);
    (void)futimens(directory->fd, (struct timespec[]){{0, UTIME_OMIT}, directory->before.st_mtim});
    ctime_end(&directory->ctime);
    close(directory->fd);
}

static void borrow_parent(struct disk *disk, const char *path, struct borrowed *directory)
{
    borrow(disk->tree_fd, path, directory);
    directory->ctime = ctime_begin(disk, directory->fd, NULL);
}

#define auto_borrowed __attribute__((cleanup(give_back)))

/* Moving a directory to another parent needs write permission on the directory itself. */
static int move(int from_fd, const char *from, int to_fd, const char *to, unsigned flags)
{
    auto_borrowed struct borrowed moved;
    auto_borrowed struct borrowed displaced;
    borrow(from_fd, from, &moved);
    borrow(to_fd, to, &displaced);
    return or_errno(renameat2(from_fd, from, to_fd, to, flags));
}

void tree_tell_observer(struct disk *disk, const char *path, bool same_contents)
{
    same_contents = same_contents || disk->host.note_replaced(disk->host.context, path);
    if (disk->observer)
        disk->observer(disk->observer_context, path, same_contents, NULL);
}

int tree_put(struct disk *disk, int from_fd, const char *directory, const char *name, bool exchange)
{
    CHECK(disk_tree_is_exclusive());
    auto_borrowed struct borrowed parent;
    borrow_parent(disk, directory, &parent);
    int rc = parent.fd < 0 ? parent.fd : move(from_fd, name, parent.fd, name, RENAME_NOREPLACE);
    if (rc == -EEXIST && exchange)
        rc = move(from_fd, name, parent.fd, name, RENAME_EXCHANGE);
    g_autofree char *path = path_join(directory, name);
    if (rc == 0)
        tree_tell_observer(disk, path, false);
    return rc;
}

static int take_as(struct disk *disk, const char *path, int to_fd, const char *to)
{
    CHECK(disk_tree_is_exclusive());
    g_autofree char *directory = path_parent(path);
    auto_borrowed struct borrowed parent;
    borrow_parent(disk, directory, &parent);
    int rc =
        parent.fd < 0 ? parent.fd : move(parent.fd, path_name(path), to_fd, to, RENAME_NOREPLACE);
    if (rc == 0)
        tree_tell_observer(disk, path, false);
    return rc;
}

int tree_take(struct disk *disk, const char *path, int to_fd)
{
    return take_as(disk, path, to_fd, path_name(path));
}

int tree_discard(struct disk *disk, const char *path, GPtrArray *doomed)
{
    struct token name = token_new();
    g_ptr_array_add(doomed, g_strdup(name.text));
    return take_as(disk, path, disk->work_fd, name.text);
}

void tree_delete_one(struct disk *disk, const char *name)
{
    if (file_remove_tree(disk->work_fd, name) < 0)
        g_async_queue_push(disk->undeleted, g_strdup(name));
}

void tree_delete(struct disk *disk, const GPtrArray *doomed)
{
    FOR_EACH (char, name, doomed)
        tree_delete_one(disk, name);
}

void tree_retry_deletions(struct disk *disk)
{
    for (int count = g_async_queue_length(disk->undeleted); count > 0; count--) {
        g_autofree char *name = g_async_queue_pop(disk->undeleted);
        tree_delete_one(disk, name);
    }
}

int tree_set_attributes(struct disk *disk, const char *path, const struct entry *entry)
{
    auto_close int fd = open_as_owner(disk->tree_fd, path, O_RDONLY | O_DIRECTORY);
    return fd < 0 ? fd : write_attributes(fd, entry);
}

int tree_replace_file(struct disk *disk, const char *name, const char *path)
{
    g_autofree char *directory = path_parent(path);
    auto_borrowed struct borrowed parent;
    borrow_parent(disk, directory, &parent);
    return parent.fd < 0 ? parent.fd
                         : or_errno(renameat(disk->work_fd, name, parent.fd, path_name(path)));
}
