#include "fs/control/server.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <poll.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/path.h"
#include "base/scope.h"
#include "fs/control/backing_fd.h"
#include "fs/control/commands.h"
#include "fs/control/guest.h"
#include "fs/control/tasks.h"

#define MAX_CONNECTIONS 1024
/* Limits, so that guests cannot use up the connections of the owner or of other guests. */
#define MAX_GUEST_CONNECTIONS 512
#define MAX_CONNECTIONS_PER_GUEST 64
/* How long a client may take to send its request, or to read any part of a message. */
#define PATIENCE_SECONDS 30
#define PROGRESS_INTERVAL (100 * MILLISECOND)

struct door {
    struct control_server *server;
    int listener;
    GThread *acceptor;
};

struct control_server {
    struct cache *cache;
    const struct cache_config *config;
    struct session *session;
    struct door owner_door;
    struct door guest_door; /* open only if there is an invitation */
    char *invitation;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t left;
    GPtrArray *connections;
    GArray *awaiting_exit; /* descriptors */
    bool unmounted;
    bool stopping;
};

struct connection {
    struct control_server *server;
    int fd;
    bool is_guest;
    struct guest caller;
    size_t passed_over; /* items that the guest's modes kept the command from */
    int64_t deadline;
    bool wants_progress;
    int64_t next_progress;
    json_t *options; /* the request's */
};

static void connection_free(struct connection *connection)
{
    guest_clear(&connection->caller);
    g_free(connection);
}
typedef struct connection Connection;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Connection, connection_free)

static void send_reply(int fd, int code, const struct error *error, json_t *result)
{
    const char *message = code == 0 ? "" : *error->message ? error->message : g_strerror(-code);
    (void)control_send(
        fd, json_pack("{si ss sO*}", "code", code, "message", message, "result", result));
}

static int report_progress(void *context, const struct cache_progress *progress)
{
    struct connection *connection = context;
    int64_t now = clock_steady();
    if (connection->deadline != CONTROL_NO_TIMEOUT && now >= connection->deadline)
        return -ETIMEDOUT;
    struct pollfd client = {.fd = connection->fd, .events = POLLRDHUP | POLLOUT};
    if (poll(&client, 1, 0) > 0 && (client.revents & ~POLLOUT))
        return -ECANCELED;

    /* Skip the report if the socket is full, so that a suspended client does not block the work. */
    if (!connection->wants_progress || now < connection->next_progress || !client.revents)
        return 0;
    connection->next_progress = now + PROGRESS_INTERVAL;
    return control_send(connection->fd, json_pack("{ss sI sI}", "activity", progress->activity,
                                                  "done", (json_int_t)progress->done, "total",
                                                  (json_int_t)progress->total));
}

static void warn(void *context, const char *path, const char *text)
{
    const struct connection *connection = context;
    g_autofree char *directory = path_parent(path);
    g_autofree char *shown = g_utf8_make_valid(text, -1);
    int rc = connection->is_guest ? guest_access(&connection->caller, path, R_OK) : 0;
    /* A save that was set aside is judged by its directory. */
    if (rc == -ENOENT)
        rc = guest_access(&connection->caller, directory, R_OK);
    if (rc == 0)
        (void)control_send(connection->fd, json_pack("{ss}", "warning", shown));
}

static bool may_use(void *connection, const struct stat *attributes, int wanted)
{
    return guest_permits(&((struct connection *)connection)->caller, attributes, wanted);
}

static bool may_remove(void *connection, const char *path)
{
    return guest_may_remove(&((struct connection *)connection)->caller, path);
}

static void note_passed_over(void *connection, size_t count)
{
    ((struct connection *)connection)->passed_over += count;
}

static struct cache_watch watch_for(struct connection *connection)
{
    static const struct cache_guest guest = {may_use, may_remove, note_passed_over};
    return (struct cache_watch){.report = report_progress,
                                .warn = warn,
                                .guest = connection->is_guest ? &guest : NULL,
                                .context = connection,
                                .options = connection->options,
                                .patient = connection->deadline != CONTROL_NO_TIMEOUT};
}

static int run_command(struct connection *connection, const struct control_command *command,
                       const char *path, json_t **result, struct error *error)
{
    const struct control_server *server = connection->server;
    struct cache_watch watch = watch_for(connection);
    int rc = command->run(server->cache, path, &watch, result, error);

    /* So that ls and du show the effect as soon as the command has returned. */
    if (!command->only_reads)
        session_refresh(server->session, path);
    return rc;
}

static int refuse_guest(struct error *error)
{
    return error_set(error, -EACCES,
                     "only root and the user who mounted it may run this command on a mount, and "
                     "only where its cache is visible");
}

static int check_guest(const struct connection *connection, const char *path, int needs,
                       struct error *error)
{
    int rc = guest_access(&connection->caller, path, needs == BY_ITEM ? R_OK : needs);
    g_autofree char *parent = path_parent(path);
    if (rc == -ENOENT && needs == BY_ITEM && *path)
        return check_guest(connection, parent, needs, error);
    return rc < 0 ? error_system(error, rc, "cannot %s %s/%s", needs & W_OK ? "write to" : "read",
                                 connection->server->config->mountpoint, path)
                  : 0;
}

static int run_for_guest(struct connection *connection, const struct control_command *command,
                         const char *path, json_t **result, struct error *error)
{
    int rc = command->guest_needs ? check_guest(connection, path, command->guest_needs, error)
                                  : refuse_guest(error);
    if (rc < 0)
        return rc;
    rc = run_command(connection, command, path, result, error);
    /* `join` is not censored, because jobs join as guests and must be told which nodes are
     * missing. */
    if (command->run == cache_join)
        return rc;
    struct cache_watch watch = watch_for(connection);
    if (rc < 0 && !cache_guest_reads_all(connection->server->cache, path, &watch))
        rc = guest_censor_error(rc, error);
    if (rc == 0 && connection->passed_over > 0)
        rc = error_set(error, -EACCES, "Permission denied for %zu of its items; the rest are done",
                       connection->passed_over);
    return guest_censor(&connection->caller, path, rc, result, error);
}

/* Sends the first two replies under the lock, so that they arrive in order. */
static int await_exit(const struct connection *connection, struct error *error)
{
    struct control_server *server = connection->server;
    int fd = or_errno(fcntl(connection->fd, F_DUPFD_CLOEXEC, 0));
    if (fd < 0)
        return error_system(error, fd, "cannot keep the connection");
    LOCK_SCOPE(&server->lock);
    g_array_append_val(server->awaiting_exit, fd);
    send_reply(fd, 0, NULL, NULL);
    if (server->unmounted)
        send_reply(fd, 0, NULL, NULL);
    return 1;
}

static int serve_task(struct connection *connection, const char *run, struct error *error)
{
    struct control_server *server = connection->server;
    struct task *task = NULL;
    int fd = connection->fd;
    int rc = connection->is_guest ? check_guest(connection, run, R_OK | W_OK, error) : 0;
    if (rc == 0)
        rc = task_attach(server->cache, run, connection->options, fd, connection->is_guest, &task,
                         error);
    if (rc < 0)
        return rc;
    send_reply(fd, 0, NULL, NULL);

    struct cache_watch watch = watch_for(connection);
    json_auto_t *joined = NULL;
    rc = task_join(task, &watch, &joined, error);
    session_refresh(server->session, run);
    send_reply(fd, rc, error, joined);
    for (json_t *message;
         control_receive(fd, CONTROL_REQUEST_LIMIT, CONTROL_NO_TIMEOUT, &message) == 0;
         json_decref(message)) {
        json_auto_t *ended = json_pack("{sb}", "last", task_end(task));
        send_reply(fd, 0, NULL, ended);
    }
    task_detach(task);
    return 1;
}

/* Returns 1 if the request needs no further reply. */
static int dispatch(struct connection *connection, json_t *message, json_t **result,
                    struct error *error)
{
    struct control_request request = {0};
    int rc = control_read_request(message, &request, error);
    if (rc < 0)
        return rc;
    const char *name = request.command;
    g_autofree char *path = request.path;
    connection->wants_progress = request.progress;
    connection->deadline =
        request.timeout == CONTROL_NO_TIMEOUT ? request.timeout : clock_steady() + request.timeout;
    if (g_str_equal(name, CONTROL_AWAIT_EXIT))
        return connection->is_guest ? refuse_guest(error) : await_exit(connection, error);
    if (g_str_equal(name, CONTROL_BORROW)) {
        loans_offer(connection->fd, connection->is_guest,
                    clock_steady() + PATIENCE_SECONDS * SECOND);
        return 1;
    }
    connection->options = request.options;
    if (g_str_equal(name, CONTROL_TASK))
        return serve_task(connection, path, error);
    const struct control_command *command = control_command_find(name);
    if (command)
        return connection->is_guest ? run_for_guest(connection, command, path, result, error)
                                    : run_command(connection, command, path, result, error);
    return error_set(error, -ENOSYS,
                     "this mount is served by ckptfs " CKPTFS_VERSION
                     ", which has no command '%s'; mount it again with a newer one",
                     name);
}

static int check_invitation(const struct connection *connection, int64_t deadline)
{
    json_auto_t *message = NULL;
    int rc = control_receive(connection->fd, CONTROL_REQUEST_LIMIT, deadline, &message);
    if (rc < 0)
        return rc;
    const json_t *shown = json_object_get(message, "invitation");
    const char *invitation = connection->server->invitation;
    size_t length = strlen(invitation);
    bool same = json_string_length(shown) == length &&
                CRYPTO_memcmp(json_string_value(shown), invitation, length) == 0;
    return same ? 0 : -EACCES;
}

static void *serve_connection(void *context)
{
    struct connection *connection = context;
    struct control_server *server = connection->server;
    json_auto_t *request = NULL;
    json_auto_t *result = NULL;
    struct error error = {0};
    int64_t deadline = clock_steady() + PATIENCE_SECONDS * SECOND;
    int rc = connection->is_guest ? check_invitation(connection, deadline) : 0;
    if (rc == 0)
        rc = control_receive(connection->fd, CONTROL_REQUEST_LIMIT, deadline, &request);
    if (rc < 0)
        error_system(&error, rc, "cannot read the request");
    else
        rc = dispatch(connection, request, &result, &error);
    if (rc <= 0)
        send_reply(connection->fd, rc, &error, result);

    LOCK_SCOPE(&server->lock);
    g_ptr_array_remove_fast(server->connections, connection);
    close(connection->fd);
    connection_free(connection);
    pthread_cond_broadcast(&server->left);
    return NULL;
}

/* Locked. */
static bool has_room(const struct control_server *server, const struct connection *arrival)
{
    unsigned guests = 0, same_user = 0;
    FOR_EACH (struct connection, connection, server->connections) {
        guests += connection->is_guest;
        same_user += connection->is_guest && connection->caller.uid == arrival->caller.uid;
    }
    return server->connections->len < MAX_CONNECTIONS &&
           (!arrival->is_guest ||
            (guests < MAX_GUEST_CONNECTIONS && same_user < MAX_CONNECTIONS_PER_GUEST));
}

static int admit(const struct door *door, int fd, struct error *error)
{
    struct control_server *server = door->server;
    g_autoptr(Connection) connection = g_new(struct connection, 1);
    *connection =
        (struct connection){.server = server, .fd = fd, .is_guest = door == &server->guest_door};
    int rc = guest_identify(&connection->caller, server->cache, fd);
    if (rc < 0)
        return error_system(error, rc, "cannot tell who is calling");
    uid_t uid = connection->caller.uid;
    if (!connection->is_guest && uid != 0 && uid != geteuid())
        return refuse_guest(error);
    struct timeval patience = {.tv_sec = PATIENCE_SECONDS};
    (void)setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);

    LOCK_SCOPE(&server->lock);
    pthread_t thread;
    if (!has_room(server, connection) ||
        pthread_create(&thread, NULL, serve_connection, connection) != 0)
        return error_set(error, -EAGAIN, "the daemon is running %u commands already; try again",
                         server->connections->len);
    pthread_detach(thread);
    g_ptr_array_add(server->connections, g_steal_pointer(&connection));
    return 0;
}

static bool is_stopping(struct control_server *server)
{
    LOCK_SCOPE(&server->lock);
    return server->stopping;
}

static void *accept_all(void *context)
{
    const struct door *door = context;
    struct control_server *server = door->server;
    while (!is_stopping(server)) {
        int fd = accept4(door->listener, NULL, NULL, SOCK_CLOEXEC);
        if (fd < 0) {
            /* The failure may be temporary, such as running out of descriptors. */
            if (!is_stopping(server))
                clock_sleep(100 * MILLISECOND);
            continue;
        }
        struct error error;
        int rc = admit(door, fd, &error);
        if (rc < 0) {
            send_reply(fd, rc, &error, NULL);
            close(fd);
        }
    }
    return NULL;
}

int control_server_open(struct cache *cache, const struct cache_config *config,
                        struct control_server **opened, struct error *error)
{
    int listener = control_listen(config->directory);
    if (listener < 0)
        return error_system(error, listener, "cannot create %s/" CONTROL_SOCKET, config->directory);
    struct control_server *server = g_new(struct control_server, 1);
    *server = (struct control_server){.cache = cache,
                                      .config = config,
                                      .owner_door = {server, listener, NULL},
                                      .connections = g_ptr_array_new(),
                                      .awaiting_exit = g_array_new(false, false, sizeof(int))};
    pthread_mutex_init(&server->lock, NULL);
    clock_condition_init(&server->left);
    *opened = server;
    return 0;
}

int control_server_invite(struct control_server *server, const char **invitation,
                          struct error *error)
{
    int listener = control_listen_for_guests(&server->invitation);
    if (listener < 0)
        return error_system(error, listener, "cannot create the socket for other users");
    server->guest_door = (struct door){server, listener, NULL};
    *invitation = server->invitation;
    return 0;
}

void control_server_start(struct control_server *server, struct session *session)
{
    server->session = session;
    server->owner_door.acceptor = g_thread_new("control", accept_all, &server->owner_door);
    if (server->invitation)
        server->guest_door.acceptor = g_thread_new("guests", accept_all, &server->guest_door);
}

void control_server_unmounted(struct control_server *server)
{
    LOCK_SCOPE(&server->lock);
    server->unmounted = true;
    for (unsigned i = 0; i < server->awaiting_exit->len; i++)
        send_reply(g_array_index(server->awaiting_exit, int, i), 0, NULL, NULL);
}

static void close_door(const struct door *door)
{
    shutdown(door->listener, SHUT_RDWR);
    if (door->acceptor)
        g_thread_join(door->acceptor);
    close(door->listener);
}

void control_server_stop(struct control_server *server)
{
    g_autofree char *path = g_build_filename(server->config->directory, CONTROL_SOCKET, NULL);
    (void)unlink(path);
    pthread_mutex_lock(&server->lock);
    server->stopping = true;
    pthread_mutex_unlock(&server->lock);
    close_door(&server->owner_door);
    if (server->invitation)
        close_door(&server->guest_door);

    /* Shutting down the read side cancels a command, but still lets its reply be sent. A guest gets
     * no reply, since it could delay the daemon's exit by reading slowly. */
    LOCK_SCOPE(&server->lock);
    FOR_EACH (struct connection, connection, server->connections)
        shutdown(connection->fd, connection->is_guest ? SHUT_RDWR : SHUT_RD);
    while (server->connections->len > 0)
        pthread_cond_wait(&server->left, &server->lock);
}

void control_server_close(struct control_server *server, int code, const struct error *error,
                          json_t *result)
{
    /* These stay open, so that the clients see the process end. */
    for (unsigned i = 0; i < server->awaiting_exit->len; i++)
        send_reply(g_array_index(server->awaiting_exit, int, i), code, error, result);
    g_array_unref(server->awaiting_exit);
    g_ptr_array_unref(server->connections);
    pthread_cond_destroy(&server->left);
    pthread_mutex_destroy(&server->lock);
    g_free(server->invitation);
    g_free(server);
}
