/* The nodes of a job that are peers, and this node's own key. A roster is reference counted, and
 * never changes. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/token.h"
#include "peer/key.h"

/* Rank 0 has a thread for each connection, and a few connections from each node. */
#define ROSTER_MAX_NODES 2048

struct peer {
    const char *node;
    const char *address;
    const char *fingerprint;
    const char *writer; /* the id of its cache */
};

struct roster {
    unsigned nodes;
    unsigned rank; /* this node's */
    struct peer *peers;
    struct peer_key key;

    json_t *list; /* owns the strings of `peers` */
    GHashTable *by_fingerprint;
    GHashTable *by_writer;
};

/* What a node tells the others through the archive. */
json_t *peer_to_json(const struct peer *peer);

/* `list` is an untrusted array of peer_to_json(), by rank. NULL unless it is sound, and has `key`
 * at `rank`. Both are copied. */
struct roster *roster_new(json_t *list, unsigned rank, const struct peer_key *key);
struct roster *roster_ref(struct roster *roster);
/* Accepts NULL. */
void roster_unref(struct roster *roster);

/* This form has the secret key, and so is for the cache's index alone. */
json_t *roster_to_json(const struct roster *roster);
struct roster *roster_from_json(json_t *json, unsigned rank);

/* The rank that has this key, or -1. */
int roster_find(const struct roster *roster, const char *fingerprint);
bool roster_has_writer(const struct roster *roster, const struct token *writer);
/* "rank 3 (gpu-17) at 10.0.0.7:4000". The caller frees it. */
char *roster_describe(const struct roster *roster, unsigned rank);
