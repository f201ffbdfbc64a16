/* Finds the daemon behind a path, and runs commands in it. */
#pragma once

#include <jansson.h>

#include "cli/command.h"
#include "fs/mounts.h"

struct client {
    struct mount_entry *mount;
    char *path;                /* relative to the root of the filesystem, as the daemon expects */
    json_t *options;           /* an object passed to the command, or NULL; owned by the client */
    bool (*interrupted)(void); /* polled during a call, to give -EINTR; may be NULL */
    bool quiet;                /* the daemon's warnings are not shown */
    GHashTable *warned;        /* if set, a set of the warnings so far, which are not repeated */
};

void client_clear(struct client *client);
#define auto_client __attribute__((cleanup(client_clear)))

enum final_symlink {
    FOLLOW_SYMLINK,
    KEEP_SYMLINK, /* as rm does, unless the path ends with a slash */
};

/* `path` is as the user typed it, and need not exist. */
int client_locate(struct client *client, const char *path, enum final_symlink final,
                  struct error *error);
/* The absolute form of a path that the daemon gave. The caller frees it. */
char *client_absolute(const struct client *client, const char *path);

/* A descriptor. -ENOTCONN if the daemon has died. */
int client_connect(const struct client *client, struct error *error);
/* Runs a command of the control socket, showing progress if stderr is a terminal. `*result` is the
 * caller's, and may be set on failure too. */
int client_call(const struct client *client, const char *command, int64_t timeout, json_t **result,
                struct error *error);
/* The two halves of client_call(), for a command that replies more than once. The first returns the
 * connection, which the caller closes. */
int client_send(const struct client *client, const char *command, int64_t timeout,
                struct error *error);
int client_receive(const struct client *client, int fd, int64_t timeout, json_t **result,
                   struct error *error);
/* When the invocation's timeout ends, and the time until then. Both may be CONTROL_NO_TIMEOUT. */
int64_t client_deadline(const struct invocation *invocation);
int64_t client_time_left(int64_t deadline);
/* Calls the command of the same name for each operand, also after one has failed. `*total` is the
 * caller's. It has the sums of the results' numbers, and all items of their arrays, or is NULL if
 * there was no such result. */
int client_run_each(const struct invocation *invocation, enum final_symlink final, json_t **total,
                    struct error *error);
/* Locates the invocation's first operand, and calls with its timeout. */
int client_run(const struct invocation *invocation, const char *command, enum final_symlink final,
               json_t **result, struct error *error);
