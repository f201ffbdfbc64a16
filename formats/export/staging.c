#include "formats/export/staging.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/path.h"
#include "base/scope.h"
#include "base/token.h"
#include "formats/export/source.h"

/* A ckptfs mount takes a directory with this ending for a save that has yet to be renamed. */
#define SUFFIX ".safetensors.tmp"

static int exists(const char *output, struct error *error)
{
    return error_set(error, -EEXIST,
                     "%s exists and is not an empty directory; remove it, or name another", output);
}

int staging_check(const char *output, struct error *error)
{
    struct stat status;
    if (lstat(output, &status) < 0)
        return errno == ENOENT ? 0 : error_system(error, -errno, "cannot create %s", output);
    g_autoptr(GPtrArray) names = NULL;
    if (list_directory(output, &names, NULL) < 0 || names->len > 0)
        return exists(output, error);
    g_autofree char *parent = g_build_filename(output, "..", NULL);
    struct stat above;
    if (stat(output, &status) == 0 && stat(parent, &above) == 0 && above.st_dev != status.st_dev)
        return error_set(error, -EEXIST,
                         "%s is a mount point, and can't appear at once; name a directory in it",
                         output);
    return 0;
}

static char *new_name(const char *prefix)
{
    return g_strconcat(prefix, token_new().text, SUFFIX, NULL);
}

/* A lock may not reach other machines. So it is renamed first: an export that is still writing
 * there then fails, and can't publish what is left of it. */
static void remove_abandoned(int parent_fd, const char *prefix)
{
    g_autoptr(GPtrArray) names = NULL;
    if (file_list(parent_fd, "", &names) < 0)
        return;
    FOR_EACH (char, name, names) {
        if (!g_str_has_prefix(name, prefix) || !g_str_has_suffix(name, SUFFIX))
            continue;
        auto_close int fd = file_open_beneath(parent_fd, name, O_RDONLY | O_DIRECTORY, 0);
        g_autofree char *doomed = new_name(prefix);
        if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0 &&
            renameat(parent_fd, name, parent_fd, doomed) == 0)
            (void)file_remove_tree(parent_fd, doomed);
    }
}

/* Like mkdir -p, and durable. Returns a descriptor. */
static int open_or_create(const char *directory)
{
    int fd = or_errno(open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    g_autofree char *parent = g_path_get_dirname(directory);
    if (fd != -ENOENT || g_str_equal(parent, directory))
        return fd;
    auto_close int parent_fd = open_or_create(parent);
    if (parent_fd < 0)
        return parent_fd;
    int made = or_errno(mkdir(directory, 0777));
    int rc = made < 0 && made != -EEXIST ? made : or_errno(fsync(parent_fd));
    /* The next export would find it there, and not sync it. */
    if (rc < 0 && made == 0)
        (void)rmdir(directory);
    if (rc < 0)
        return rc;
    return or_errno(open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

int staging_begin(struct staging *staging, const char *output, struct error *error)
{
    /* An empty directory may be named through a symlink, or as ".". */
    g_autofree char *existing = realpath(output, NULL);
    g_autofree char *path = g_strdup(existing ? existing : output);
    for (char *end = path + strlen(path); end > path + 1 && end[-1] == '/';)
        *--end = '\0';
    g_autofree char *parent = g_path_get_dirname(path);
    staging->parent_fd = open_or_create(parent);
    if (staging->parent_fd < 0)
        return error_system(error, staging->parent_fd, "cannot create %s", parent);
    staging->output = g_steal_pointer(&path);

    g_autofree char *hash =
        g_compute_checksum_for_string(G_CHECKSUM_SHA256, path_name(staging->output), -1);
    g_autofree char *prefix = g_strdup_printf(".export-%.16s-", hash);
    remove_abandoned(staging->parent_fd, prefix);
    g_autofree char *name = new_name(prefix);
    if (mkdirat(staging->parent_fd, name, 0777) < 0)
        return error_system(error, -errno, "cannot create a directory in %s", parent);
    staging->name = g_steal_pointer(&name);
    staging->fd = file_open_beneath(staging->parent_fd, staging->name, O_RDONLY | O_DIRECTORY, 0);
    if (staging->fd < 0)
        return error_system(error, staging->fd, "cannot open a new directory in %s", parent);
    (void)flock(staging->fd, LOCK_EX | LOCK_NB);
    return 0;
}

int staging_publish(struct staging *staging, bool durable, struct error *error)
{
    if (durable && fsync(staging->fd) < 0)
        return error_system(error, -errno, "cannot sync the output");
    int rc = or_errno(renameat(staging->parent_fd, staging->name, staging->parent_fd,
                               path_name(staging->output)));
    if (rc == -ENOTEMPTY || rc == -EEXIST)
        return exists(staging->output, error);
    if (rc < 0)
        return error_system(error, rc, "cannot create %s", staging->output);
    rc = durable ? or_errno(fsync(staging->parent_fd)) : 0;
    /* A failed sync can't be repeated, so the output is withdrawn. */
    if (rc < 0 && renameat(staging->parent_fd, path_name(staging->output), staging->parent_fd,
                           staging->name) == 0)
        return error_system(error, rc, "cannot sync the name %s", staging->output);
    g_clear_pointer(&staging->name, g_free);
    return rc < 0 ? error_system(error, rc, "%s is whole, but its name could not be synced",
                                 staging->output)
                  : 0;
}

void staging_clear(struct staging *staging)
{
    if (staging->name)
        (void)file_remove_tree(staging->parent_fd, staging->name);
    scope_close(&staging->fd);
    scope_close(&staging->parent_fd);
    g_free(staging->name);
    g_free(staging->output);
}
