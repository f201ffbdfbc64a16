#include "cli/run_mount.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "base/clock.h"
#include "base/scope.h"
#include "cli/child.h"
#include "cli/mount_config.h"
#include "cli/output.h"
#include "cli/self.h"
#include "cli/store_options.h"
#include "cli/unmount.h"
#include "fs/control/protocol.h"

#define POLL (20 * MILLISECOND)
#define LONG_WAIT (30 * SECOND)

void run_mount_clear(struct run_mount *mount)
{
    g_free(mount->mountpoint);
    scope_close(&mount->turn);
}

int run_mount_locate(struct run_mount *mount, const struct invocation *invocation, const char *run,
                     struct error *error)
{
    struct arguments *arguments = invocation->arguments;
    struct cache_config *cache = &arguments->mount.cache;
    int rc = mount_config_load(arguments, invocation->line.given, error);
    const char *archive = arguments->archive;
    if (rc < 0 || (archive && (rc = store_options_locate(&cache->store, archive, error)) < 0))
        return rc;
    if (archive && !strchr(archive, '/') && !g_file_test(archive, G_FILE_TEST_IS_DIR))
        return error_set(error, -EINVAL,
                         "for a bucket write --archive s3://%s, and for a new directory ./%s",
                         archive, archive);
    g_autoptr(mount_entry) found = mounts_find(run);
    mount->mountpoint = cache->mountpoint ? mounts_resolve(cache->mountpoint)
                        : found           ? g_strdup(found->mountpoint)
                                          : NULL;
    if (!mount->mountpoint || (!found && !archive))
        return error_set(
            error, -ENODEV,
            "%s is not in a ckptfs mount; to mount one, give --archive and --mountpoint", run);
    if (!mounts_below(run, mount->mountpoint))
        return error_set(error, -EINVAL, "%s is not inside the mountpoint %s", run,
                         mount->mountpoint);
    return 0;
}

/* The lock is the name of a socket, which ends with its holder. A lock file could be on a
 * filesystem that the nodes share. */
static int take_turn(struct run_mount *mount, bool (*interrupted)(void), struct error *error)
{
    g_autofree char *digest =
        g_compute_checksum_for_string(G_CHECKSUM_SHA256, mount->mountpoint, -1);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    g_snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "ckptfs-run-%u-%s", geteuid(),
               digest);
    auto_close int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    for (int64_t waited = 0; bind(fd, (struct sockaddr *)&address, sizeof address) < 0;
         waited += POLL) {
        if (errno != EADDRINUSE || interrupted())
            return error_system(error, errno == EADDRINUSE ? -EINTR : -errno, "cannot lock %s",
                                mount->mountpoint);
        if (waited == LONG_WAIT)
            print_warning("waiting for another `ckptfs run` to mount or unmount %s",
                          mount->mountpoint);
        clock_sleep(POLL);
    }
    mount->turn = steal_fd(&fd);
    return 0;
}

/* The daemon is a process of its own, so that its command line does not look like the trainer's. */
static int start_daemon(const struct invocation *invocation, const char *mountpoint,
                        struct error *error)
{
    g_autoptr(GPtrArray) words = g_ptr_array_new();
    g_ptr_array_add(words, "mount");
    FOR_EACH (char, setting, invocation->line.settings) {
        g_autofree char *name = g_strndup(setting + 2, strcspn(setting + 2, "="));
        const struct option_spec *option;
        if (options_find(command_mount.options, name, "", &option, NULL) == 0)
            g_ptr_array_add(words, setting);
    }
    g_autofree char *place = g_strconcat("--mountpoint=", mountpoint, NULL);
    g_ptr_array_add(words, place);
    g_ptr_array_add(words, "--foreground=false");
    g_ptr_array_add(words, NULL);
    return self_run((const char *const *)words->pdata, NULL, error);
}

/* The path of some entry below `directory` that is not a directory, or NULL. The caller frees it.
 */
static char *find_file(const char *directory)
{
    g_autoptr(GDir) listing = g_dir_open(directory, 0, NULL);
    char *found = NULL;
    for (const char *name; listing && !found && (name = g_dir_read_name(listing));) {
        g_autofree char *path = g_build_filename(directory, name, NULL);
        struct stat attributes;
        found = lstat(path, &attributes) == 0 && S_ISDIR(attributes.st_mode)
                    ? find_file(path)
                    : g_steal_pointer(&path);
    }
    return found;
}

int run_mount_open(struct run_mount *mount, const struct invocation *invocation,
                   struct error *error)
{
    int rc = take_turn(mount, child_is_unwanted, error);
    if (rc < 0)
        return rc;
    g_autoptr(mount_entry) found = mounts_find(mount->mountpoint);
    if (found && (!mounts_is_dead(found->mountpoint) || !invocation->arguments->archive))
        return 0;
    if (!found && g_mkdir_with_parents(mount->mountpoint, 0777) < 0)
        return error_system(error, -errno, "cannot create %s", mount->mountpoint);
    /* The command would start afresh, with its checkpoints hidden under the mount. */
    g_autofree char *hidden = found ? NULL : find_file(mount->mountpoint);
    if (hidden)
        return error_set(
            error, -ENOTEMPTY,
            "mounting would hide %s; move it away, and copy it into the mount to keep it", hidden);
    rc = start_daemon(invocation, mount->mountpoint, error);
    mount->mounted = rc == 0;
    return rc;
}

int run_mount_check(const struct invocation *invocation, const json_t *status, struct error *error)
{
    const char *wanted = invocation->arguments->mount.cache.store.location;
    g_autofree char *given = g_build_path("/", wanted ? wanted : "", "/", NULL);
    g_autofree char *there = g_build_path("/", field_text(status, "archive"), "/", NULL);
    if (wanted && !g_str_equal(given, there))
        return error_set(error, -EEXIST,
                         "%s is mounted already, from %s; give another --mountpoint for %s",
                         field_text(status, "mountpoint"), field_text(status, "archive"), wanted);
    const struct rules *rules = &invocation->arguments->mount.cache.rules;
    GHashTable *flags = invocation->line.given;
    if ((g_hash_table_contains(flags, "keep") && rules->keep != field_number(status, "keep")) ||
        (g_hash_table_contains(flags, "mirror-every") &&
         rules->mirror_every != field_number(status, "mirror_every")))
        print_warning("%s is mounted already, and goes on with --keep %lld --mirror-every %lld",
                      field_text(status, "mountpoint"), field_number(status, "keep"),
                      field_number(status, "mirror_every"));
    return 0;
}

bool run_mount_is_transient(const struct run_mount *mount, const json_t *status)
{
    return mount->mounted || field_flag(json_object_get(status, "tasks"), "transient");
}

int run_mount_close(struct run_mount *mount, int64_t timeout, struct error *error)
{
    int rc = mount->turn < 0 ? take_turn(mount, child_was_abandoned, error) : 0;
    if (rc < 0)
        return rc;
    /* Another task may have been the last to have its turn. */
    auto_client struct client root = {0};
    if (client_locate(&root, mount->mountpoint, FOLLOW_SYMLINK, error) < 0)
        return 0;
    json_auto_t *status = NULL;
    if ((rc = client_call(&root, "status", CONTROL_NO_TIMEOUT, &status, error)) < 0)
        return rc;
    if (field_number(json_object_get(status, "tasks"), "count") > 0 ||
        !run_mount_is_transient(mount, status))
        return 0;
    root.interrupted = child_was_abandoned;
    return unmount(&root, timeout, error);
}
