/* Reading and listing objects. */
#include <dirent.h>
#include <fcntl.h>

#include "backends/dir/internal.h"
#include "base/file.h"
#include "base/path.h"
#include "base/scope.h"

/* Limits the depth of the search for a file below a directory. A deeper tree is assumed to contain
 * one. */
#define MAX_SEARCH_DEPTH 32

G_DEFINE_AUTOPTR_CLEANUP_FUNC(DIR, closedir)

void dir_object_close(struct dir_object *object)
{
    scope_close(&object->fd);
    store_object_clear(&object->facts);
    *object = (struct dir_object)DIR_NO_OBJECT;
}

/* Bare errno; -ESTALE if a writer replaced the file meanwhile. */
static int try_open(const struct dir_call *call, struct dir_object *object)
{
    g_autofree char *parent_path = path_parent(call->key);
    auto_close int parent = dir_open_directory(call, parent_path);
    if (parent < 0)
        return parent;
    const char *name = path_name(call->key);
    struct stat named;
    if (fstatat(parent, name, &named, AT_SYMLINK_NOFOLLOW) < 0)
        return -errno;
    if (!S_ISREG(named.st_mode))
        return -ENOENT;

    object->fd = openat(parent, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (object->fd < 0 || fstat(object->fd, &object->status) < 0)
        return -errno;
    int rc = dir_label_read(call, &object->status, &object->facts);
    if (rc < 0)
        return rc;
    if (fstatat(parent, name, &named, AT_SYMLINK_NOFOLLOW) < 0)
        return -errno;
    return S_ISREG(named.st_mode) && named.st_ino == object->status.st_ino ? 0 : -ESTALE;
}

int dir_object_open(const struct dir_call *call, struct dir_object *object)
{
    int rc = -ESTALE;
    for (int i = 0; i < DIR_RACE_LIMIT && rc == -ESTALE; i++) {
        dir_object_close(object);
        rc = try_open(call, object);
    }
    if (file_is_missing(rc))
        return dir_refuse(call, -ENOENT, "no such object");
    return rc < 0 ? dir_fail(call, rc, "open") : 0;
}

int dir_object_confirm(const struct dir_call *call, const struct dir_object *object)
{
    struct stat now;
    int rc = or_errno(fstat(object->fd, &now));
    if (rc == -ESTALE || (rc == 0 && !dir_same_stamp(&now, &object->status)))
        return dir_refuse(call, -ESTALE, "changed while it was being read");
    return rc < 0 ? dir_fail(call, rc, "read") : 0;
}

static int read_bytes(const struct dir_call *call, const struct dir_object *object, void *buffer,
                      size_t length, uint64_t offset)
{
    if (call->dir->pace.cancelled)
        return dir_refuse(call, -ECANCELED, "cancelled");
    int rc = file_read_exactly(object->fd, buffer, length, offset);
    if (rc == -ENODATA || rc == -ESTALE)
        return dir_refuse(call, -ESTALE, "changed while it was being read");
    if (rc < 0)
        return dir_fail(call, rc, "read");
    call->dir->store.bytes_received += length;
    return dir_object_confirm(call, object);
}

int dir_head(struct store *store, const char *key, struct store_object *object, struct error *error)
{
    auto_call struct dir_call call;
    auto_dir_object struct dir_object found = DIR_NO_OBJECT;
    int rc = dir_call_begin(&call, store, key, error);
    if (rc < 0 || (rc = dir_object_open(&call, &found)) < 0)
        return rc;
    *object = found.facts;
    object->key = g_strdup(key);
    found.facts = (struct store_object){0};
    return 0;
}

static int get_once(const struct dir_call *call, size_t limit, GBytes **data, char **etag)
{
    auto_dir_object struct dir_object object = DIR_NO_OBJECT;
    int rc = dir_object_open(call, &object);
    if (rc < 0)
        return rc;
    size_t size = object.facts.size;
    if (size > limit)
        return dir_refuse(call, -EFBIG, "larger than expected");
    g_autofree char *bytes = g_malloc(size + 1);
    rc = read_bytes(call, &object, bytes, size, 0);
    if (rc < 0)
        return rc;
    *data = g_bytes_new_take(g_steal_pointer(&bytes), size);
    if (etag)
        *etag = g_steal_pointer(&object.facts.etag);
    return 0;
}

int dir_get(struct store *store, const char *key, size_t limit, GBytes **data, char **etag,
            struct error *error)
{
    auto_call struct dir_call call;
    int rc = dir_call_begin(&call, store, key, error);
    if (rc < 0)
        return rc;
    /* On NFS, an open file becomes stale when another client replaces it. */
    for (int i = 0; i < DIR_RACE_LIMIT; i++)
        if ((rc = get_once(&call, limit, data, etag)) != -ESTALE)
            return rc;
    return -ETIMEDOUT;
}

int dir_read(struct store *store, const char *key, const char *if_match, uint64_t offset,
             uint64_t length, store_sink *sink, void *context, struct error *error)
{
    auto_call struct dir_call call;
    auto_dir_object struct dir_object object = DIR_NO_OBJECT;
    int rc = dir_call_begin(&call, store, key, error);
    if (rc < 0 || (rc = dir_object_open(&call, &object)) < 0)
        return rc;
    if (if_match && !g_str_equal(if_match, object.facts.etag))
        return dir_refuse(&call, -ESTALE, "has been replaced");
    if (offset > object.facts.size || length > object.facts.size - offset)
        return dir_refuse(&call, -ESTALE, "shorter than expected");

    g_autofree char *buffer = g_malloc(MIN(length, DIR_CHUNK));
    for (uint64_t done = 0; done < length; done += DIR_CHUNK) {
        size_t count = MIN(length - done, DIR_CHUNK);
        rc = read_bytes(&call, &object, buffer, count, offset + done);
        if (rc < 0)
            return rc;
        rc = sink(context, done, buffer, count);
        if (rc < 0)
            return error_system(error, rc, "cannot keep what was fetched");
    }
    return 0;
}

static bool is_listed(const char *key)
{
    return g_utf8_validate(key, -1, NULL) && path_is_plain(key) && !g_str_equal(key, DIR_PRIVATE);
}

/* 1 if a key is `key` or lies below it, 0 if none does, or a bare errno. */
static int holds_key(int parent, const char *key, unsigned depth)
{
    struct stat status;
    if (!is_listed(key))
        return 0;
    if (fstatat(parent, path_name(key), &status, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? 0 : -errno;
    if (!S_ISDIR(status.st_mode) || depth == MAX_SEARCH_DEPTH)
        return S_ISREG(status.st_mode) || S_ISDIR(status.st_mode);

    auto_close int fd =
        openat(parent, path_name(key), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    g_autoptr(DIR) directory = fd < 0 ? NULL : fdopendir(fd);
    /* A directory that we may not read, such as lost+found, is listed, and entering it fails. */
    if (!directory)
        return file_is_missing(-errno) ? 0 : errno == EACCES ? 1 : -errno;
    steal_fd(&fd);

    for (struct dirent *entry; errno = 0, (entry = readdir(directory));) {
        g_autofree char *child = path_join(key, entry->d_name);
        int rc = holds_key(dirfd(directory), child, depth + 1);
        if (rc != 0)
            return rc;
    }
    return errno == ENOENT ? 0 : -errno;
}

static int list_entry(const struct dir_call *call, int directory, const char *key,
                      GPtrArray *objects, GPtrArray *directories)
{
    struct stat status;
    if (fstatat(directory, path_name(key), &status, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? 0 : dir_fail(call, -errno, "list");
    if (S_ISDIR(status.st_mode)) {
        int rc = holds_key(directory, key, 0);
        if (rc > 0)
            g_ptr_array_add(directories, g_strdup(path_name(key)));
        return rc < 0 ? dir_fail(call, rc, "list") : 0;
    }

    struct dir_call entry = *call;
    dir_call_aim(&entry, key);
    auto_dir_object struct dir_object found = DIR_NO_OBJECT;
    int rc = dir_object_open(&entry, &found);
    /* A file that we may not open is listed, and reading it fails. */
    if (rc == -EACCES && dir_label_read(&entry, &status, &found.facts) == 0)
        rc = 0;
    if (rc < 0)
        return rc == -ENOENT ? 0 : rc;

    struct store_object *object = g_new(struct store_object, 1);
    *object = (struct store_object){
        .key = g_strdup(key),
        .etag = g_steal_pointer(&found.facts.etag),
        .size = found.facts.size,
        .modified = found.facts.modified,
    };
    g_ptr_array_add(objects, object);
    return 0;
}

int dir_list(struct store *store, const char *directory, GPtrArray *objects, GPtrArray *directories,
             struct error *error)
{
    auto_call struct dir_call call;
    auto_close int fd = -1;
    g_autoptr(GPtrArray) names = NULL;
    int rc = dir_call_list(&call, store, directory, &fd, &names, error);
    if (rc < 0)
        return rc;

    FOR_EACH (char, name, names) {
        g_autofree char *key = path_join(directory, name);
        if (is_listed(key) && (rc = list_entry(&call, fd, key, objects, directories)) < 0)
            return rc;
    }
    return 0;
}
