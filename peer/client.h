/* Sends requests to a job's peers over HTTPS, and keeps connections open between them. It talks to
 * nobody but the holder of the roster's key for a rank. Thread-safe. */
#pragma once

#include <stdint.h>

#include "peer/roster.h"

/* No reply came. The request may or may not have been carried out. */
#define PEER_UNREACHABLE (-EHOSTUNREACH)

struct peer_client;

/* `roster` must outlive it. */
struct peer_client *peer_client_new(const struct roster *roster);
void peer_client_free(struct peer_client *client);
/* Fails every exchange, now and later. */
void peer_client_cancel(struct peer_client *client);
/* Closes the connections that have been idle for long. */
void peer_client_tidy(struct peer_client *client);

struct peer_exchange {
    unsigned rank;
    const json_t *request;
    int64_t patience; /* how long the peer may send nothing */

    /* For a read of `length` bytes: gets them in order and in large pieces. Its errno ends the
     * read. */
    int (*write)(void *context, size_t offset, const char *data, size_t length);
    void *context;
    size_t length;
};

/* Blocks. `*reply` is an untrusted object that the caller owns, or NULL if the range came
 * instead. */
int peer_client_send(struct peer_client *client, const struct peer_exchange *exchange,
                     json_t **reply, struct error *error);
/* Of all replies so far. */
uint64_t peer_client_received(const struct peer_client *client);
