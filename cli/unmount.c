/* The daemon drains again, for anything written between the drain and the unmount. */
#include "cli/unmount.h"

#include "base/clock.h"
#include "base/scope.h"
#include "cli/output.h"
#include "fs/control/protocol.h"

/* Retry for a while, because even a brief stat by another process makes a mount busy. */
#define BUSY_ATTEMPTS 20
#define BUSY_PAUSE (25 * MILLISECOND)
/* For the daemon to answer, to notice the unmount, and to close the cache after a timeout. */
#define GRACE (10 * SECOND)

static int refuse_busy(const char *mountpoint, struct error *error)
{
    return error_set(error, UNMOUNT_IN_USE,
                     "%s is busy, and stays mounted; stop the processes that have a file or "
                     "their working directory there (`fuser -vm %s` lists them)",
                     mountpoint, mountpoint);
}

/* Refuses a busy mount before draining. A drain shortens the quiet time, which could seal or tear a
 * save that is still being written. */
static int check_idle(const char *mountpoint, struct error *error)
{
    for (int attempt = 1; mounts_is_busy(mountpoint); attempt++) {
        if (attempt == BUSY_ATTEMPTS)
            return refuse_busy(mountpoint, error);
        clock_sleep(BUSY_PAUSE);
    }
    return 0;
}

static int detach(const char *mountpoint, struct error *error)
{
    int rc;
    for (int attempt = 1; (rc = mounts_unmount(mountpoint, false, error)) == -EBUSY; attempt++) {
        if (attempt == BUSY_ATTEMPTS)
            return refuse_busy(mountpoint, error);
        clock_sleep(BUSY_PAUSE);
    }
    return rc;
}

static int clear_dead_mount(const char *mountpoint, struct error *error)
{
    int rc = mounts_unmount(mountpoint, true, error);
    if (rc < 0)
        return rc;
    return error_set(error, -ENOTCONN,
                     "the daemon of %s had died, so the mount is cleared but nothing was "
                     "drained; mount it again with the same cache to archive what is left",
                     mountpoint);
}

static int drain(const struct client *client, int64_t timeout, struct error *error)
{
    json_auto_t *unarchived = NULL;
    int rc = client_call(client, "drain", timeout, &unarchived, error);
    if (rc == 0)
        return 0;
    print_reasons("not archived", unarchived);
    return error_prefix(error, rc, "%s stays mounted", client->mount->mountpoint);
}

static int await_exit(int fd, const char *mountpoint, int64_t deadline, struct error *error)
{
    int rc = control_await_reply(fd, clock_steady() + GRACE, NULL, NULL, error);
    if (rc == -ETIMEDOUT)
        return error_set(error, -EBUSY,
                         "%s is unmounted, but a bind mount or a container still uses the "
                         "filesystem; the daemon holds the cache until that is unmounted too",
                         mountpoint);
    json_auto_t *unarchived = NULL;
    if (rc == 0)
        rc = control_await_reply(fd, deadline, NULL, &unarchived, error);
    if (rc < 0) {
        print_reasons("not archived", unarchived);
        return error_prefix(error, rc, "%s is unmounted, but its cache may hold unarchived work",
                            mountpoint);
    }
    /* The daemon sends nothing more, so this returns when its process ends. */
    (void)control_await_reply(fd, clock_steady() + GRACE, NULL, NULL, NULL);
    return 0;
}

int unmount(const struct client *client, int64_t timeout, struct error *error)
{
    const char *mountpoint = client->mount->mountpoint;
    int64_t deadline = timeout == CONTROL_NO_TIMEOUT ? timeout : clock_steady() + timeout + GRACE;
    if (chdir("/") < 0)
        return error_system(error, -errno, "cannot leave the working directory");
    if (mounts_is_dead(mountpoint))
        return clear_dead_mount(mountpoint, error);
    auto_close int daemon = client_connect(client, error);
    if (daemon < 0)
        return daemon;

    struct control_request request = {
        .command = CONTROL_AWAIT_EXIT, .path = "", .timeout = CONTROL_NO_TIMEOUT};
    int rc = control_request(daemon, &request, error);
    if (rc == 0)
        rc = control_await_reply(daemon, clock_steady() + GRACE, NULL, NULL, error);
    if (rc == 0)
        rc = check_idle(mountpoint, error);
    if (rc == 0)
        rc = drain(client, timeout, error);
    if (rc == 0)
        rc = detach(mountpoint, error);
    return rc < 0 ? rc : await_exit(daemon, mountpoint, deadline, error);
}

static int run_unmount(struct invocation *invocation, struct error *error)
{
    auto_client struct client client = {0};
    int rc = client_locate(&client, operand(invocation, 0), FOLLOW_SYMLINK, error);
    if (rc == 0 && !g_str_equal(client.path, client.mount->subtree))
        rc = error_set(error, -EINVAL, "%s is not a mountpoint; the mount is at %s",
                       operand(invocation, 0), client.mount->mountpoint);
    return exit_status(rc < 0 ? rc : unmount(&client, invocation->arguments->timeout, error));
}

const struct command command_unmount = {
    .name = "unmount",
    .operands = {"MOUNTPOINT"},
    .summary = "finish archiving, then unmount",
    .description =
        "Archives what is due and the newest checkpoint of each series, unmounts, and returns "
        "when\n"
        "the daemon has gone. If archiving fails, it lists what is left and stays mounted.",
    .options = (const struct option_spec[]){OPTION_TIMEOUT, {0}},
    .run = run_unmount,
};
