/* The daemon's side of the control socket, with a thread for each connection. */
#pragma once

#include "fs/control/protocol.h"
#include "fs/session.h"

struct control_server;

/* Listens. Clients wait until control_server_start(). The arguments must outlive the server. */
int control_server_open(struct cache *cache, const struct cache_config *config,
                        struct control_server **opened, struct error *error);
/* Listens for guests too. `*invitation` lasts as long as the server. */
int control_server_invite(struct control_server *server, const char **invitation,
                          struct error *error);
void control_server_start(struct control_server *server, struct session *session);
/* Tells those who await the daemon's exit that the mount has gone. */
void control_server_unmounted(struct control_server *server);
/* Removes the socket, ends the commands in progress and waits for them. Call cache_cancel()
 * first. */
void control_server_stop(struct control_server *server);
/* Gives those who await the exit the outcome of the last drain, and frees the server. */
void control_server_close(struct control_server *server, int code, const struct error *error,
                          json_t *result);
