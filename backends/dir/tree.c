/* Reaching into the archive: its root, directories, locks and temporary files. */
#include <fcntl.h>

#include "backends/dir/internal.h"
#include "backends/store_rules.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/scope.h"

#define MAX_TEXT (64 << 10)
#define LONGEST_LOCK_POLL (20 * MILLISECOND)
#define ABANDONED_AFTER DAY

int dir_refuse(const struct dir_call *call, int code, const char *reason)
{
    g_autofree char *path = path_join(call->dir->store.location, call->key);
    g_autofree char *shown = text_printable(path);
    return error_set(call->error, code, "%s: %s", shown, reason);
}

int dir_fail(const struct dir_call *call, int code, const char *action)
{
    g_autofree char *reason = g_strdup_printf("cannot %s: %s", action, g_strerror(-code));
    switch (-code) {
    case ENOENT:
    case ESTALE:
    case EBADMSG:
    case ENOMEDIUM:
    case EEXIST:
    case EIO:
        return dir_refuse(call, -ETIMEDOUT, reason);
    case EPERM:
    case EROFS:
        return dir_refuse(call, -EACCES, reason);
    default:
        return dir_refuse(call, code, reason);
    }
}

int dir_sync(const struct dir_call *call, int directory)
{
    int rc = or_errno(fsync(directory));
    if (rc < 0)
        call->dir->in_doubt = true;
    return rc;
}

/* A journal that has failed stays so until the filesystem is mounted again, and what it lost is
 * then gone from sight too. So if a new name can be made durable, the visible ones are durable. */
static int dispel_doubt(const struct dir_call *call)
{
    auto_draft struct dir_draft draft = DIR_NO_DRAFT;
    int rc = dir_draft_name(call, &draft);
    if (rc == 0)
        rc = dir_write_text(call, draft.directory, draft.name.text, "");
    if (rc == 0 && (rc = dir_sync(call, draft.directory)) == 0)
        call->dir->in_doubt = false;
    return rc;
}

/* An unmounted filesystem leaves either no root, or its empty mount point. */
static int open_root(struct dir_call *call)
{
    struct dir_store *dir = call->dir;
    struct stat root;
    struct stat mark;
    bool was_marked = dir->marked;
    call->root = or_errno(open(dir->store.location, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    int rc = call->root < 0 ? call->root : or_errno(fstat(call->root, &root));
    if (rc < 0)
        return rc;
    call->directory_mode = (root.st_mode & (S_ISGID | ACCESSPERMS)) | S_IRWXU;
    call->file_mode = call->directory_mode & DEFFILEMODE;

    rc = or_errno(fstatat(call->root, DIR_PRIVATE, &mark, AT_SYMLINK_NOFOLLOW));
    if (rc == 0)
        dir->marked = true;
    return file_is_missing(rc) && !was_marked && root.st_ino == dir->root_inode ? 0 : rc;
}

void dir_call_aim(struct dir_call *call, const char *key)
{
    g_autofree char *hash = g_compute_checksum_for_string(G_CHECKSUM_SHA256, key, -1);
    g_strlcpy(call->hash, hash, sizeof call->hash);
    call->key = key;
}

int dir_call_begin(struct dir_call *call, struct store *store, const char *key, struct error *error)
{
    *call =
        (struct dir_call){.dir = (struct dir_store *)store, .key = "", .root = -1, .error = error};
    if (call->dir->pace.cancelled)
        return dir_refuse(call, -ECANCELED, "cancelled");
    store->requests++;
    int rc = open_root(call);
    if (file_is_missing(rc))
        return dir_refuse(call, -ENXIO,
                          "the archive is gone: check that its filesystem is mounted");
    if (rc < 0)
        return dir_fail(call, rc, "open the archive");
    if (call->dir->in_doubt && (rc = dispel_doubt(call)) < 0)
        return dir_fail(call, rc, "sync the archive");
    if (!key)
        return 0;

    dir_call_aim(call, key);
    if (path_within(key, DIR_PRIVATE))
        return dir_refuse(call, -EINVAL, "this name is reserved");
    return store_check_key(key, error);
}

void dir_call_end(struct dir_call *call)
{
    scope_close(&call->root);
}

static int open_child(int parent, const char *name)
{
    return or_errno(openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

static int make_child(const struct dir_call *call, int parent, const char *name)
{
    if (mkdirat(parent, name, call->directory_mode) < 0 && errno != EEXIST)
        return -errno;
    /* Sync even if the directory already existed, since its creator may not have synced it yet. */
    return dir_sync(call, parent) ?: open_child(parent, name);
}

/* Opens each level in turn, because that makes an NFS client revalidate the names it has cached. */
static int descend(const struct dir_call *call, const char *path, bool create)
{
    g_auto(GStrv) names = g_strsplit(path, "/", -1);
    int fd = open_child(call->root, ".");
    for (char **name = names; *name && fd >= 0; name++) {
        auto_close int parent = fd;
        fd = create ? make_child(call, parent, *name) : open_child(parent, *name);
    }
    return fd;
}

int dir_open_directory(const struct dir_call *call, const char *path)
{
    return descend(call, path, false);
}

int dir_call_list(struct dir_call *call, struct store *store, const char *directory, int *fd,
                  GPtrArray **names, struct error *error)
{
    int rc = dir_call_begin(call, store, *directory ? directory : NULL, error);
    if (rc < 0)
        return rc;
    *fd = dir_open_directory(call, directory);
    rc = *fd < 0 ? *fd : file_list(*fd, "", names);
    if (rc < 0 && !(*directory && file_is_missing(rc)))
        return dir_fail(call, rc, "list");
    *names = *names ?: g_ptr_array_new();
    return 0;
}

int dir_make_directory(const struct dir_call *call, const char *path)
{
    return descend(call, path, true);
}

int dir_read_text(int directory, const char *name, char **text)
{
    auto_close int fd = openat(directory, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return -errno;
    size_t length = (size_t)MIN(status.st_size, MAX_TEXT);
    *text = g_malloc0(length + 1);
    return file_read_exactly(fd, *text, length, 0);
}

int dir_write_text(const struct dir_call *call, int directory, const char *name, const char *text)
{
    auto_close int fd =
        openat(directory, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, call->file_mode);
    int rc = fd < 0 ? -errno : file_write_exactly(fd, text, strlen(text), 0);
    return rc < 0 ? rc : or_errno(fsync(fd));
}

/* For directories whose own durability does not matter. */
static int open_or_make(const struct dir_call *call, const char *path)
{
    int fd = dir_open_directory(call, path);
    if (fd == -ENOENT)
        fd = dir_make_directory(call, path);
    if (fd >= 0)
        call->dir->marked = true;
    return fd;
}

int dir_lock_key(const struct dir_call *call)
{
    auto_close int directory = open_or_make(call, DIR_PRIVATE);
    if (directory < 0)
        return dir_fail(call, directory, "create " DIR_PRIVATE);
    auto_close int fd =
        openat(directory, "lock", O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, call->file_mode);
    if (fd < 0)
        return dir_fail(call, -errno, "open " DIR_PRIVATE "/lock");

    /* An open file description lock also excludes other threads, and is released if its process
     * dies. It is polled because a blocked fcntl can be neither cancelled nor timed out. */
    g_autofree char *digits = g_strndup(call->hash, 7);
    struct flock range = {
        .l_type = F_WRLCK, .l_start = g_ascii_strtoll(digits, NULL, 16), .l_len = 1};
    int64_t deadline = clock_steady() + call->dir->timeout;
    for (int64_t pause = MILLISECOND; fcntl(fd, F_OFD_SETLK, &range) < 0;
         pause = MIN(2 * pause, LONGEST_LOCK_POLL)) {
        if (errno != EAGAIN && errno != EACCES && errno != EINTR)
            return dir_refuse(call, -EINVAL,
                              "the filesystem refuses locks: mount Lustre with "
                              "-o flock, and NFS with its lock service running");
        if (clock_steady() > deadline)
            return dir_refuse(call, -ETIMEDOUT, "another writer does not release its lock");
        if (pace_sleep(&call->dir->pace, pause) < 0)
            return dir_refuse(call, -ECANCELED, "cancelled");
    }
    return steal_fd(&fd);
}

/* Deletes the temporary files that crashed writers left. Their age is judged by ctime, since a
 * hard-linked draft has the old mtime of its source. */
static void sweep_drafts(int directory)
{
    g_autoptr(GPtrArray) names = NULL;
    if (file_list(directory, "", &names) < 0)
        return;
    FOR_EACH (char, name, names) {
        struct stat status;
        if (fstatat(directory, name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
            clock_wall() - clock_from_timespec(status.st_ctim) > ABANDONED_AFTER)
            (void)unlinkat(directory, name, 0);
    }
}

int dir_draft_name(const struct dir_call *call, struct dir_draft *draft)
{
    draft->directory = open_or_make(call, DIR_PRIVATE "/tmp");
    if (draft->directory < 0)
        return draft->directory;
    draft->name = token_new();
    if (!call->dir->swept) {
        call->dir->swept = true;
        sweep_drafts(draft->directory);
    }
    return 0;
}

void dir_draft_discard(struct dir_draft *draft)
{
    scope_close(&draft->fd);
    if (draft->directory >= 0)
        (void)unlinkat(draft->directory, draft->name.text, 0);
    scope_close(&draft->directory);
}
