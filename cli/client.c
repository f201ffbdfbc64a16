#include "cli/client.h"

#include <limits.h>
#include <stdio.h>
#include <sys/xattr.h>

#include "base/clock.h"
#include "base/path.h"
#include "base/scope.h"
#include "cache/vfs.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "fs/control/protocol.h"

/* The daemon enforces the timeout, and can then say what is left. The client waits this much
 * longer, in case the daemon is stuck. */
#define TIMEOUT_GRACE (5 * SECOND)

void client_clear(struct client *client)
{
    g_clear_pointer(&client->mount, mount_entry_free);
    g_clear_pointer(&client->path, g_free);
    g_clear_pointer(&client->options, json_decref);
    g_clear_pointer(&client->warned, g_hash_table_unref);
}

static char *resolve(const char *path, enum final_symlink final)
{
    if (final == FOLLOW_SYMLINK || g_str_has_suffix(path, "/"))
        return mounts_resolve(path);
    g_autofree char *parent = g_path_get_dirname(path);
    g_autofree char *directory = mounts_resolve(parent);
    return g_canonicalize_filename(path_name(path), directory);
}

int client_locate(struct client *client, const char *path, enum final_symlink final,
                  struct error *error)
{
    g_autofree char *resolved = resolve(path, final);
    client->mount = mounts_find(resolved);
    if (!client->mount) {
        error_set(error, -ENODEV,
                  "%s is not in a ckptfs mount; `findmnt -t fuse.ckptfs` lists them", resolved);
        return -ENODEV;
    }
    client->path =
        path_join(client->mount->subtree, mounts_below(resolved, client->mount->mountpoint));
    /* A directory in a view shows only part of the real one, but a command would act on all of
     * it. */
    if (cache_is_view(client->path)) {
        g_autofree char *real = client_absolute(client, cache_view_target(client->path));
        return error_set(error, -EINVAL, "%s is only a view; commands take %s", resolved, real);
    }
    return 0;
}

char *client_absolute(const struct client *client, const char *path)
{
    const char *subtree = client->mount->subtree;
    const char *rest = path_within(path, subtree) ? path + strlen(subtree) : path;
    return g_build_filename(client->mount->mountpoint, rest, NULL);
}

/* -ENODATA if the mount accepts no guests. The path is tried too, because a guest may be able to
 * read it but not the mount's root. */
static int connect_as_guest(const struct client *client)
{
    g_autofree char *path = client_absolute(client, client->path);
    char invitation[128] = "";
    size_t room = sizeof invitation - 1;
    if (getxattr(client->mount->mountpoint, CONTROL_INVITATION_XATTR, invitation, room) < 0 &&
        getxattr(path, CONTROL_INVITATION_XATTR, invitation, room) < 0)
        return -ENODATA;
    return control_connect_as_guest(invitation);
}

int client_connect(const struct client *client, struct error *error)
{
    const char *mountpoint = client->mount->mountpoint;
    char directory[PATH_MAX] = "";
    int rc = or_errno(getxattr(mountpoint, CONTROL_XATTR, directory, sizeof directory - 1));
    if (rc == -ENOTCONN || rc == -ECONNABORTED)
        return error_set(
            error, -ENOTCONN,
            "the daemon of %s has died; repeat the `ckptfs mount` command, which resumes its work",
            mountpoint);
    if (rc >= 0)
        rc = control_connect(directory);
    int as_guest = rc < 0 ? connect_as_guest(client) : -ENODATA;
    if (as_guest >= 0)
        return as_guest;
    if (as_guest != -ENODATA)
        return error_system(error, as_guest,
                            "cannot reach the daemon of %s from outside its network namespace",
                            mountpoint);
    if (rc == -EACCES)
        return error_set(error, rc,
                         "%s belongs to another user; run this as the one who mounted it",
                         mountpoint);
    if (rc < 0)
        return error_set(error, rc,
                         "cannot reach the daemon of %s at %s/" CONTROL_SOCKET
                         " (%s); run this where that directory is visible",
                         mountpoint, directory, g_strerror(-rc));
    return rc;
}

struct listener {
    const struct client *client;
    struct progress progress;
};

static void show_warning(void *context, const char *path G_GNUC_UNUSED, const char *text)
{
    struct listener *listener = context;
    GHashTable *warned = listener->client->warned;
    if (listener->client->quiet || (warned && !g_hash_table_add(warned, g_strdup(text))))
        return;
    progress_end(&listener->progress);
    print_warning("%s", text);
}

static int show_progress(void *context, const struct cache_progress *report)
{
    struct listener *listener = context;
    if (listener->client->interrupted && listener->client->interrupted())
        return -EINTR;
    return isatty(STDERR_FILENO) ? progress_show(&listener->progress, report) : 0;
}

int client_send(const struct client *client, const char *command, int64_t timeout,
                struct error *error)
{
    auto_close int fd = client_connect(client, error);
    if (fd < 0)
        return fd;
    struct control_request request = {.command = command,
                                      .path = client->path,
                                      .timeout = timeout,
                                      .progress = client->interrupted || isatty(STDERR_FILENO),
                                      .options = client->options};
    int rc = control_request(fd, &request, error);
    return rc < 0 ? rc : steal_fd(&fd);
}

int client_receive(const struct client *client, int fd, int64_t timeout, json_t **result,
                   struct error *error)
{
    int64_t deadline =
        timeout == CONTROL_NO_TIMEOUT ? timeout : clock_steady() + timeout + TIMEOUT_GRACE;
    struct listener listener = {.client = client};
    struct cache_watch watch = {
        .report = show_progress, .warn = show_warning, .context = &listener};
    int rc = control_await_reply(fd, deadline, &watch, result, error);
    progress_end(&listener.progress);
    return rc;
}

int client_call(const struct client *client, const char *command, int64_t timeout, json_t **result,
                struct error *error)
{
    auto_close int fd = client_send(client, command, timeout, error);
    return fd < 0 ? fd : client_receive(client, fd, timeout, result, error);
}

int client_run(const struct invocation *invocation, const char *command, enum final_symlink final,
               json_t **result, struct error *error)
{
    auto_client struct client client = {0};
    int rc = client_locate(&client, operand(invocation, 0), final, error);
    return rc < 0 ? rc
                  : client_call(&client, command, invocation->arguments->timeout, result, error);
}

int64_t client_deadline(const struct invocation *invocation)
{
    int64_t timeout = invocation->arguments->timeout;
    return timeout == CONTROL_NO_TIMEOUT ? timeout : clock_steady() + timeout;
}

int64_t client_time_left(int64_t deadline)
{
    return deadline == CONTROL_NO_TIMEOUT ? deadline : MAX(deadline - clock_steady(), 0);
}

static void add_result(json_t **total, json_t *result)
{
    const char *key;
    json_t *value;
    json_object_foreach (result, key, value) {
        *total = *total ?: json_object();
        json_t *sum = json_object_get(*total, key);
        if (!sum)
            json_object_set(*total, key, value);
        else if (json_array_extend(sum, value) < 0)
            json_integer_set(sum, json_integer_value(sum) + json_integer_value(value));
    }
}

int client_run_each(const struct invocation *invocation, enum final_symlink final, json_t **total,
                    struct error *error)
{
    int64_t deadline = client_deadline(invocation);
    unsigned count = invocation->line.operands->len;
    unsigned failures = 0;
    int rc = 0;
    for (unsigned i = 0; i < count; i++) {
        auto_client struct client client = {0};
        json_auto_t *result = NULL;
        rc = client_locate(&client, operand(invocation, i), final, error)
                 ?: client_call(&client, invocation->command->name, client_time_left(deadline),
                                &result, error);
        add_result(total, result);
        if (rc == 0)
            continue;
        failures++;
        print_reasons("not archived", result);
        if ((count > 1 || rc == -EACCES) && !strstr(error->message, operand(invocation, i)))
            error_prefix(error, rc, "%s", operand(invocation, i));
        if (count > 1)
            print_failure(error->message);
    }
    return count > 1 && failures > 0
               ? error_set(error, -EIO, "%u of the %u paths failed", failures, count)
               : rc;
}
