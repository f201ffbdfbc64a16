/* What every node of a job does, including rank 0: it reads the board, answers each round, and
 * sends requests to the leader. Not thread-safe. Times are on any steady clock. */
#pragma once

#include "base/clock.h"
#include "job/board.h"

/* The longest pause between two reads of the board in an active job, and between two heartbeats. */
#define JOB_PERIOD (20 * SECOND)

/* What a node has of the save that a round is about. */
enum part_status {
    PART_STATUS_EXPECTED, /* nothing whole yet, though it should have a part */
    PART_STATUS_UNSURE,   /* it will soon know */
    PART_STATUS_WRITING,
    PART_STATUS_NONE,
    PART_STATUS_LOST,
    PART_STATUS_SENDING, /* its part is submitted to this round, and unchanged in the tree */
    PART_STATUS_SENT,
    PART_STATUS_CHANGED, /* it has saved again since it submitted */
};

struct member {
    struct store *store;
    const char *run; /* borrowed */
    struct token job;
    unsigned rank;
    GHashTable *said; /* by round */
    uint64_t sent;    /* counts answers and requests, but not heartbeats */
};

void member_init(struct member *member, struct store *store, const char *run,
                 const struct token *job, unsigned rank);
void member_clear(struct member *member);

/* These block on the store. */

/* `*board` is the caller's. JOB_OVER if the job has ended, or another has taken its place. */
int member_read(struct member *member, struct board **board, struct error *error);
/* Sends the leader this node's answer, if it is new, or a heartbeat. part_deliver() uploads the
 * part itself. */
int member_answer(struct member *member, const struct notice *notice, enum part_status part_status,
                  int64_t now, struct error *error);

/* Asks for a round. The leader may ignore it, so ask again in a while. */
int member_request_round(struct member *member, const struct notice *save, struct error *error);

enum job_request {
    REQUEST_FLUSH, /* archive the newest checkpoint of each series */
    REQUEST_CLOSE, /* the same, for a node whose writers have stopped */
    REQUEST_LEAVE,
    REQUEST_COUNT,
};
extern const char *const job_request_names[REQUEST_COUNT + 1];
int member_request(struct member *member, enum job_request request, struct error *error);

/* How long to wait before reading the board again. `quiet` is the time since the last activity. The
 * pause is shorter while a save is `pending`, and `settle` sets its minimum. */
int64_t member_pause(bool pending, int64_t quiet, int64_t settle);
