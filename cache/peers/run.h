/* A *shared run* is a run whose nodes joined as peers, and so see one directory.
 *
 * Rank 0's tree is that directory, except for the regular files that other nodes have written.
 * Those stay in their owners' trees, and rank 0 lists them in its *registry*. Every node asks rank
 * 0 about each name, and *reports* a file when it closes it. Rank 0 makes each rename and removal
 * in its own tree and logs it as a *change*, which the other nodes then make in theirs.
 *
 * So no tree ever has another node's uncommitted files, and sealing and committing work as they do
 * without peers. Another node's file is read through a stub that has no name.
 *
 * A node that cannot reach rank 0 goes on writing, and reports later. It first lets its *lease* run
 * out, and while any lease has run out, rank 0 claims neither that a name is absent nor that a
 * listing is complete. */
#pragma once

#include "cache/model/membership.h"
#include "cache/vfs.h"
#include "peer/change_log.h"
#include "peer/client.h"
#include "peer/message.h"

#define LEASE (4 * SECOND)
/* Rank 0 answers a node that listens for news after this long, which renews its lease. */
#define LISTEN_TIME SECOND
/* How long calls wait for a node that is out of touch. After that they fail at once. */
#define PEER_PATIENCE (6 * SECOND)

/* What rank 0 last said about a path. */
struct known {
    struct peer_file *file; /* NULL if there is none */
    int failure;            /* then -ENOENT, or -EIO if that is not certain */
    int64_t asked_at;
    int64_t position; /* of this node at that time */
};

/* A path that was written here, and has yet to be reported. This node's version of it stands. */
struct written {
    bool open; /* it is not reported until it is closed */
    uint64_t serial;
    int64_t spared_at; /* the last change that would have removed it, or 0 */
};

/* How this node stands with rank 0. Times are on this node's steady clock. */
struct contact {
    struct token epoch; /* new each time rank 0's daemon starts */
    int64_t heard;      /* rank 0's clock, in its latest reply */
    int64_t heard_at;
    int64_t leased_until; /* rank 0 may count on this node until then */
    bool behind;          /* rank 0 may not know some closed file, so the lease is not renewed */
    bool busy;            /* as it last told rank 0 */
    int64_t lost_at;      /* when requests began to fail, or 0 */
    char *trouble;        /* for people: which node is out of touch; or NULL */
};

/* Reference counted. */
struct shared_run {
    /* Fixed. */
    struct cache *cache;
    char *path;
    struct token job;
    struct roster *roster;
    unsigned rank;
    struct peer_client *client;
    struct coordinator *coordinator; /* rank 0 only */
    struct replication *replication; /* NULL if the job keeps no replicas */
    struct swarm *swarm;

    atomic_bool admitted; /* rank 0 has been able to reach this node */
    atomic_bool stopping;
    _Atomic uint64_t requests_sent;
    _Atomic uint64_t requests_served;

    pthread_mutex_t reporting; /* held while a report is sent; taken before the tree's lock */

    /* Guards the rest. Only the fetcher's lock may be taken while it is held. */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    struct change_log log; /* its position changes only with the tree locked exclusively */
    GTree *known;          /* by path */
    GTree *written;        /* by path */
    GTree *replaced;       /* paths that ckptfs itself has changed, to be reported; no values */
    GTree *superseded;     /* paths at which some node has given way to another; no values */
    uint64_t serial;
    GHashTable *awaited; /* a set of the ids of this node's changes that it has not made yet */
    GHashTable *remotes; /* by content; see remote.c */
    struct contact contact;
};

struct shared_runs {
    atomic_uint count;
    atomic_uint joining;  /* how many `join` commands are running */
    pthread_mutex_t lock; /* guards the rest; taken after the cache's lock */
    pthread_cond_t wake;
    GPtrArray *all; /* references */
    GPtrArray *swarms;
    GPtrArray *services; /* see service.c */
    GPtrArray *commands; /* the run of each command that `ckptfs run` has running */
};

/* It is not yet among the cache's, and its log is not open. */
struct shared_run *run_new(struct cache *cache, const struct membership *membership);
struct shared_run *run_ref(struct shared_run *run);
/* Accepts NULL. */
void run_unref(struct shared_run *run);
typedef struct shared_run shared_run;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(shared_run, run_unref)

/* Any lock but a run's may be held for all the rest. */

/* A reference to the shared run that `path` is, or is in; or NULL. */
struct shared_run *run_find(struct cache *cache, const char *path);
/* References to those at or below `path`. */
GPtrArray *run_select(struct cache *cache, const char *path);

void run_count_commands(struct cache *cache, const char *path, int change);
bool run_has_command(struct shared_run *run);

/* For what the daemon does on its peers' behalf. It is interrupted when the run stops. */
struct cache_call run_call(struct shared_run *run);
int64_t run_position(struct shared_run *run);

/* Keeps an answer, unless one to a later question is known. Takes its own reference. */
void run_learn(struct shared_run *run, const char *path, const struct known *known);
/* False if nothing is known. The caller unrefs `known->file`. */
bool run_recall(struct shared_run *run, const char *path, struct known *known);
/* The directories above `path` that are known, the highest first. The caller unrefs the array. */
GPtrArray *run_recall_parents(struct shared_run *run, const char *path);

void run_note_written(struct shared_run *run, const char *path, bool open);
bool run_has_written(struct shared_run *run, const char *path);
/* Call after moving something in the tree. */
void run_note_moved(struct shared_run *run, const char *from, const char *to);
/* Rank 0 takes a copy of each pointer. Call this once the file has no writer, so that a late report
 * gets this node's own removed. */
void run_note_if_pointer(struct shared_run *run, const char *path);
void run_note_superseded(struct shared_run *run, const char *path);
/* For disk_host.note_replaced(). */
bool run_note_replaced(void *cache, const char *path);

/* Has the job look at the archive soon. The archive stays the authority on the job: a peer only
 * says when to look there. Takes the cache's lock. */
void run_look_at_board(struct shared_run *run);
