#include "backends/dir/dir.h"

#include <fcntl.h>

#include "backends/dir/internal.h"
#include "base/log.h"
#include "base/scope.h"
#include "base/text.h"

static int dir_check(struct store *store, struct error *error)
{
    auto_call struct dir_call call;
    return dir_call_begin(&call, store, NULL, error);
}

/* Nothing in a directory is cold. */
static int dir_restore(struct store *store, const char *key, unsigned days G_GNUC_UNUSED,
                       enum store_tier tier G_GNUC_UNUSED, struct error *error)
{
    auto_call struct dir_call call;
    auto_dir_object struct dir_object object = DIR_NO_OBJECT;
    return dir_call_begin(&call, store, key, error) ?: dir_object_open(&call, &object);
}

static void dir_cancel(struct store *store)
{
    pace_cancel(&((struct dir_store *)store)->pace);
}

static void dir_close(struct store *store)
{
    pace_destroy(&((struct dir_store *)store)->pace);
    g_free(store->location);
    g_free(store);
}

static const struct store_ops dir_ops = {
    .check = dir_check,
    .head = dir_head,
    .get = dir_get,
    .read = dir_read,
    .list = dir_list,
    .put = dir_put,
    .copy = dir_copy,
    .remove = dir_remove,
    .restore = dir_restore,
    .upload_begin = dir_upload_begin,
    .upload_part = dir_upload_part,
    .upload_finish = dir_upload_finish,
    .upload_abort = dir_upload_abort,
    .list_uploads = dir_list_uploads,
    .scan = dir_scan,
    .list_nodes = dir_list_nodes,
    .cancel = dir_cancel,
    .close = dir_close,
};

static int create_root(const char *path)
{
    if (mkdir(path, S_IRWXU) < 0)
        return errno == EEXIST ? 0 : -errno;
    g_autofree char *parent_path = g_path_get_dirname(path);
    auto_close int parent = open(parent_path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return or_errno(parent < 0 ? parent : fsync(parent));
}

static int find_root(const char *path, struct stat *status, struct error *error)
{
    int rc = or_errno(stat(path, status));
    if (rc == -ENOENT && (rc = create_root(path)) == 0)
        rc = or_errno(stat(path, status));
    if (rc == 0 && S_ISDIR(status->st_mode))
        return 0;

    g_autofree char *shown = text_printable(path);
    if (rc == 0 || rc == -ENOTDIR)
        return error_set(error, -ENXIO, "the archive %s is not a directory: name one", shown);
    if (rc == -ENOENT)
        return error_set(error, -ENXIO,
                         "neither the archive %s nor its parent exists: check the path, and that "
                         "its filesystem is mounted",
                         shown);
    return error_set(error, -EACCES,
                     "cannot use the archive %s: %s; name a directory that this "
                     "user may write to",
                     shown, g_strerror(-rc));
}

int dir_store_open(const struct store_config *config, struct store **store, struct error *error)
{
    g_autofree char *path = g_canonicalize_filename(config->location, "/");
    struct stat status;
    int rc = find_root(path, &status, error);
    if (rc < 0)
        return rc;

    if (config->tags)
        log_warning("a directory has no tags, so --tag has no effect");
    struct dir_store *dir = g_new0(struct dir_store, 1);
    dir->store.ops = &dir_ops;
    dir->store.location = g_steal_pointer(&path);
    dir->timeout = config->timeout;
    dir->root_inode = status.st_ino;
    dir->store.max_bandwidth = config->max_bandwidth;
    pace_init(&dir->pace, config->max_bandwidth);
    *store = &dir->store;
    return 0;
}
