/* A *swarm* is a job's peers as they read the archive together, so that each block is downloaded
 * once. A block has a *home* node, by hash, which only keeps the order in which nodes asked for it.
 * The first downloads it, and each later one reads it from one that asked before. So a block is
 * stored only by those who read it. If anything fails or is slow, the node goes to the archive.
 *
 * None of these is called locked, unless it says so. */
#pragma once

#include "cache/fetch/source.h"
#include "peer/server.h"

/* Reference counted. */
struct swarm;

/* Reads of archived files below `path` go through it until swarm_leave(). A swarm that only reads
 * is given `listener`, which it takes, and answers its peers itself. Otherwise `listener` is
 * negative, and its run's server calls swarm_serve(). `*joined` is set even after a failure. */
int swarm_join(struct cache *cache, const char *path, const char *id, struct roster *roster,
               int listener, struct swarm **joined, struct error *error);
/* Drops the reference that swarm_join() gave. */
void swarm_leave(struct swarm *swarm);
/* Leaves those at or below `path` that only read. */
void swarm_leave_readers(struct cache *cache, const char *path);

/* As peer_handler, for the verbs "home" and "block". */
json_t *swarm_serve(struct swarm *swarm, unsigned rank, json_t *request,
                    struct peer_stream *stream);
/* For peer_hooks. */
bool swarm_covers(struct cache *cache, const char *directory);
bool swarm_fetch(struct cache *cache, const char *directory, const char *name,
                 const struct entry *entry, const struct download *request);

/* Returns 1 if the next rank of the readers of `path` answers, or else 0 with the reason. */
int swarm_check_contact(struct cache *cache, const char *path, struct error *error);
/* Locked. Appends to `jobs` those around `path` that only read, as jobs_describe() would. */
void swarm_describe_readers(struct cache *cache, const char *path, json_t *jobs);
