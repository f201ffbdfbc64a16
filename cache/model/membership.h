/* A membership is this node's membership of a job of many nodes, for one run. It lasts, through
 * restarts, from `join` until another job takes the run over or a member unmounts. Meanwhile each
 * save under the run is only a part, which the job's protocol (job/) commits together with the
 * rest. Once the job is over, parts that were not committed are set aside.
 *
 * job/thread.c does the work. The cache's lock guards the fields unless noted. */
#pragma once

#include "cache/model/unit.h"
#include "job/leader.h"
#include "peer/roster.h"

#define JOIN_ADVICE "if other nodes write the rest of it, run `ckptfs join` on each before training"

#define MEMBERSHIP_PREFIX "job/"

struct membership {
    /* Fixed, and kept in the index. */
    char *run;
    char *id; /* the job's name in Slurm or torchrun */
    struct token job;
    unsigned rank;
    unsigned nodes;
    GPtrArray *names;      /* of the nodes; empty except on rank 0 */
    struct roster *roster; /* NULL unless the nodes are peers */
    unsigned replicas;
    uint64_t peer_bandwidth;

    GHashTable *series_keys; /* kept in the index: a set of the series keys of saves that this node
                                had parts in */
    GHashTable *watched; /* references to the saves that have changed, until they are dealt with */
    struct board *board; /* as last read, or NULL */
    char *failure_message; /* of the last look at the archive, or NULL */
    bool over;
    bool left;       /* a `join` has ended it, and so knows which of its saves are carried over */
    bool peers_busy; /* on rank 0: some peer has a save that the board does not show yet */
    int64_t flushing_at;   /* when rank 0 was last known to be archiving the newest saves */
    uint64_t answers;      /* counts what this node has put in the archive for rank 0 */
    GHashTable *discarded; /* by a save's key, the id of its manifest or round that a peer changed
                              or removed */

    /* On the steady clock. */
    int64_t read_at;   /* when the last look that succeeded began */
    int64_t failed_at; /* the same for one that failed */
    int64_t heard_at;  /* when the board last changed at all */
    int64_t news_at;   /* when something happened, here or on the board */
    int64_t waited_at; /* when a command last waited for this membership */
    int64_t wanted_at; /* a look that began before this is too old for some command */

    /* A command's request that rank 0 archive each series' newest. */
    enum job_request request;
    int64_t request_began;   /* 0 for none */
    int64_t request_sent_at; /* 0 until it has been sent */
    int64_t request_flushes; /* the board's count by then */
    int64_t flushed_for;     /* `request_began` of the last one that was met */
    bool closed;             /* that was a REQUEST_CLOSE, and nothing has been written since */

    /* Guarded by the jobs' lock. */
    struct member member;
    unsigned setbacks;
    struct leader *leader; /* rank 0 only, until the next job takes over */
    GHashTable *notices;   /* for each save on the board, what has been done about its notice */
    int64_t trimmed;       /* the board's, when the run was last listed for it */
};

/* Not locked. The caller frees it. */
char *membership_index_key(const struct membership *membership);

/* The rest are called locked, and what they return is borrowed. */

/* Puts it in the index, where it is durable after the next flush. */
void membership_remember(struct cache *cache, const struct membership *membership);
/* The membership that a save in `directory` would be a part for, or NULL. */
struct membership *membership_covering(const struct cache *cache, const char *directory);
/* The same, but a save that was begun in a job stays with that job. */
struct membership *membership_of(const struct cache *cache, const struct unit *unit);
/* Whether the directory is under a job in which this node is not rank 0. */
bool membership_follows(const struct cache *cache, const char *directory);

/* The membership whose nodes share `directory` as peers, or NULL. */
struct membership *membership_sharing(const struct cache *cache, const char *directory);

/* After this the unit removes nothing from the archive, and if it is a save in a shared run, its
 * generation is not fetched again. */
void membership_disown(struct cache *cache, struct unit *unit);

/* Whether this node has a finished save that rank 0 may not know of. */
bool membership_is_busy(const struct cache *cache, const struct membership *membership);

/* The unit was written to, or with `written` false, changed in some other way. */
void membership_note_change(struct cache *cache, struct unit *unit, bool written);
/* Notes that this node takes part in saves like this one, so that it never says it has no part. */
void membership_note_series_key(struct cache *cache, const struct unit *unit);
/* Notes that this node had a part of this very save, and so can never say that it has none. */
void membership_note_lost_part(struct cache *cache, const struct unit *unit);
bool membership_has_lost_part(const struct membership *membership, const struct notice *save);
