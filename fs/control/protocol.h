/* The control socket: how commands reach the daemon. Both sides send JSON objects, one to a line.
 *
 *   request   {version, command, path (URI-escaped), timeout (nanoseconds; optional), progress,
 *              options (an object for the command; optional)}
 *   progress  {activity, done, total}, any number of times if the request asked
 *   warning   {warning}, any number of times
 *   reply     {code (0 or a negative errno), message, result (optional)}
 *
 * CONTROL_AWAIT_EXIT gets three replies: one at once, one when the mount has gone, and one when the
 * cache is released. The last has the outcome of the last drain. The connection then stays open
 * until the process ends.
 *
 * CONTROL_BORROW and CONTROL_TASK have exchanges of their own, in backing_fd.h and tasks.h.
 *
 * With --allow-other there is a second socket, for guests (guest.h). Its address is abstract, so
 * anyone can connect. A guest first sends {invitation}, to show that it can reach the mount. */
#pragma once

#include <jansson.h>

#include "cache/commands.h"
#include "cache/vfs.h"

#define CONTROL_VERSION 1
#define CONTROL_SOCKET "control.sock"
/* Every path in the mount has this unlisted attribute. It gives the cache directory, which holds
 * the socket. */
#define CONTROL_XATTR CACHE_XATTR_PREFIX "control"
/* Likewise, if there is a socket for guests: "ADDRESS SECRET UID", the last being the daemon's. */
#define CONTROL_INVITATION_XATTR CACHE_XATTR_PREFIX "invitation"
#define CONTROL_AWAIT_EXIT "await-exit"
#define CONTROL_BORROW "borrow"
#define CONTROL_TASK "task"
#define CONTROL_NO_TIMEOUT INT64_C(-1)

#define CONTROL_REQUEST_LIMIT ((size_t)64 << 10)
#define CONTROL_REPLY_LIMIT ((size_t)256 << 20)

/* These give a descriptor or a negative errno, however long the path of `directory` is. */
int control_listen(const char *directory);
int control_connect(const char *directory);
/* The same for guests. The caller frees `*invitation`. */
int control_listen_for_guests(char **invitation);
int control_connect_as_guest(const char *invitation);

/* Takes over `message`. */
int control_send(int fd, json_t *message);
/* The next message, the caller's. -ECONNRESET at the end, -EMSGSIZE past `limit` bytes, -EPROTO if
 * it is no object, and -ETIMEDOUT at `deadline`: a clock_steady() time, or CONTROL_NO_TIMEOUT. */
int control_receive(int fd, size_t limit, int64_t deadline, json_t **message);

struct control_request {
    const char *command; /* borrowed from the message */
    char *path;          /* plain, or "" for the root; the caller's after a success */
    int64_t timeout;
    bool progress;
    json_t *options; /* borrowed, or NULL */
};

int control_read_request(json_t *message, struct control_request *request, struct error *error);

/* The client's side. `timeout` is a duration, which the daemon enforces. */
int control_request(int fd, const struct control_request *request, struct error *error);
/* Passes progress to `watch`, which may be NULL, until a reply comes, and returns its code. An
 * errno from the watch ends the wait. */
int control_await_reply(int fd, int64_t deadline, const struct cache_watch *watch, json_t **result,
                        struct error *error);
