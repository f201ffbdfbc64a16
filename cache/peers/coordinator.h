/* Rank 0's work in a shared run: it answers every node's requests about names, its own included.
 * No lock may be held when these are called. */
#pragma once

#include "cache/peers/edit.h"

/* What rank 0 knows of another node. */
struct standing {
    int64_t leased_until;
    int64_t position; /* the last change that it is known to have made */
    bool busy;        /* it has a finished save that the board may not show */
    int64_t sent;     /* when it said so, on its own clock */
    bool running;     /* it has a command of `ckptfs run` */
};

struct coordinator {
    struct token epoch;
    GTree *registry; /* guarded by the tree's lock */

    /* Guarded by the run's lock. */
    pthread_cond_t news;
    int64_t sure_until; /* the first lease ends no sooner than this */
    int64_t announced;  /* the position of which listening nodes are told */
    int64_t announced_at;
    int64_t changed_at;
    int64_t board; /* its sequence */
    int64_t plan;  /* the serial of the plan for replicas, or 0 */
    bool flushing;
    char *refusal; /* why the job cannot start, or NULL */

    int64_t swept_at; /* only the supervisor's thread uses it */
    struct standing standings[];
};

/* A request that is being answered. */
struct question {
    struct shared_run *run;
    unsigned rank; /* who asks */
    json_t *request;
    json_t *reply;
    int64_t position; /* of that node, when it asked */
    bool sure;        /* every node has reported all its closed files */
    struct error error;
};

/* Finishes the change that the last daemon began, if there is one. */
void coordinator_start(struct shared_run *run, bool resumed);
/* Once nobody can ask any more. */
void coordinator_stop(struct shared_run *run);
/* Call it many times a second, with the sequence of the job's board. */
void coordinator_tick(struct shared_run *run, int64_t board);

/* `request` is untrusted. It blocks while a node listens, or the archive is needed. */
json_t *coordinator_answer(struct shared_run *run, unsigned rank, json_t *request);
/* For people: the nodes that are out of touch, or NULL. The caller frees it. */
char *coordinator_trouble(struct shared_run *run);

/* coordinator_read.c and coordinator_write.c answer these verbs. Each returns 0, or an errno for
 * the reply. -EAGAIN has the node ask again. */
int answer_look(struct question *question);
int answer_list(struct question *question);
int answer_make(struct question *question);
int answer_change(struct question *question);
int answer_report(struct question *question);

/* With the tree's lock. What is at `path`, in the registry or the tree. May give CACHE_RETRY. */
int coordinator_find(struct shared_run *run, struct cache_call *call, const char *path,
                     bool with_text, struct peer_file **file);
/* Makes again a change that may have been cut short. */
void coordinator_redo(struct shared_run *run, json_t *json);
