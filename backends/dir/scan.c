/* The listings that use only stat(), and no labels. */
#include <fcntl.h>

#include "backends/dir/internal.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"

struct scan {
    const struct dir_call *call;
    store_visitor *visit;
    void *context;
};

static bool is_private(const char *key)
{
    return g_str_equal(key, DIR_PRIVATE) || g_str_has_suffix(key, "/" DIR_PRIVATE);
}

/* Bare errno. The length of a path bounds the depth. */
static int scan_directory(const struct scan *scan, const char *directory)
{
    g_autoptr(GPtrArray) names = NULL;
    auto_close int fd = dir_open_directory(scan->call, directory);
    int rc = fd < 0 ? fd : file_list(fd, "", &names);
    if (*directory && (rc == -EACCES || rc == -ENAMETOOLONG)) {
        g_autofree char *shown = text_printable(directory);
        log_warning("leaving out %s: %s", shown, g_strerror(-rc));
        return 0;
    }
    if (rc < 0)
        return *directory && file_is_missing(rc) ? 0 : rc;

    g_autoptr(GPtrArray) below = g_ptr_array_new_with_free_func(g_free);
    FOR_EACH (char, name, names) {
        g_autofree char *key = path_join(directory, name);
        struct stat status = {0};
        if (fstatat(fd, name, &status, AT_SYMLINK_NOFOLLOW) < 0 && errno != ENOENT)
            return -errno;
        if (S_ISREG(status.st_mode))
            scan->visit(scan->context,
                        &(struct store_item){.key = key,
                                             .size = (uint64_t)status.st_size,
                                             .modified = clock_from_timespec(status.st_mtim),
                                             .uid = status.st_uid});
        else if (S_ISDIR(status.st_mode) && !is_private(key) && strlen(key) < PATH_MAX)
            g_ptr_array_add(below, g_steal_pointer(&key));
    }
    close(steal_fd(&fd));
    FOR_EACH (char, key, below)
        if ((rc = scan_directory(scan, key)) < 0)
            return rc;
    return 0;
}

int dir_scan(struct store *store, const char *directory, store_visitor *visit, void *context,
             struct error *error)
{
    auto_call struct dir_call call;
    int rc = dir_call_begin(&call, store, *directory ? directory : NULL, error);
    if (rc < 0)
        return rc;
    rc = scan_directory(&(struct scan){&call, visit, context}, directory);
    return rc < 0 ? dir_fail(&call, rc, "list") : 0;
}

/* The caller frees it. */
static char *resolve_link(const struct store *store, const char *key)
{
    g_autofree char *path = g_build_filename(store->location, key, NULL);
    g_autofree char *root = realpath(store->location, NULL);
    g_autofree char *target = realpath(path, NULL);
    bool inside = root && target && path_within(target, root) && target[strlen(root)];
    return g_strdup(inside ? target + strlen(root) + 1 : "");
}

int dir_list_nodes(struct store *store, const char *directory, GHashTable *nodes,
                   struct error *error)
{
    auto_call struct dir_call call;
    auto_close int fd = -1;
    g_autoptr(GPtrArray) names = NULL;
    int rc = dir_call_list(&call, store, directory, &fd, &names, error);
    if (rc < 0)
        return rc;

    FOR_EACH (char, name, names) {
        struct stat status;
        rc = or_errno(fstatat(fd, name, &status, AT_SYMLINK_NOFOLLOW));
        if (rc == -ENOENT)
            continue;
        if (rc < 0)
            return dir_fail(&call, rc, "list");
        g_autofree char *key = path_join(directory, name);
        g_autofree char *target = S_ISLNK(status.st_mode) ? resolve_link(store, key) : g_strdup("");
        size_t room = strlen(target) + 1;
        struct store_node *node = g_malloc(sizeof *node + room);
        *node = (struct store_node){status.st_mode, status.st_uid, status.st_gid,
                                    clock_from_timespec(status.st_mtim)};
        memcpy(node->target, target, room);
        g_hash_table_insert(nodes, g_strdup(name), node);
    }
    return 0;
}
