/* The roll call that starts a job. Rank 0 announces an attempt, each node enrols for it, and rank 0
 * publishes the checkpoint to resume from. The run's previous job is left alone until all have
 * enrolled. Not thread-safe. The calls that take an error block on the store, and can be
 * repeated. */
#pragma once

#include "job/statement.h"

struct enrolment {
    struct token attempt; /* empty until the node has seen rank 0's call */
    struct token writer;  /* the id of its cache */
    char *node;
    unsigned nodes;
    json_t *peer; /* for a node that joins as a peer, its address and key; or NULL */
    bool ready;   /* it has archived the saves that it made outside a job */

    /* Its place in the run's previous job, if it had one. */
    struct token past_job;
    unsigned past_rank;
    GPtrArray *past_saves; /* notices of its parts: due if the policy wants them, else held. The
                              token is that of the newest replica set that has the part. */
    struct statement *replicas; /* its holdings, of any job on the run */
    bool predates_replicas;     /* its ckptfs is too old to keep or carry any */

    char *etag;
};

void enrolment_clear(struct enrolment *enrolment);

struct roll_call {
    struct store *store;
    const char *run; /* these two are borrowed */
    const char *id;  /* the job's name, as given to `join` */
    unsigned rank;
    bool reading;         /* the nodes only read, so the run's job is left alone */
    struct enrolment own; /* the caller fills in all but `attempt`, and later sets `ready` */

    bool enrolled;
    bool enrolled_ready;
    bool complete;           /* all have enrolled */
    json_int_t called_nodes; /* the number of nodes that rank 0 expects, if it differs */
    char *call_etag;
    struct enrolment *roll; /* rank 0 only: by rank */
    char *old_ranks;        /* rank 0 only: names the peers that predate replicas, or NULL */
    char *resume;           /* the outcome: a path, or NULL for a new run */
    json_t *peers;          /* and if the nodes are peers, each one's `peer`, by rank */
    unsigned replicas;      /* how many of each part the peers keep */
    json_t *carried;        /* as carry_to_json(), or NULL */
};

void roll_call_clear(struct roll_call *roll_call);

/* For rank 0: returns 1 once all nodes have enrolled. With `all_ready`, they must also be ready. */
int roll_call_lead(struct roll_call *roll_call, bool all_ready, struct error *error);
/* For rank 0: replaces the previous job's board with this job's, and publishes the outcome. */
int roll_call_conclude(struct roll_call *roll_call, struct error *error);
/* For the other ranks: returns 1 once rank 0 has published the outcome. `own.attempt` is then the
 * job's id. -ECONNABORTED if rank 0 gave up, or another node has this rank. */
int roll_call_attend(struct roll_call *roll_call, struct error *error);

/* Withdraws from the roll call, ignoring failures of the store. Rank 0 tells the others `why`. */
void roll_call_abandon(struct roll_call *roll_call, const char *why);
/* The ranks that have not enrolled, as text that the caller frees. NULL if all have, or if the
 * listing fails. */
char *roll_call_missing(struct roll_call *roll_call);
/* For rank 0: the nodes' names, by rank. The caller unrefs them. */
GPtrArray *roll_call_names(const struct roll_call *roll_call);
