/* Answers a job's peers over HTTPS. A client that cannot prove that it has a key of the roster gets
 * a refusal, and nothing that it sends is read. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#include "peer/roster.h"

/* An answer that is a range of a file. */
struct peer_stream {
    uint64_t length;
    void *context;
    /* Fills the buffer from `offset` in the range. A negative errno cuts the connection. */
    int (*read)(void *context, uint64_t offset, char *buffer, size_t length);
    void (*close)(void *context);
};

/* Runs in the connection's own thread, and may block. `request` is an untrusted object. It returns
 * the reply, or fills in `stream` and returns NULL. */
typedef json_t *peer_handler(void *context, unsigned rank, json_t *request,
                             struct peer_stream *stream);

struct peer_server;

/* `listener` and `roster` are borrowed, and must outlive the server. */
int peer_server_start(int listener, const struct roster *roster, peer_handler *handler,
                      void *context, struct peer_server **server, struct error *error);
/* Returns once no handler is running. Accepts NULL. */
void peer_server_stop(struct peer_server *server);
