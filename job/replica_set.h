/* A *replica set* is one whole save of a job of peers, kept outside the archive. Each node that has
 * a part of it keeps that part, and its *partners* keep a replica. Rank 0 always counts as having
 * a part, which has the save's *outline*: all that the union has, apart from files.
 *
 * Pure. All JSON is untrusted. */
#pragma once

#include "job/board.h"

#define REPLICAS_MAX 7

/* Reference counted, and never changed. */
struct replica_set {
    struct token id;
    struct token job;
    struct notice *save;
    unsigned parts;
    int64_t saved_at; /* as part_written_at() of the union */
    int64_t made_at;  /* grows with each set of a job */
};

struct replica_set *replica_set_new(const struct replica_set *model);
struct replica_set *replica_set_ref(struct replica_set *set);
/* Accepts NULL. */
void replica_set_unref(struct replica_set *set);
typedef struct replica_set replica_set;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(replica_set, replica_set_unref)

json_t *replica_set_to_json(const struct replica_set *set);
/* NULL unless it is a set of a save in `run`. */
struct replica_set *replica_set_from_json(json_t *json, const char *run);

/* Whether they are of one series, or are generations of one unnumbered save. */
bool replica_sets_are_related(const struct replica_set *left, const struct replica_set *right);
bool replica_set_is_newer(const struct replica_set *set, const struct replica_set *than);
/* The path that stands for the save in messages. The caller frees it. */
char *replica_set_path(const struct replica_set *set);

/* Nodes form groups of one more than `replicas`, and those left over join the last group. In a
 * group, each node's part is replicated on the next nodes round the ring. */
struct placement {
    unsigned nodes;
    unsigned replicas; /* less than `nodes` */
};

/* The node that has the `nth` replica of a rank's part, counting from 1. */
unsigned placement_partner(struct placement placement, unsigned rank, unsigned nth);
/* The rank whose `nth` replica is on this node. */
unsigned placement_owner(struct placement placement, unsigned rank, unsigned nth);

/* The last mtime of its files. */
int64_t part_written_at(const struct manifest *part);
/* Equal for two parts exactly if a reader could not tell them apart. */
struct token part_fingerprint(const struct manifest *part);
/* A part, or an outline, that another node sent. NULL unless it is a save's, and every file has a
 * content. No file of it is set-user-ID or names an object. */
struct manifest *part_from_json(json_t *json);
/* The union without its files, except for one that gives the save its path. */
struct manifest *outline_of(const struct manifest *merged);
