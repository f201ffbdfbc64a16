/* Simulated nodes that run the job protocol on a simulated clock. In place of a cache, each has
 * one small file for each save, whose bytes name the attempt, the step and the rank that wrote it.
 */
#pragma once

#include "job/ledger.h"
#include "job/takeover.h"
#include "tests/unit/support/memory_store.h"

#define CLUSTER_RUN "run"

struct save {
    int step;
    unsigned attempt;
    char *name;
    GArray *shards; /* unsigned: its own rank, or those whose parts it carried over */
    int64_t written_at;
    bool due;
    struct manifest *submitted;
    int64_t sent_at;
    bool delivered;
};

struct node {
    struct memory_view view;
    unsigned index;
    int64_t wakes_at;
    int64_t news_at;
    int64_t cut_off_until;

    struct roll_call *roll_call; /* while it is joining */
    struct takeover takeover;
    bool taken_over;
    char *resume;

    struct member member; /* `said` is NULL outside a job */
    struct leader *leader;
    int64_t sequence; /* of the last notice that it has seen */
    GPtrArray *saves;

    /* See partners.c. */
    struct ledger *ledger;
    struct plan *plan;
    GPtrArray *kept;
    uint64_t told;
};

struct cluster {
    struct memory memory;
    struct memory_view observer; /* never fails */
    GRand *dice;
    unsigned size;
    struct node *nodes;
    int64_t now;
    unsigned attempt;
    unsigned replicas; /* set it before the first join; with any, the nodes are peers */
    unsigned rank_0;
    uint64_t messages; /* between peers */
};

struct cluster *cluster_new(unsigned size, uint32_t seed, unsigned failure_percent);
void cluster_free(struct cluster *cluster);

void cluster_run_for(struct cluster *cluster, int64_t duration);
/* Node `rank_0` leads. Returns the step that all agree to resume from, or 0. */
int cluster_join(struct cluster *cluster, unsigned rank_0);
/* Every node starts to write its part, and takes a while over it. */
void cluster_save(struct cluster *cluster, int step, bool due);
/* Runs until no round is open, and every node has heard so. */
void cluster_settle(struct cluster *cluster);
/* The node and its disk are replaced by new ones. */
void cluster_replace(struct cluster *cluster, unsigned index);

/* The newest step that a new node would see, or 0. Fails the test unless each visible one is whole
 * and of one attempt, and nothing else shows. */
int cluster_visible(struct cluster *cluster);

/* For partners.c. */
struct save *cluster_add_save(struct node *node, int step, unsigned attempt);
struct notice *cluster_describe(const struct save *save);
struct manifest *cluster_make_part(const struct node *node, const struct save *save);
