/* To start: check the directories, fork, open the cache, listen, mount, and tell the parent.
 *
 * To stop after an unmount: drain. To stop after a signal: drain while still mounted, so that a
 * save in progress can finish, then unmount, and drain again for anything written in between. A
 * drain gives up when it makes no progress for the archive's timeout, or at a second signal.
 * Whatever is not archived stays in the cache for the next mount. */
#include "fs/daemon.h"

#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/scope.h"
#include "fs/control/server.h"
#include "fs/control/tasks.h"
#include "fs/metrics_server.h"
#include "fs/mounts.h"
#include "fs/passthrough.h"
#include "fs/service.h"

struct daemon {
    const struct daemon_config *config;
    struct cache *cache;
    struct control_server *server;
    struct session *session;
    struct MHD_Daemon *metrics;
    int parent; /* a pipe that takes the outcome of starting; -1 in the foreground */
};

struct outcome {
    int code;
    struct error error;
};

static atomic_int signals_received;
static int signalled_fd = -1;

static int check_mountpoint(const char *mountpoint, struct error *error)
{
    for (;;) {
        g_autoptr(mount_entry) mount = mounts_find(mountpoint);
        if (!mount || !g_str_equal(mount->mountpoint, mountpoint))
            break;
        if (!mounts_is_dead(mountpoint))
            return error_set(error, -EBUSY,
                             "%s is mounted already; see `ckptfs status %s`, or unmount it first",
                             mountpoint, mountpoint);
        int rc = mounts_unmount(mountpoint, true, error);
        if (rc < 0)
            return error_prefix(error, rc, "cannot clear the dead mount");
    }

    struct stat attributes;
    int rc = or_errno(stat(mountpoint, &attributes));
    if (rc == -ENOENT)
        return error_set(error, rc, "the mountpoint %s does not exist; create it with mkdir -p",
                         mountpoint);
    if (rc < 0)
        return error_system(error, rc, "cannot use the mountpoint %s", mountpoint);
    if (!S_ISDIR(attributes.st_mode))
        return error_set(error, -ENOTDIR, "the mountpoint %s is not a directory; name an empty one",
                         mountpoint);
    return 0;
}

/* If one of these were inside another, the daemon could deadlock on its own mount or archive its
 * own cache. */
static int check_nesting(const struct cache_config *config, struct error *error)
{
    const struct {
        const char *role;
        const char *path;
    } places[] = {{"mountpoint", config->mountpoint},
                  {"cache", config->directory},
                  {"archive", config->store.location}};
    for (size_t inner = 0; inner < G_N_ELEMENTS(places); inner++) {
        for (size_t outer = 0; outer < G_N_ELEMENTS(places); outer++) {
            const char *rest = mounts_below(places[inner].path, places[outer].path);
            if (inner != outer && rest)
                return error_set(error, -EINVAL,
                                 "the %s %s is %s the %s %s; give each a separate directory",
                                 places[inner].role, places[inner].path, *rest ? "inside" : "also",
                                 places[outer].role, places[outer].path);
        }
    }
    return 0;
}

static void prepare_process(void)
{
    umask(0);
    (void)signal(SIGIO, SIG_IGN);
    (void)signal(SIGPIPE, SIG_IGN);
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        (void)setrlimit(RLIMIT_NOFILE, &files);
    }
}

static void on_signal(G_GNUC_UNUSED int number)
{
    int saved = errno;
    signals_received++;
    (void)eventfd_write(signalled_fd, 1);
    errno = saved;
}

static int catch_signals(struct error *error)
{
    signalled_fd = or_errno(eventfd(0, EFD_CLOEXEC));
    if (signalled_fd < 0)
        return error_system(error, signalled_fd, "cannot catch signals");
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) /* it is ignored under nohup, and in the background */
        sigaction(SIGHUP, &action, NULL);
    return 0;
}

static void copy_output(int from, int to)
{
    char text[4096];
    ssize_t length;
    for (off_t at = 0; (length = pread(from, text, sizeof text, at)) > 0; at += length) {
        if (write(to, text, (size_t)length) < 0)
            return;
    }
}

/* The log cannot be opened until the directory is locked and known to be a cache. Until then stderr
 * is a file in memory, which this copies to the log. */
static int move_stderr_to_log(const char *directory, struct error *error)
{
    g_autofree char *path = g_build_filename(directory, DAEMON_LOG, NULL);
    auto_close int log =
        or_errno(open(path, O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
    if (log < 0)
        return error_system(error, log, "cannot open the log %s", path);
    auto_close int early = dup(STDERR_FILENO);
    dup2(log, STDERR_FILENO);
    copy_output(early, log);
    return 0;
}

static int start(struct daemon *daemon, struct error *error)
{
    const struct cache_config *config = &daemon->config->cache;
    prepare_process();
    const char *address = daemon->config->metrics;
    auto_close int listener = address ? metrics_listen(address, error) : -1;
    int rc = address && listener < 0 ? listener : cache_open(config, &daemon->cache, error);
    if (rc < 0)
        return rc;
    if (daemon->parent >= 0)
        rc = move_stderr_to_log(config->directory, error);
    if (rc == 0 && chdir("/") < 0)
        rc = error_system(error, -errno, "cannot leave the working directory");
    if (rc == 0)
        rc = catch_signals(error);
    if (rc == 0)
        rc = control_server_open(daemon->cache, config, &daemon->server, error);
    struct session_config options = daemon->config->session;
    if (rc == 0 && options.allow_other)
        rc = control_server_invite(daemon->server, &options.invitation, error);
    if (rc == 0)
        rc = session_start(daemon->cache, config, &options, &daemon->session, error);
    if (rc < 0)
        return rc;
    control_server_start(daemon->server, daemon->session);
    if (address &&
        metrics_server_start(steal_fd(&listener), daemon->cache, &daemon->metrics, error) < 0)
        log_warning("%s", error->message);
    service_notify("READY=1\nMAINPID=%d", getpid());
    log_info("ckptfs " CKPTFS_VERSION " mounted %s on %s; data path: %s (%s)",
             config->store.location, config->mountpoint,
             passthrough_in_use() ? "passthrough" : "ordinary", passthrough_reason());
    return 0;
}

static void finish(struct daemon *daemon, struct outcome *outcome, json_t *unarchived)
{
    if (!daemon->cache)
        return;
    metrics_server_stop(daemon->metrics);
    cache_cancel(daemon->cache);
    if (daemon->server)
        control_server_stop(daemon->server);
    struct outcome closed = {0};
    closed.code = cache_close(daemon->cache, &closed.error);
    if (closed.code < 0)
        log_warning("%s", closed.error.message);
    if (outcome->code == 0)
        *outcome = closed;
    if (daemon->session)
        session_free(daemon->session);
    if (daemon->server)
        control_server_close(daemon->server, outcome->code, &outcome->error, unarchived);
}

struct drain {
    int64_t patience;
    int64_t deadline;
    uint64_t done;
    uint64_t total;
};

static int watch_drain(void *context, const struct cache_progress *progress)
{
    struct drain *drain = context;
    if (signals_received > 1)
        return -ECANCELED;
    if (progress->done != drain->done || progress->total != drain->total) {
        drain->done = progress->done;
        drain->total = progress->total;
        drain->deadline = clock_steady() + drain->patience;
        service_notify("EXTEND_TIMEOUT_USEC=%" G_GINT64_FORMAT, 2 * drain->patience / 1000);
    }
    return clock_steady() > drain->deadline ? -ETIMEDOUT : 0;
}

static void drain_cache(const struct daemon *daemon, struct outcome *outcome, json_t **unarchived)
{
    int64_t patience = daemon->config->cache.store.timeout;
    struct drain drain = {.patience = patience, .deadline = clock_steady() + patience};
    struct cache_watch watch = {.report = watch_drain, .context = &drain};
    g_clear_pointer(unarchived, json_decref);
    outcome->code = cache_drain(daemon->cache, "", &watch, unarchived, &outcome->error);
}

static void log_unarchived(const json_t *unarchived)
{
    size_t index;
    json_t *item;
    json_array_foreach (unarchived, index, item) {
        const char *path, *why;
        if (json_unpack(item, "{ss ss}", "path", &path, "why", &why) == 0)
            log_warning("not archived: %s: %s", path, why);
    }
}

/* A scheduler signals all the processes of a job at once, and the trainer may then save once more.
 */
static bool leave_to_tasks(void)
{
    eventfd_t count;
    if (!tasks_own_mount() || eventfd_read(signalled_fd, &count) < 0)
        return false;
    signals_received = 0;
    log_info("ignored a signal to stop: `ckptfs run` unmounts once its command has ended");
    return true;
}

static void serve_until_stopped(const struct daemon *daemon, struct outcome *outcome,
                                json_t **unarchived)
{
    struct pollfd events[] = {{.fd = session_ended_fd(daemon->session), .events = POLLIN},
                              {.fd = signalled_fd, .events = POLLIN}};
    while (poll(events, G_N_ELEMENTS(events), -1) < 0 || (!events[0].revents && leave_to_tasks()))
        continue;
    service_notify("STOPPING=1");
    if (!events[0].revents) {
        log_info("stopping: archiving what is due; a second signal gives up");
        drain_cache(daemon, outcome, unarchived);
    }
    session_stop(daemon->session);
    control_server_unmounted(daemon->server);
    log_info("unmounted %s", daemon->config->cache.mountpoint);
    if (outcome->code == 0)
        drain_cache(daemon, outcome, unarchived);
    if (outcome->code < 0)
        log_unarchived(*unarchived);
    else
        cache_leave_jobs(daemon->cache);
}

static int live(const struct daemon_config *config, int parent, struct error *error)
{
    struct daemon daemon = {.config = config, .parent = parent};
    struct outcome outcome = {0};
    json_auto_t *unarchived = NULL;
    outcome.code = start(&daemon, &outcome.error);
    bool started = outcome.code == 0;
    if (!started)
        finish(&daemon, &outcome, NULL);
    if (parent >= 0) {
        /* Detach only now, so that Ctrl-C during the start also stops the child. */
        setsid();
        if (write(parent, &outcome, sizeof outcome) < 0)
            log_warning("the mount command has gone: %s", g_strerror(errno));
        close(parent);
    }
    if (started) {
        serve_until_stopped(&daemon, &outcome, &unarchived);
        finish(&daemon, &outcome, unarchived);
    }
    *error = outcome.error;
    return outcome.code;
}

/* closefrom() needs glibc 2.34. */
static void close_from(int first)
{
    long last = 0;
    {
        g_autoptr(GDir) listing = g_dir_open("/proc/self/fd", 0, NULL);
        for (const char *name; listing && (name = g_dir_read_name(listing));)
            last = MAX(last, strtol(name, NULL, 10));
    }
    for (int fd = first; fd <= last; fd++)
        close(fd);
}

/* Closes all inherited descriptors. An inherited pipe would make a shell wait until the daemon
 * exits. */
static int become_child(int output, int parent)
{
    const int kept = STDERR_FILENO + 1;
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    dup2(null, STDIN_FILENO);
    dup2(null, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    dup2(parent, kept);
    fcntl(kept, F_SETFD, FD_CLOEXEC);
    close_from(kept + 1);
    (void)signal(SIGHUP, SIG_IGN);
    return kept;
}

static int await_child(pid_t child, int answer, int output, struct error *error)
{
    struct outcome outcome;
    if (read(answer, &outcome, sizeof outcome) != sizeof outcome) {
        copy_output(output, STDERR_FILENO);
        outcome.code = error_set(&outcome.error, -ECHILD,
                                 "the daemon died while starting; --foreground shows its log");
    }
    if (outcome.code < 0)
        waitpid(child, NULL, 0);
    *error = outcome.error;
    return outcome.code;
}

static int run_in_background(const struct daemon_config *config, struct error *error)
{
    int ends[2];
    auto_close int output = memfd_create("ckptfs-log", MFD_CLOEXEC);
    if (output < 0 || pipe2(ends, O_CLOEXEC) < 0)
        return error_system(error, -errno, "cannot start the daemon");
    pid_t child = or_errno(fork());
    if (child == 0)
        return live(config, become_child(steal_fd(&output), ends[1]), error);
    close(ends[1]);
    auto_close int answer = ends[0];
    if (child < 0)
        return error_system(error, child, "cannot start the daemon");
    return await_child(child, answer, output, error);
}

int daemon_run(const struct daemon_config *config, struct error *error)
{
    /* Otherwise glibc raises both limits to the largest buffer that has been freed, and each of our
     * many threads can then keep that much. */
    mallopt(M_MMAP_THRESHOLD, 2 << 20);
    mallopt(M_TRIM_THRESHOLD, 4 << 20);
    int rc = check_nesting(&config->cache, error);
    if (rc == 0)
        rc = check_mountpoint(config->cache.mountpoint, error);
    if (rc < 0)
        return rc;
    return config->foreground ? live(config, -1, error) : run_in_background(config, error);
}
