#include "fs/mounts.h"

#include <stdlib.h>
#include <sys/mount.h>
#include <sys/vfs.h>

#include "base/scope.h"

void mount_entry_free(struct mount_entry *entry)
{
    g_free(entry->mountpoint);
    g_free(entry->subtree);
    g_free(entry->device);
    g_free(entry);
}

char *mounts_resolve(const char *path)
{
    g_autofree char *start = g_path_is_absolute(path) ? g_strdup("/") : g_get_current_dir();
    g_autofree char *whole = g_build_filename(start, path, NULL);
    for (size_t length = strlen(whole);; length--) {
        if (whole[length] && whole[length] != '/')
            continue;
        g_autofree char *head = g_strndup(whole, MAX(length, 1));
        g_autofree char *real = length ? realpath(head, NULL) : g_strdup("/");
        if (real)
            return g_canonicalize_filename(whole + length + strspn(whole + length, "/"), real);
    }
}

const char *mounts_below(const char *path, const char *ancestor)
{
    if (!g_str_has_prefix(path, ancestor))
        return NULL;
    const char *rest = path + strlen(ancestor);
    if (*rest == '/')
        return rest + 1;
    return !*rest || g_str_equal(ancestor, "/") ? rest : NULL;
}

struct mount_entry *mounts_find(const char *path)
{
    enum {
        DEVICE = 2,
        SUBTREE,
        MOUNTPOINT,
        REST
    };
    g_autofree char *table = NULL;
    if (!g_file_get_contents("/proc/self/mountinfo", &table, NULL, NULL))
        return NULL;

    /* The deepest mount that contains `path` wins. Of several at one place, the last wins. */
    g_auto(GStrv) lines = g_strsplit(table, "\n", -1);
    struct mount_entry *found = NULL;
    size_t depth = 0;
    for (char **line = lines; *line; line++) {
        g_auto(GStrv) fields = g_strsplit(*line, " ", REST + 1);
        if (g_strv_length(fields) <= REST)
            continue;
        g_autofree char *mountpoint = g_strcompress(fields[MOUNTPOINT]);
        if (!mounts_below(path, mountpoint) || strlen(mountpoint) < depth)
            continue;
        depth = strlen(mountpoint);
        g_clear_pointer(&found, mount_entry_free);
        if (!strstr(fields[REST], " - fuse.ckptfs "))
            continue;
        found = g_new(struct mount_entry, 1);
        *found = (struct mount_entry){g_steal_pointer(&mountpoint),
                                      g_strcompress(fields[SUBTREE] + 1), g_strdup(fields[DEVICE])};
    }
    return found;
}

bool mounts_is_dead(const char *mountpoint)
{
    /* Unlike stat, this is never answered from the kernel's cache. */
    struct statfs space;
    return statfs(mountpoint, &space) < 0 && (errno == ENOTCONN || errno == ECONNABORTED);
}

bool mounts_is_busy(const char *mountpoint)
{
    /* On an idle mount, MNT_EXPIRE only sets a flag. The access() below clears it again. */
    bool busy = umount2(mountpoint, MNT_EXPIRE | UMOUNT_NOFOLLOW) < 0 && errno == EBUSY;
    (void)access(mountpoint, F_OK);
    return busy;
}

static int run_fusermount(const char *mountpoint, bool lazy, struct error *error)
{
    const char *command[] = {"fusermount3", lazy ? "-uz" : "-u", "--", mountpoint, NULL};
    g_auto(GStrv) environment = g_environ_setenv(g_get_environ(), "LC_ALL", "C", true);
    g_autofree char *complaint = NULL;
    g_autoptr(GError) failure = NULL;
    int status;
    if (!g_spawn_sync(NULL, (char **)command, environment, G_SPAWN_SEARCH_PATH, NULL, NULL, NULL,
                      &complaint, &status, &failure))
        return error_set(error, -EPERM, "cannot unmount %s: %s; install fuse3, or run as root",
                         mountpoint, failure->message);
    if (status == 0)
        return 0;
    return error_set(error, strstr(complaint, "resource busy") ? -EBUSY : -EPERM, "%s",
                     g_strstrip(complaint));
}

int mounts_unmount(const char *mountpoint, bool lazy, struct error *error)
{
    int rc = or_errno(umount2(mountpoint, UMOUNT_NOFOLLOW | (lazy ? MNT_DETACH : 0)));
    if (rc == -EPERM)
        return run_fusermount(mountpoint, lazy, error);
    return rc < 0 ? error_system(error, rc, "cannot unmount %s", mountpoint) : 0;
}
