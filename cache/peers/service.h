/* Starts and stops the shared runs: their servers and their threads. A run stops by itself when its
 * job ends. None of these is called locked, unless it says so. */
#pragma once

#include "cache/peers/run.h"

struct shared_runs *shared_runs_new(void);
/* After the supervisor's thread has ended. */
void shared_runs_free(struct cache *cache);

/* Shares again the runs of the memberships that the index had. A run whose log cannot be trusted
 * stays unshared, and its peers then find this node out of touch. */
void service_resume_all(struct cache *cache);
/* The thread that looks after the shared runs. */
void *service_supervise(void *context);
/* After `cancelled` is set. */
void service_wake(struct cache *cache);

/* A listening socket for a new job on `path`, which the caller closes. If the run's last job has
 * that very address, the two share the socket. */
int service_listen(struct cache *cache, const char *path, const char *address, char **bound,
                   struct error *error);
/* Shares the run of a membership that has just begun. Takes `listener`. */
int service_start(struct cache *cache, const char *path, int listener, struct error *error);
/* Call until it returns 1, which means that every node and rank 0 can reach one another. While it
 * returns 0, `error` says which node is missing. */
int service_check_contact(struct cache *cache, const char *path, struct error *error);

/* Locked. For `status`: {address, trouble, unreported, requests_sent, requests_served,
 * received_bytes, replicas}, or NULL unless the nodes are peers. */
json_t *service_describe(struct cache *cache, const struct membership *membership);
/* Tries to reach every other node of the shared runs around `path`. Returns an array of {run, rank,
 * node, address, why}, where `why` is null for a node that answered. */
json_t *service_probe(struct cache *cache, const char *path);
