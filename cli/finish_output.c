#include "cli/finish_output.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/path.h"
#include "base/scope.h"
#include "cli/output.h"
#include "formats/names.h"

#define STAGING ".finishing"
#define NEW_RECEIPT FINISH_RECEIPT ".tmp"

char *finish_staged_path(const struct finish_plan *plan, const struct role *role)
{
    g_autofree char *name = path_join(STAGING, role->name);
    return finish_absolute_output(plan, name);
}

int finish_clear_staging(int run_fd, struct error *error)
{
    int rc = file_remove_tree(run_fd, FINISH_FOLDER "/" STAGING);
    return rc < 0 ? error_system(error, rc, "cannot remove " FINISH_FOLDER "/" STAGING) : 0;
}

/* How a directory compares with the files that the receipt lists. */
struct tally {
    unsigned changed, missing;
    unsigned weights, changed_weights, missing_weights;
};

static int count_files(json_t *files, const char *directory, struct tally *tally,
                       struct error *error)
{
    const char *name;
    const json_t *size;
    json_object_foreach (files, name, size) {
        g_autofree char *path = g_build_filename(directory, name, NULL);
        struct stat attributes = {0};
        int rc = or_errno(stat(path, &attributes));
        if (rc < 0 && rc != -ENOENT && rc != -ENOTDIR)
            return error_system(error, rc, "cannot check %s", path);
        bool missing = rc == -ENOENT;
        bool changed = !missing && (rc < 0 || attributes.st_size != json_integer_value(size));
        bool is_weights = name_is_tensor_file(path_name(name));
        tally->changed += changed;
        tally->missing += missing;
        tally->weights += is_weights;
        tally->changed_weights += is_weights && changed;
        tally->missing_weights += is_weights && missing;
    }
    return 0;
}

int finish_check_output(const struct finish_plan *plan, struct role *role, struct error *error)
{
    g_autofree char *directory = finish_absolute_output(plan, role->name);
    const char *checkpoint = field_text(role->receipt, "checkpoint");
    json_t *files = json_object_get(role->receipt, "files");
    struct tally tally = {0};
    int rc = count_files(files, directory, &tally, error);
    if (rc < 0)
        return rc;
    struct stat attributes;
    bool exists = lstat(directory, &attributes) == 0 || errno != ENOENT;
    /* The files are archived one by one, so a lost node can take any of them along. A config that
     * the user has edited is no sign of that. */
    bool can_repair = role->source && tally.missing > 0 && tally.changed == 0;
    bool is_whole = tally.weights > 0 && tally.changed_weights + tally.missing_weights == 0;
    if (is_whole && !can_repair && role_is_exported(role))
        return 0;
    if (!role->source && (!exists || tally.missing_weights > 0))
        return error_set(error, -ENOENT,
                         "the %s checkpoint, %s, is gone and so are its weights; `ckptfs undelete` "
                         "it, or remove " FINISH_FOLDER "/" FINISH_RECEIPT " to choose afresh",
                         role->name, checkpoint);
    if (exists && !can_repair)
        return error_set(error, -EEXIST,
                         "%s exists, and is not what finish exported from %s; rename or remove it",
                         directory, checkpoint);
    role->remains = exists ? json_incref(files) : NULL;
    return 1;
}

/* Only what the receipt lists, and folders that are then empty. Anything else fails the rename. */
static void remove_remains(int folder_fd, const struct role *role)
{
    const char *name;
    const json_t *size;
    json_object_foreach (role->remains, name, size) {
        g_autofree char *path = path_join(role->name, name);
        if (!path_is_plain(path))
            continue;
        (void)unlinkat(folder_fd, path, 0);
        for (char *slash; (slash = strrchr(path, '/'));) {
            *slash = '\0';
            (void)unlinkat(folder_fd, path, AT_REMOVEDIR);
        }
    }
}

static int write_synced(int folder_fd, const char *name, const char *text)
{
    auto_close int fd = file_open_beneath(folder_fd, name, O_WRONLY | O_CREAT | O_EXCL, 0666);
    int rc = fd < 0 ? fd : file_write_exactly(fd, text, strlen(text), 0);
    if (rc == 0)
        rc = or_errno(fsync(fd));
    return rc < 0 ? rc : or_errno(close(steal_fd(&fd)));
}

static int write_receipt(const struct finish_plan *plan, int folder_fd)
{
    for (const struct role *role = plan->roles; role < plan->roles + FINISH_ROLES; role++)
        json_object_set(plan->receipt, role->name, role->receipt ? role->receipt : json_null());
    g_autofree char *text = json_dumps(plan->receipt, JSON_INDENT(2));
    g_autofree char *lines = g_strconcat(text, "\n", NULL);
    (void)unlinkat(folder_fd, NEW_RECEIPT, 0);
    int rc = write_synced(folder_fd, NEW_RECEIPT, lines);
    if (rc == 0)
        rc = or_errno(renameat(folder_fd, NEW_RECEIPT, folder_fd, FINISH_RECEIPT));
    if (rc < 0)
        (void)unlinkat(folder_fd, NEW_RECEIPT, 0);
    return rc < 0 ? rc : or_errno(fsync(folder_fd));
}

static int open_folder(int run_fd)
{
    if ((mkdirat(run_fd, FINISH_FOLDER, 0777) < 0 && errno != EEXIST) || fsync(run_fd) < 0)
        return -errno;
    return or_errno(openat(run_fd, FINISH_FOLDER, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

/* Children go first, so the new owner cannot change a directory that is still being walked. */
static int give_away(int parent_fd, const char *name, const struct stat *owner)
{
    struct stat attributes;
    auto_close int fd = openat(parent_fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &attributes) < 0)
        return -errno;
    if (attributes.st_uid != 0)
        return 0;
    g_autoptr(GPtrArray) names = NULL;
    int rc = S_ISDIR(attributes.st_mode) ? file_list(fd, "", &names) : 0;
    for (guint i = 0; rc == 0 && names && i < names->len; i++)
        rc = give_away(fd, names->pdata[i], owner);
    return rc ?: or_errno(fchownat(fd, "", owner->st_uid, owner->st_gid, AT_EMPTY_PATH));
}

int finish_export(const char *source, const char *staged, const struct export_options *options,
                  struct export_result *result, struct error *error)
{
    struct stat attributes;
    if (stat(source, &attributes) < 0)
        return error_system(error, -errno, "cannot read %s", source);
    mode_t usual = umask(0);
    umask(usual | (attributes.st_mode & S_IRGRP ? 0 : S_IRWXG) |
          (attributes.st_mode & S_IROTH ? 0 : S_IRWXO));
    int rc = export_checkpoint(source, staged, options, result, error);
    umask(usual);
    if (rc == 0 && geteuid() == 0 && attributes.st_uid != 0 &&
        (rc = give_away(AT_FDCWD, staged, &attributes)) < 0)
        return error_system(error, rc, "cannot give the weights to the owner of %s", source);
    return rc;
}

static int put_in_place(int folder_fd, const struct role *role)
{
    g_autofree char *staged = path_join(STAGING, role->name);
    if (renameat(folder_fd, staged, folder_fd, role->name) < 0)
        return -errno;
    int rc = or_errno(fsync(folder_fd));
    /* A failed sync can't be repeated, so the next try must not find the weights in place. */
    if (rc < 0 && renameat(folder_fd, role->name, folder_fd, staged) < 0)
        (void)file_remove_tree(folder_fd, role->name);
    return rc;
}

int finish_publish(const struct finish_plan *plan, int run_fd, struct error *error)
{
    auto_close int folder_fd = open_folder(run_fd);
    if (folder_fd < 0)
        return error_system(error, folder_fd, "cannot make " FINISH_FOLDER);
    const struct role *end = plan->roles + FINISH_ROLES;
    for (const struct role *role = plan->roles; role < end; role++)
        if (role->is_staged)
            remove_remains(folder_fd, role);
    int rc = write_receipt(plan, folder_fd);
    if (rc < 0)
        return error_system(error, rc, "cannot write " FINISH_FOLDER "/" FINISH_RECEIPT);
    for (const struct role *role = plan->roles; role < end; role++) {
        rc = role->is_staged ? put_in_place(folder_fd, role) : 0;
        if (rc < 0)
            return error_system(error, rc, "cannot make " FINISH_FOLDER "/%s", role->name);
    }
    /* Otherwise the run's owner could not remove what root has made. */
    struct stat run;
    if (geteuid() == 0 && fstat(run_fd, &run) == 0 && run.st_uid != 0)
        (void)fchownat(run_fd, FINISH_FOLDER, run.st_uid, run.st_gid, AT_SYMLINK_NOFOLLOW);
    return 0;
}
