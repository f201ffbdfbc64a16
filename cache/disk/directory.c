#include "cache/disk/directory.h"

#include <fcntl.h>
#include <jansson.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/sysmacros.h>

#include "base/file.h"
#include "base/log.h"
#include "base/path.h"
#include "cache/disk/ballast.h"
#include "cache/disk/mark.h"

#define CACHE_VERSION 1
#define STATE_FILE "cache.json"

static char *boot_id(void)
{
    char *text = NULL;
    return g_file_get_contents("/proc/sys/kernel/random/boot_id", &text, NULL, NULL)
               ? g_strstrip(text)
               : g_uuid_string_random();
}

/* An id that changes whenever the cache's filesystem is mounted again, which can lose unsynced data
 * as a reboot does. It is the inode number of the filesystem's folder in /sys/fs, which the kernel
 * recreates at each mount. 0 if there is no such folder. */
static json_int_t mount_id(const struct disk *disk)
{
    struct stat attributes;
    if (fstat(disk->root_fd, &attributes) < 0)
        return 0;
    g_autofree char *link =
        g_strdup_printf("/sys/dev/block/%u:%u", major(attributes.st_dev), minor(attributes.st_dev));
    g_autofree char *device = g_file_read_link(link, NULL);
    static const char *const kinds[] = {"ext4", "xfs"};
    for (size_t i = 0; device && i < G_N_ELEMENTS(kinds); i++) {
        g_autofree char *folder = g_build_filename("/sys/fs", kinds[i], path_name(device), NULL);
        if (stat(folder, &attributes) == 0)
            return (json_int_t)attributes.st_ino;
    }
    return 0;
}

static int lock_directory(struct disk *disk, struct error *error)
{
    const char *directory = disk->config->directory;
    g_autofree char *above = g_path_get_dirname(directory);
    if (g_mkdir_with_parents(above, 0755) < 0 || (mkdir(directory, 0700) < 0 && errno != EEXIST) ||
        (disk->root_fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0 ||
        faccessat(disk->root_fd, ".", W_OK, AT_EACCESS) < 0)
        return error_set(
            error, -errno,
            "cannot use %s as the cache: %s; give --cache a writable directory on a local disk",
            directory, g_strerror(errno));
    if (flock(disk->root_fd, LOCK_EX | LOCK_NB) < 0)
        return error_set(error, -EBUSY,
                         "the cache %s is in use by another mount; unmount that, or give --cache "
                         "another directory",
                         directory);
    return 0;
}

/* Refuses a directory that holds other files, because the cache deletes what it finds in its own
 * folders. */
static int check_unused(const struct disk *disk, struct error *error)
{
    g_autoptr(GPtrArray) names = NULL;
    int rc = file_list(disk->root_fd, "", &names);
    if (rc < 0)
        return error_system(error, rc, "cannot read the cache %s", disk->config->directory);
    FOR_EACH (char, name, names)
        if (!g_str_equal(name, "lost+found") && !g_str_has_prefix(name, "ckptfs.") &&
            !g_str_has_prefix(name, STATE_FILE))
            return error_set(error, -ENOTEMPTY,
                             "%s holds other files (such as %s) and is no ckptfs cache; give "
                             "--cache a new or empty directory",
                             disk->config->directory, name);
    return 0;
}

static int read_state(struct disk *disk, struct error *error)
{
    const char *directory = disk->config->directory;
    auto_close int fd = file_open_beneath(disk->root_fd, STATE_FILE, O_RDONLY, 0);
    if (fd == -ENOENT) {
        disk->id = token_new();
        return check_unused(disk, error);
    }
    if (fd < 0)
        return error_system(error, fd, "cannot read %s/" STATE_FILE, directory);
    json_auto_t *json = json_loadfd(fd, 0, NULL);
    json_int_t version = json_integer_value(json_object_get(json, "version"));
    if (version > CACHE_VERSION)
        return error_set(error, -EPROTONOSUPPORT,
                         "the cache %s has format version %lld, newer than this ckptfs reads (%d); "
                         "upgrade ckptfs",
                         directory, version, CACHE_VERSION);
    const char *id;
    const char *archive;
    const char *running;
    int bound;
    if (version < 1 ||
        json_unpack(json, "{ss ss sb ss}", "id", &id, "archive", &archive, "written", &bound,
                    "running_since_boot", &running) < 0 ||
        !token_parse(id, &disk->id))
        return error_set(
            error, -EBADMSG,
            "%s/" STATE_FILE
            " is damaged; give --cache a new directory (the files are still in %s/tree)",
            directory, directory);
    if (!g_str_equal(archive, disk->archive))
        return error_set(error, -EXDEV,
                         "the cache %s belongs to the archive %s; mount that one, or give --cache "
                         "another directory",
                         directory, archive);
    g_autofree char *boot = boot_id();
    disk->bound = bound;
    json_int_t then = json_integer_value(json_object_get(json, "running_since_mount"));
    json_int_t now = mount_id(disk);
    disk->unclean_reboot =
        *running && (!g_str_equal(running, boot) || (then && now && then != now));
    return 0;
}

int directory_note_state(struct disk *disk, bool running, struct error *error)
{
    /* "in doubt" matches no boot id, so the next mount is as careful as after a power cut. */
    g_autofree char *boot = disk->in_doubt ? g_strdup("in doubt")
                            : running      ? boot_id()
                                           : g_strdup("");
    json_auto_t *json =
        json_pack("{si ss ss sb ss sI}", "version", CACHE_VERSION, "id", disk->id.text, "archive",
                  disk->archive, "written", disk->bound || !disk->config->read_only,
                  "running_since_boot", boot, "running_since_mount", mount_id(disk));
    g_autofree char *text = json_dumps(json, JSON_INDENT(2));
    g_autofree char *path = path_join(disk->config->directory, STATE_FILE);
    g_autoptr(GError) problem = NULL;
    if (!g_file_set_contents_full(path, text, -1,
                                  G_FILE_SET_CONTENTS_CONSISTENT | G_FILE_SET_CONTENTS_DURABLE,
                                  0600, &problem))
        return error_set(error, problem->code == G_FILE_ERROR_NOSPC ? -ENOSPC : -EIO, "%s",
                         problem->message);
    return 0;
}

void directory_note_running(struct disk *disk)
{
    if (disk->state_unnoted)
        disk->state_unnoted = directory_note_state(disk, true, NULL) < 0;
}

int directory_claim(struct disk *disk, const char *archive, struct error *error)
{
    disk->archive = g_utf8_make_valid(archive, -1);
    int rc = lock_directory(disk, error);
    return rc < 0 ? rc : read_state(disk, error);
}

int directory_discard_index(struct disk *disk, struct error *error)
{
    log_warning("the index is damaged, and is moved to %s/index.damaged", disk->config->directory);
    int rc = file_remove_tree(disk->root_fd, "index.damaged");
    if (rc == 0)
        rc = or_errno(renameat(disk->root_fd, "index", disk->root_fd, "index.damaged"));
    return rc < 0 ? error_system(error, rc, "cannot move the damaged index aside") : 0;
}

static int open_folder(const struct disk *disk, const char *name)
{
    if (mkdirat(disk->root_fd, name, 0700) < 0 && errno != EEXIST)
        return -errno;
    return file_open_beneath(disk->root_fd, name, O_RDONLY | O_DIRECTORY, 0);
}

/* The root of a new tree gets the owner and mode of the mountpoint. */
static int make_tree(const struct disk *disk)
{
    struct stat mountpoint = {.st_mode = 0755, .st_uid = disk->uid, .st_gid = disk->gid};
    (void)stat(disk->config->mountpoint, &mountpoint);
    auto_close int fd = open_folder(disk, "work/tree");
    int rc = fd < 0 ? fd : mark_set_unfilled(fd, true);
    if (rc < 0)
        return rc;
    if (fchown(fd, mountpoint.st_uid, mountpoint.st_gid) < 0 && errno != EPERM && errno != EINVAL)
        return -errno;
    if (fchmod(fd, (mountpoint.st_mode & 07777) | S_IRWXU) < 0)
        return -errno;
    return or_errno(renameat(disk->root_fd, "work/tree", disk->root_fd, "tree"));
}

/* Keeps work/ itself, because a full disk may have no room to create it again. */
static int empty_work(const struct disk *disk)
{
    g_autoptr(GPtrArray) names = NULL;
    int rc = file_list(disk->work_fd, "", &names);
    for (guint i = 0; rc == 0 && i < names->len; i++)
        rc = file_remove_tree(disk->work_fd, names->pdata[i]);
    return rc;
}

static int open_folders(struct disk *disk, bool *new_tree)
{
    if (fchmod(disk->root_fd, 0700) < 0 && errno != EPERM)
        return -errno;
    int rc = disk->work_fd = open_folder(disk, "work");
    if (rc < 0 || (rc = empty_work(disk)) < 0 ||
        (rc = disk->held_fd = open_folder(disk, "held")) < 0)
        return rc;
    rc = or_errno(faccessat(disk->root_fd, "tree", F_OK, 0));
    *new_tree = rc == -ENOENT;
    rc = *new_tree ? make_tree(disk) : rc;
    if (rc < 0 || (rc = disk->tree_fd = open_folder(disk, "tree")) < 0)
        return rc;
    auto_close int index_fd = open_folder(disk, "index");
    return MIN(index_fd, 0);
}

int directory_open(struct disk *disk, bool *new_tree, struct error *error)
{
    const char *directory = disk->config->directory;
    disk->tree_path = path_join(directory, "tree");
    disk->held_path = path_join(directory, "held");
    (void)unlinkat(disk->root_fd, BALLAST_FILE, 0);
    /* Write cache.json first, because it is what identifies the directory as a cache. */
    int rc = disk->unclean_reboot ? 0 : directory_note_state(disk, true, error);
    if (rc < 0 && (!file_is_full(rc) || faccessat(disk->root_fd, STATE_FILE, F_OK, 0) < 0))
        return rc;
    disk->state_unnoted = rc < 0;
    rc = open_folders(disk, new_tree);
    if (rc == -ENOTSUP)
        return error_set(error, rc,
                         "the filesystem of %s has no extended attributes; give --cache a "
                         "directory on ext4 or XFS",
                         directory);
    if (rc == -ENOSYS)
        return error_set(error, rc, "this kernel lacks openat2; ckptfs needs Linux 5.6 or later");
    return rc < 0 ? error_system(error, rc, "cannot set up the cache %s", directory) : 0;
}
