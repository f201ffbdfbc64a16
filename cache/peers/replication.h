/* Keeps this node's parts in line with rank 0's plan for replicas, which job/ledger.h describes.
 * One thread tells rank 0 what this node has, and another fetches its partners' parts. None of
 * these is called locked, unless it says so. */
#pragma once

#include "cache/peers/run.h"
#include "job/ledger.h"
#include "peer/server.h"

struct replication {
    /* Fixed. */
    struct placement placement;
    uint64_t bandwidth; /* 0 for no limit */
    /* For the bytes of replicas alone, because the threads that serve it get low priority. */
    struct peer_client *client;

    _Atomic uint64_t received; /* bytes of replicas */

    /* Rank 0 only. It is taken before the tree's lock. */
    pthread_mutex_t ledger_lock;
    struct ledger *ledger;
    GPtrArray *unions; /* struct judged; see replica_judge.c */

    /* Guarded by the cache's lock. */
    pthread_cond_t wake;
    struct plan *arrived; /* a plan that has yet to be acted on, or NULL */
    struct plan *plan;    /* the last that was */
    int64_t serial;       /* of the later of the two */
    bool frozen;          /* this node has enrolled for another job with what it has now */
    bool in_touch;        /* what the plan says of other nodes still holds */
    char *trouble;
};

/* NULL if the job keeps no replicas. */
struct replication *replication_new(struct shared_run *run, const struct membership *membership);
/* Accepts NULL. */
void replication_free(struct replication *replication);

/* For rank 0, when a node's daemon is one that predates replicas. It has deleted those it had. */
void replication_note_old_node(struct shared_run *run, unsigned rank);

/* The threads. They end once the run is stopping. */
void *replication_run(void *context);
void *replication_fetch(void *context);

/* Passes on the plan, which is untrusted, that rank 0 sent to a node that was listening. */
void replication_hear(struct shared_run *run, json_t *plan);
/* The serial of the last plan that has arrived. */
int64_t replication_serial(struct shared_run *run);

/* For rank 0. */
json_t *replication_plan(struct shared_run *run, unsigned rank);
struct question;
int answer_statement(struct question *question);
int answer_safety(struct question *question);
struct ledger_host replica_judge_host(struct shared_run *run);
GPtrArray *replica_judge_new_unions(void);

/* Answers a partner's request for the list of a part's files. */
json_t *replication_serve_part(struct shared_run *run, json_t *request);
/* Answers a partner's request to read, or returns an errno. */
int replication_serve(struct shared_run *run, json_t *request, struct peer_stream *stream);

/* As ledger_check(), from any node. `*refresh` starts at 0. */
int replication_check(struct shared_run *run, const char *path, int64_t *refresh,
                      struct error *error);

/* Locked. Whether some part that this node has sealed is in no set yet. */
bool replication_is_behind(struct shared_run *run);
/* Locked. While it is frozen, the node neither keeps nor drops a part. */
void replication_freeze(struct shared_run *run, bool frozen);
/* Locked. For `status`: {count, received_bytes, saves: [{path, safe, why}]}. */
json_t *replication_describe(struct shared_run *run);
