/* Writing an object: fill and sync a draft; then, under the key's lock, test the conditions, write
 * the label, rename the draft into place and sync its directory. A crash before the rename leaves
 * the old object with its old label, and a draft that a later writer sweeps away. */
#include <fcntl.h>
#include <stdio.h>

#include "backends/dir/internal.h"
#include "backends/store_rules.h"
#include "base/clock.h"
#include "base/crc32c.h"
#include "base/file.h"
#include "base/scope.h"

/* The coarsest mtime that a filesystem keeps. */
#define MTIME_STEP (2 * SECOND)

int dir_write_body(const struct dir_call *call, const struct store_body *body, int fd,
                   uint64_t offset)
{
    struct pace *pace = &call->dir->pace;
    size_t slice = pace_slice(pace, MIN(body->length, DIR_CHUNK));
    g_autofree char *buffer = body->data ? NULL : g_malloc(slice);
    uint32_t crc = 0;
    for (uint64_t done = 0; done < body->length; done += slice) {
        size_t count = MIN(body->length - done, slice);
        if ((body->cancelled && *body->cancelled) || pace_admit(pace, count) < 0)
            return dir_refuse(call, -ECANCELED, "cancelled");
        int rc = body->data ? 0 : file_read_exactly(body->fd, buffer, count, body->offset + done);
        if (rc == -ENODATA)
            return dir_refuse(call, -EBADMSG, "the local file ended early");
        if (rc < 0)
            return error_system(call->error, rc, "cannot read the local file");

        const char *bytes = body->data ? (const char *)body->data + done : buffer;
        crc = crc32c_extend(crc, bytes, count);
        rc = file_write_exactly(fd, bytes, count, offset + done);
        if (rc < 0)
            return dir_fail(call, rc, "write");
        call->dir->store.bytes_sent += count;
    }
    return crc == body->crc32c ? 0
                               : dir_refuse(call, -EBADMSG, "the data does not match its checksum");
}

static int set_mtime(int fd, int64_t mtime)
{
    struct timespec times[] = {clock_to_timespec(mtime), clock_to_timespec(mtime)};
    return or_errno(futimens(fd, times) < 0 ? -1 : fsync(fd));
}

/* The kernel's own stamps are milliseconds apart, so another tool's rewrite could get the same one.
 * The data goes first because an NFS or Lustre server stamps each write as it arrives. */
static int settle(const struct dir_draft *draft, struct stat *status)
{
    int rc = or_errno(fsync(draft->fd));
    if (rc == 0 && !draft->linked)
        rc = set_mtime(draft->fd, clock_wall());
    /* Only its owner may set a file's times, and another user may have begun this upload. */
    return rc < 0 && rc != -EPERM ? rc : or_errno(fstat(draft->fd, status));
}

static int write_label(const struct dir_call *call, const struct dir_draft *draft,
                       const struct stat *current, struct stat *next, const char *etag,
                       const char *note)
{
    int rc = 0;
    /* A file that is copied onto itself needs only the new label. */
    if (current && dir_same_stamp(current, next) && current->st_ino != next->st_ino) {
        if (draft->linked)
            return dir_refuse(call, -EEXIST, "has the size and time of its replacement");
        rc = set_mtime(draft->fd, clock_from_timespec(next->st_mtim) - MTIME_STEP);
        if (rc == 0)
            rc = or_errno(fstat(draft->fd, next));
    }
    if (rc == 0)
        rc = dir_label_write(call, current, next, etag, note);
    return rc < 0 ? dir_fail(call, rc, "write its label") : 0;
}

static int try_rename(const struct dir_call *call, const struct dir_draft *draft)
{
    g_autofree char *parent_path = path_parent(call->key);
    auto_close int parent = dir_make_directory(call, parent_path);
    if (parent < 0)
        return parent;
    const char *name = path_name(call->key);
    int rc = or_errno(renameat(draft->directory, draft->name.text, parent, name));
    if (rc == -EISDIR && unlinkat(parent, name, AT_REMOVEDIR) == 0)
        rc = or_errno(renameat(draft->directory, draft->name.text, parent, name));
    return rc < 0 ? rc : dir_sync(call, parent);
}

static int rename_into_place(const struct dir_call *call, const struct dir_draft *draft)
{
    /* Removing a neighbour may prune the directory that was just made. */
    int rc = -ENOENT;
    for (int i = 0; i < DIR_RACE_LIMIT && (rc == -ENOENT || rc == -ESTALE); i++)
        rc = try_rename(call, draft);
    if (rc == -ENOTDIR || rc == -ELOOP)
        return dir_refuse(call, -ENOTDIR, "a file or symlink is in the way of its directory");
    return rc < 0 ? dir_fail(call, rc, "store") : 0;
}

int dir_commit(const struct dir_call *call, const struct dir_draft *draft,
               const struct store_write *write, char **etag)
{
    struct stat next;
    int rc = settle(draft, &next);
    if (rc < 0)
        return dir_fail(call, rc, "sync");
    auto_close int lock = dir_lock_key(call);
    if (lock < 0)
        return lock;

    auto_dir_object struct dir_object current = DIR_NO_OBJECT;
    rc = dir_object_open(call, &current);
    if (rc < 0 && rc != -ENOENT)
        return rc;
    bool exists = rc == 0;
    if (write->if_absent && exists)
        return dir_refuse(call, -ESTALE, "already exists");
    if (write->if_match && !(exists && g_str_equal(write->if_match, current.facts.etag)))
        return dir_refuse(call, -ESTALE, "has been replaced or removed");
    /* NFS would keep a replaced file that is still open, as .nfsXXXX beside it. */
    scope_close(&current.fd);

    struct token tag = token_new();
    rc = write_label(call, draft, exists ? &current.status : NULL, &next, tag.text, write->note);
    if (rc == 0)
        rc = rename_into_place(call, draft);
    if (rc == 0 && etag)
        *etag = g_strdup(tag.text);
    return rc;
}

static int create_draft(const struct dir_call *call, struct dir_draft *draft)
{
    int rc = dir_draft_name(call, draft);
    if (rc == 0)
        rc = draft->fd = or_errno(openat(draft->directory, draft->name.text,
                                         O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, call->file_mode));
    return rc < 0 ? dir_fail(call, rc, "create a file in " DIR_PRIVATE) : 0;
}

int dir_put(struct store *store, const char *key, const struct store_body *body,
            const struct store_write *write, char **etag, struct error *error)
{
    write = write ? write : &store_plain_write;
    auto_call struct dir_call call;
    auto_draft struct dir_draft draft = DIR_NO_DRAFT;
    int rc = dir_call_begin(&call, store, key, error);
    if (rc == 0)
        rc = store_check_note(write->note, error);
    if (rc == 0)
        rc = create_draft(&call, &draft);
    if (rc == 0)
        rc = dir_write_body(&call, body, draft.fd, 0);
    return rc < 0 ? rc : dir_commit(&call, &draft, write, etag);
}

/* Objects are never written in place, so two keys can share a file. */
static bool link_draft(const struct dir_call *call, const struct dir_object *source,
                       struct dir_draft *draft)
{
    if (dir_draft_name(call, draft) < 0 ||
        file_link(source->fd, draft->directory, draft->name.text) < 0)
        return false;
    draft->linked = true;
    draft->fd = fcntl(source->fd, F_DUPFD_CLOEXEC, 0);
    return draft->fd >= 0;
}

static int copy_bytes(const struct dir_call *call, const struct dir_object *source, int to)
{
    for (off_t done = 0; done < source->status.st_size;) {
        if (call->dir->pace.cancelled)
            return dir_refuse(call, -ECANCELED, "cancelled");
        ssize_t count =
            TEMP_FAILURE_RETRY(copy_file_range(source->fd, &done, to, NULL, 64 << 20, 0));
        if (count < 0)
            return dir_fail(call, -errno, "copy");
        if (count == 0)
            return dir_refuse(call, -ESTALE, "its source changed while it was being copied");
    }
    return dir_object_confirm(call, source);
}

int dir_copy(struct store *store, const char *from, uint64_t size, const char *to,
             const struct store_write *write, char **etag, struct error *error)
{
    write = write ? write : &store_plain_write;
    auto_call struct dir_call reading;
    auto_dir_object struct dir_object source = DIR_NO_OBJECT;
    int rc = dir_call_begin(&reading, store, from, error);
    if (rc < 0 || (rc = dir_object_open(&reading, &source)) < 0)
        return rc;
    if (source.facts.size != size)
        return dir_refuse(&reading, -ESTALE, "does not have the expected size");

    auto_call struct dir_call call;
    rc = dir_call_begin(&call, store, to, error);
    if (rc < 0 || (rc = store_check_note(write->note, error)) < 0)
        return rc;
    auto_draft struct dir_draft link = DIR_NO_DRAFT;
    if (link_draft(&call, &source, &link) &&
        (rc = dir_commit(&call, &link, write, etag)) != -EEXIST)
        return rc;

    auto_draft struct dir_draft copy = DIR_NO_DRAFT;
    rc = create_draft(&call, &copy);
    if (rc == 0)
        rc = copy_bytes(&call, &source, copy.fd);
    return rc < 0 ? rc : dir_commit(&call, &copy, write, etag);
}

static int unlink_durably(const struct dir_call *call, const char *path, int flags)
{
    g_autofree char *parent_path = path_parent(path);
    auto_close int parent = dir_open_directory(call, parent_path);
    int rc = parent < 0 ? parent : or_errno(unlinkat(parent, path_name(path), flags));
    return rc < 0 ? rc : dir_sync(call, parent);
}

static void prune_parents(const struct dir_call *call)
{
    g_autofree char *path = g_strdup(call->key);
    for (char *slash; (slash = strrchr(path, '/'));) {
        *slash = '\0';
        if (unlink_durably(call, path, AT_REMOVEDIR) < 0)
            return;
    }
}

int dir_remove(struct store *store, const char *key, const char *if_match, struct error *error)
{
    auto_call struct dir_call call;
    int rc = dir_call_begin(&call, store, key, error);
    auto_close int lock = rc < 0 ? rc : dir_lock_key(&call);
    if (lock < 0)
        return lock;

    auto_dir_object struct dir_object current = DIR_NO_OBJECT;
    rc = dir_object_open(&call, &current);
    if (rc < 0 && rc != -ENOENT)
        return rc;
    if (rc == 0 && if_match && !g_str_equal(if_match, current.facts.etag))
        return dir_refuse(&call, -ESTALE, "has been replaced");
    dir_object_close(&current);

    if (rc == 0)
        rc = unlink_durably(&call, key, 0);
    if (rc == 0 || rc == -ENOENT)
        rc = dir_label_remove(&call);
    if (rc < 0)
        return dir_fail(&call, rc, "remove");
    prune_parents(&call);
    return 0;
}
