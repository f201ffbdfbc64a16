#include "fs/control/protocol.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "base/clock.h"
#include "base/path.h"
#include "base/scope.h"
#include "base/token.h"

static int open_socket(const char *directory, bool listening)
{
    auto_close int parent = or_errno(open(directory, O_PATH | O_DIRECTORY | O_CLOEXEC));
    if (parent < 0)
        return parent;
    auto_close int fd = or_errno(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return fd;

    /* A socket address holds only 107 bytes, so name the directory by its descriptor. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    g_snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/" CONTROL_SOCKET,
               parent);
    if (!listening)
        return connect(fd, (struct sockaddr *)&address, sizeof address) < 0 ? -errno
                                                                            : steal_fd(&fd);

    /* The caller has locked the cache, so a socket that is there belongs to a dead daemon. */
    (void)unlinkat(parent, CONTROL_SOCKET, 0);
    if (fchmod(fd, 0600) < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) < 0 ||
        listen(fd, SOMAXCONN) < 0)
        return -errno;
    return steal_fd(&fd);
}

int control_listen(const char *directory)
{
    return open_socket(directory, true);
}

int control_connect(const char *directory)
{
    return open_socket(directory, false);
}

static struct sockaddr_un guest_address(const char *invitation)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    g_snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.*s",
               (int)strcspn(invitation, " "), invitation);
    return address;
}

int control_listen_for_guests(char **invitation)
{
    struct token name = token_new(), secret = token_new();
    g_autofree char *text = g_strdup_printf("ckptfs-%s %s %u", name.text, secret.text, geteuid());
    struct sockaddr_un address = guest_address(text);
    auto_close int fd = or_errno(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return fd;
    if (bind(fd, (struct sockaddr *)&address, sizeof address) < 0 || listen(fd, SOMAXCONN) < 0)
        return -errno;
    *invitation = g_steal_pointer(&text);
    return steal_fd(&fd);
}

int control_connect_as_guest(const char *invitation)
{
    struct sockaddr_un address = guest_address(invitation);
    auto_close int fd = or_errno(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return fd;
    struct ucred peer;
    if (connect(fd, (struct sockaddr *)&address, sizeof address) < 0 ||
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) < 0)
        return -errno;
    /* In another network namespace, anyone could have taken the address. */
    g_autofree char *owner = g_strdup_printf(" %u", peer.uid);
    if (!g_str_has_suffix(invitation, owner))
        return -ECONNREFUSED;
    int rc = control_send(fd, json_pack("{ss}", "invitation", invitation));
    return rc < 0 && rc != -EPIPE ? rc : steal_fd(&fd);
}

int control_send(int fd, json_t *message)
{
    g_autofree char *text = json_dumps(message, JSON_COMPACT);
    json_decref(message);
    if (!text)
        return -EILSEQ;
    size_t length = strlen(text);
    text[length++] = '\n';
    for (size_t done = 0; done < length;) {
        ssize_t sent = send(fd, text + done, length - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR)
            return -errno;
        done += (size_t)MAX(sent, 0);
    }
    return 0;
}

static int await_input(int fd, int64_t deadline)
{
    int ready;
    do {
        struct timespec left = clock_to_timespec(MAX(deadline - clock_steady(), 0));
        ready = or_errno(ppoll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1,
                               deadline == CONTROL_NO_TIMEOUT ? NULL : &left, NULL));
    } while (ready == -EINTR);
    return ready == 0 ? -ETIMEDOUT : MIN(ready, 0);
}

/* Peeks first, so that what follows the line stays in the socket. */
static int read_line(int fd, size_t limit, int64_t deadline, GString *line)
{
    char chunk[16384];
    for (const char *end = NULL; !end;) {
        int rc = await_input(fd, deadline);
        if (rc < 0)
            return rc;
        ssize_t length = recv(fd, chunk, sizeof chunk, MSG_PEEK);
        if (length <= 0)
            return -ECONNRESET;
        end = memchr(chunk, '\n', (size_t)length);
        length = recv(fd, chunk, (size_t)(end ? end + 1 - chunk : length), MSG_WAITALL);
        if (length <= 0)
            return -ECONNRESET;
        if (g_string_append_len(line, chunk, length)->len > limit)
            return -EMSGSIZE;
    }
    return 0;
}

int control_receive(int fd, size_t limit, int64_t deadline, json_t **message)
{
    g_autoptr(GString) line = g_string_new(NULL);
    int rc = read_line(fd, limit, deadline, line);
    if (rc < 0)
        return rc;
    json_auto_t *parsed = json_loadb(line->str, line->len, 0, NULL);
    if (!json_is_object(parsed))
        return -EPROTO;
    *message = json_incref(parsed);
    return 0;
}

int control_request(int fd, const struct control_request *request, struct error *error)
{
    /* JSON cannot carry a file name that is not UTF-8. */
    g_autofree char *escaped = g_uri_escape_string(request->path, "/", false);
    json_t *timeout =
        request->timeout == CONTROL_NO_TIMEOUT ? NULL : json_integer(request->timeout);
    int rc =
        control_send(fd, json_pack("{si ss ss so* sb sO*}", "version", CONTROL_VERSION, "command",
                                   request->command, "path", escaped, "timeout", timeout,
                                   "progress", request->progress, "options", request->options));
    /* A daemon that has hung up may have sent a reason, so let the caller read the reply. */
    return rc < 0 && rc != -EPIPE ? error_system(error, rc, "cannot talk to the daemon") : 0;
}

int control_read_request(json_t *message, struct control_request *request, struct error *error)
{
    const char *escaped;
    json_int_t timeout = CONTROL_NO_TIMEOUT;
    int progress = false;
    if (json_integer_value(json_object_get(message, "version")) != CONTROL_VERSION)
        return error_set(error, -EPROTO,
                         "this mount is served by ckptfs " CKPTFS_VERSION
                         ", which speaks another protocol; use that version's command");
    if (json_unpack(message, "{ss ss s?I s?b}", "command", &request->command, "path", &escaped,
                    "timeout", &timeout, "progress", &progress) < 0)
        return error_set(error, -EPROTO, "the request is malformed");
    g_autofree char *path = g_uri_unescape_string(escaped, NULL);
    if (!path || (*path && !path_is_plain(path)))
        return error_set(error, -EINVAL, "'%s' is not a path in the mount", escaped);
    request->path = g_steal_pointer(&path);
    request->timeout = timeout < 0 ? CONTROL_NO_TIMEOUT : MIN(timeout, 3650 * DAY);
    request->progress = progress;
    request->options = json_object_get(message, "options");
    return 0;
}

int control_await_reply(int fd, int64_t deadline, const struct cache_watch *watch, json_t **result,
                        struct error *error)
{
    for (;;) {
        json_auto_t *message = NULL;
        int rc = control_receive(fd, CONTROL_REPLY_LIMIT, deadline, &message);
        if (rc == -ECONNRESET)
            return error_set(error, rc, "the daemon stopped before it answered; see its log");
        if (rc < 0)
            return error_system(error, rc, "no answer from the daemon");

        const char *text;
        json_int_t done, total;
        if (json_unpack(message, "{si ss}", "code", &rc, "message", &text) == 0) {
            if (result)
                *result = json_incref(json_object_get(message, "result"));
            return rc < 0 ? error_set(error, rc, "%s", text) : 0;
        }
        if (watch && watch->warn && json_unpack(message, "{ss}", "warning", &text) == 0)
            watch->warn(watch->context, "", text);
        if (watch &&
            json_unpack(message, "{ss sI sI}", "activity", &text, "done", &done, "total", &total) ==
                0 &&
            (rc = watch->report(watch->context, &(struct cache_progress){text, (uint64_t)done,
                                                                         (uint64_t)total})) < 0)
            return error_set(error, rc, "interrupted");
    }
}
