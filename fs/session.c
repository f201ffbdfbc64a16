#include "fs/session.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/scope.h"
#include "fs/control/backing_fd.h"
#include "fs/loans.h"
#include "fs/mounts.h"
#include "fs/notifier.h"
#include "fs/passthrough.h"

/* A read that waits for the archive blocks a thread. MAX_BACKGROUND is below MAX_THREADS, so that
 * the kernel's background requests (read-ahead and RELEASE) never use every thread. */
#define MAX_THREADS 1000
#define IDLE_THREADS 16
#define MAX_BACKGROUND 512

#define MAX_WRITE (1 << 20)
/* To be spliced, a reply and its header must fit in a pipe, whose default limit is 1 MiB. */
#define MAX_READ 524288
#define READ_AHEAD_KB "4096"

struct session {
    struct filesystem fs;
    const char *mountpoint;
    char *device;
    struct notifier *notifier;
    pthread_t loop;
    int ended;
};

/* Receives libfuse's error messages while mounting. */
static struct error *mount_error;

G_GNUC_PRINTF(2, 0)
static void on_log(G_GNUC_UNUSED enum fuse_log_level level, const char *format, va_list args)
{
    g_autofree char *message = g_strchomp(g_strdup_vprintf(format, args));
    if (mount_error)
        error_set(mount_error, -EIO, "%s", message);
    else
        log_warning("%s", message);
}

static void set_feature(struct fuse_conn_info *connection, unsigned feature, bool on)
{
#if LIBFUSE_AT_LEAST(17)
    if (on)
        fuse_set_feature_flag(connection, feature);
    else
        fuse_unset_feature_flag(connection, feature);
#else
    connection->want &= ~feature;
    connection->want |= on ? connection->capable & feature : 0;
#endif
}

static void on_init(G_GNUC_UNUSED void *context, struct fuse_conn_info *connection)
{
    set_feature(connection, FUSE_CAP_ATOMIC_O_TRUNC, true);
    set_feature(connection, FUSE_CAP_SPLICE_WRITE, true);
    set_feature(connection, FUSE_CAP_HANDLE_KILLPRIV, false);
    /* The daemon invalidates stale pages itself, so the kernel needs no GETATTR before reads. */
    set_feature(connection, FUSE_CAP_AUTO_INVAL_DATA, false);
    connection->max_write = MAX_WRITE;
    connection->max_read = MAX_READ;
    connection->max_background = MAX_BACKGROUND;
    connection->congestion_threshold = MAX_BACKGROUND * 3 / 4;
    passthrough_negotiate(connection);
}

static struct fuse_session *new_fuse_session(struct filesystem *fs,
                                             const struct cache_config *config,
                                             const struct session_config *options)
{
    struct fuse_lowlevel_ops handlers = {.init = on_init};
    serve_names(&handlers);
    serve_attributes(&handlers);
    serve_xattrs(&handlers);
    serve_directories(&handlers);
    serve_files(&handlers);
    serve_loans(&handlers);

    g_autofree char *flags = NULL;
    g_autofree char *source = g_strconcat("fsname=", config->store.location, NULL);
    fuse_opt_add_opt(&flags, "subtype=ckptfs,default_permissions,nosuid,nodev,"
                             "max_read=" G_STRINGIFY(MAX_READ));
    fuse_opt_add_opt_escaped(&flags, source);
    if (config->read_only)
        fuse_opt_add_opt(&flags, "ro");
    if (options->allow_other)
        fuse_opt_add_opt(&flags, "allow_other");

    char *words[] = {"ckptfs", "-o", flags, NULL};
    struct fuse_args args = FUSE_ARGS_INIT(3, words);
    struct fuse_session *session = fuse_session_new(&args, &handlers, sizeof handlers, fs);
    fuse_opt_free_args(&args);
    return session;
}

static const char *mount_remedy(const struct session_config *options)
{
    if (access("/dev/fuse", R_OK | W_OK) < 0)
        return "this user needs access to /dev/fuse (in Docker: --device /dev/fuse)";
    if (geteuid() == 0)
        return "mounting needs CAP_SYS_ADMIN (in Docker: --cap-add SYS_ADMIN)";
    if (options->allow_other)
        return "without root, --allow-other needs user_allow_other in /etc/fuse.conf";
    return "without root, it needs fusermount3 (package fuse3) and a mountpoint that you own";
}

/* The first request is INIT. Serving it here settles the data path before any file is opened. */
static int serve_init(struct fuse_session *session)
{
    struct fuse_buf request = {0};
    int length = fuse_session_receive_buf(session, &request);
    if (length > 0)
        fuse_session_process_buf(session, &request);
    free(request.mem);
    return length > 0 && !fuse_session_exited(session) ? 0 : -EPROTO;
}

static int mount_filesystem(struct filesystem *fs, const struct cache_config *config,
                            const struct session_config *options, struct error *error)
{
    struct error cause = {"refused"};
    mount_error = &cause;
    fuse_set_log_func(on_log);
    fs->session = new_fuse_session(fs, config, options);
    int rc = fs->session && fuse_session_mount(fs->session, config->mountpoint) == 0 ? 0 : -EPERM;
    if (rc == 0) {
        libfuse_refuse_statx(fs->session);
        passthrough_attach(fs->session, !options->no_passthrough);
        rc = serve_init(fs->session);
        if (rc < 0)
            fuse_session_unmount(fs->session);
    }
    mount_error = NULL;
    if (rc == 0)
        return 0;
    g_clear_pointer(&fs->session, fuse_session_destroy);
    return error_set(error, rc, "cannot mount on %s (%s); %s", config->mountpoint, cause.message,
                     mount_remedy(options));
}

/* INIT can only lower read-ahead from 128 KiB. Raising it needs root, so this may fail. */
static void raise_read_ahead(const char *device)
{
    g_autofree char *path = g_strdup_printf("/sys/class/bdi/%s/read_ahead_kb", device);
    auto_close int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0 || write(fd, READ_AHEAD_KB, strlen(READ_AHEAD_KB)) < 0)
        log_info("read-ahead stays at the kernel's default: %s: %s", path, g_strerror(errno));
}

static int run_workers(struct fuse_session *session)
{
#if LIBFUSE_AT_LEAST(12)
    struct fuse_loop_config *config = fuse_loop_cfg_create();
    fuse_loop_cfg_set_max_threads(config, MAX_THREADS);
    fuse_loop_cfg_set_idle_threads(config, IDLE_THREADS);
    int rc = fuse_session_loop_mt(session, config);
    fuse_loop_cfg_destroy(config);
    return rc;
#else
    return fuse_session_loop_mt(session,
                                &(struct fuse_loop_config){.max_idle_threads = IDLE_THREADS});
#endif
}

static void *serve(void *context)
{
    struct session *session = context;
    int rc = run_workers(session->fs.session);
    if (rc < 0)
        log_warning("serving requests failed: %s", g_strerror(-rc));
    (void)eventfd_write(session->ended, 1);
    return NULL;
}

static void on_wake_up(G_GNUC_UNUSED int number)
{
}

int session_start(struct cache *cache, const struct cache_config *config,
                  const struct session_config *options, struct session **started,
                  struct error *error)
{
    auto_close int ended = or_errno(eventfd(0, EFD_CLOEXEC));
    if (ended < 0)
        return error_system(error, ended, "cannot mount on %s", config->mountpoint);
    g_autofree struct session *session = g_new0(struct session, 1);
    session->fs = (struct filesystem){
        .cache = cache, .cache_directory = config->directory, .invitation = options->invitation};
    int rc = mount_filesystem(&session->fs, config, options, error);
    if (rc < 0)
        return rc;
    /* Start threads only after mounting. Without root, libfuse forks to mount, and the child
     * allocates. If another thread held the allocator's lock at the fork, the child would hang,
     * unless the allocator is fork-safe. ASan's is not. */
    rc = cache_start(cache, error);
    if (rc < 0) {
        fuse_session_unmount(session->fs.session);
        fuse_session_destroy(session->fs.session);
        return rc;
    }

    session->mountpoint = config->mountpoint;
    session->ended = steal_fd(&ended);
    passthrough_probe(config->directory);
    g_autoptr(mount_entry) mount = mounts_find(config->mountpoint);
    if (mount) {
        session->device = g_strdup(mount->device);
        raise_read_ahead(mount->device);
    }
    nodes_init(&session->fs.nodes);
    loans_start();
    session->notifier = notifier_start(session->fs.session, &session->fs.nodes);
    cache_observe(cache, notifier_changed, session->notifier);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_wake_up}, NULL);
    if (pthread_create(&session->loop, NULL, serve, session) != 0)
        g_error("cannot start a thread");
    *started = g_steal_pointer(&session);
    return 0;
}

int session_ended_fd(const struct session *session)
{
    return session->ended;
}

void session_refresh(struct session *session, const char *path)
{
    notifier_changed(session->notifier, path, true, NULL);
    notifier_flush(session->notifier);
}

static bool is_still_mounted(const struct session *session)
{
    g_autoptr(mount_entry) mount = mounts_find(session->mountpoint);
    return mount && g_strcmp0(mount->device, session->device) == 0;
}

void session_stop(struct session *session)
{
    notifier_stop(session->notifier);
    /* After a real unmount every file has been closed, though its RELEASE may have been lost. */
    bool unmounted =
        g_poll(&(GPollFD){session->ended, G_IO_IN, 0}, 1, 0) > 0 && !is_still_mounted(session);

    /* The loop looks at its exit flag only when something wakes it. */
    fuse_session_exit(session->fs.session);
    while (pthread_tryjoin_np(session->loop, NULL) == EBUSY) {
        pthread_kill(session->loop, SIGUSR1);
        clock_sleep(5 * MILLISECOND);
    }
    fuse_session_unmount(session->fs.session);
    cache_observe(session->fs.cache, NULL, NULL);
    loans_stop();
    handles_end_all(&session->fs.nodes, unmounted);
}

void session_free(struct session *session)
{
    fuse_session_destroy(session->fs.session);
    notifier_free(session->notifier);
    nodes_clear(&session->fs.nodes);
    close(session->ended);
    g_free(session->device);
    g_free(session);
}
