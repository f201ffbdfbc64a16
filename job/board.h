/* The *board* is the message in which a job's leader, rank 0, publishes the state of each save.
 * Only the leader writes it, and every write is conditional. So when a new leader takes the board
 * over, the old leader's next write fails.
 *
 * Boards are reference counted, and never changed once shared. */
#pragma once

#include "job/message.h"

/* Error codes of this protocol. */
#define UNION_NOT_WHOLE (-ENODATA) /* the parts do not make one whole save */
#define JOB_OVER (-ESTALE)         /* it has ended, or its board has another leader */

enum notice_state {
    NOTICE_OPEN,      /* rank 0 is writing it, or cannot tell that it is finished */
    NOTICE_HELD,      /* not due: everyone keeps their part */
    NOTICE_DUE,       /* a round is open: everyone answers it, and uploads their part */
    NOTICE_CONFIRM,   /* all have answered: owners say whether their part is still current */
    NOTICE_COMMITTED, /* the save's record has it */
    NOTICE_SKIP,      /* rank 0 has dropped or removed it */
    NOTICE_TORN,      /* it can never be whole */
};

struct notice {
    /* The save. */
    char *directory;
    char *name;
    char *series; /* NULL for an unnumbered save */
    int64_t step;
    int64_t order;
    GPtrArray *covers; /* the names of its members on the node that reported it */
    char *series_key;  /* equal for saves that the same set of nodes writes */
    bool marked;       /* that node has a marker file, so every writer has finished */

    enum notice_state state;
    struct token token; /* the id of its round, or once committed, of its manifest */
    char *why;          /* for people: what its round is waiting for */
    bool stalled;       /* the round is not expected to finish soon */
    int64_t sequence;   /* of the board, when its state last changed */
};

enum board_state {
    BOARD_RUNNING,
    BOARD_RECOVERING, /* the next job is finishing what it can */
    BOARD_ENDED,
};

struct board {
    char *run;
    struct token job;    /* new for each attempt, even with the same job name */
    struct token leader; /* the job, or the one that is recovering it */
    unsigned nodes;
    enum board_state state;
    bool closing;     /* the writers have stopped, so a missing part will never come */
    int64_t sequence; /* counts changes */
    int64_t trimmed;  /* the highest sequence of any notice that was removed */
    int64_t flushes;  /* counts completed flush and close requests */
    GPtrArray *notices;
    GPtrArray *carried; /* the ids of the replica sets that the job took over from the one before */
    char *etag;
};

static inline bool notice_has_round(const struct notice *notice)
{
    return notice->state == NOTICE_DUE || notice->state == NOTICE_CONFIRM;
}

static inline bool notice_is_settled(const struct notice *notice)
{
    return notice->state >= NOTICE_COMMITTED;
}

static inline enum manifest_kind notice_kind(const struct notice *notice)
{
    return notice->series ? KIND_CHECKPOINT : KIND_UNNUMBERED;
}

struct notice *notice_copy(const struct notice *notice);
/* Accepts NULL. */
void notice_free(struct notice *notice);
GPtrArray *notice_array_new(void);
bool notice_is_of(const struct notice *notice, const char *directory, const char *name);
/* The path that stands for the save in messages. The caller frees it. */
char *notice_path(const struct notice *notice);
/* Borrowed, or NULL. */
struct notice *notice_find(const GPtrArray *notices, const char *directory, const char *name);
/* Whether `later` is a checkpoint of the same series that was saved after `notice`. */
bool notice_precedes(const struct notice *notice, const struct notice *later);
/* Whether the board has a later checkpoint of the same series that is committed. Unless `committed`
 * is set, one that is not settled yet counts too. */
bool board_supersedes(const struct board *board, const struct notice *notice, bool committed);

json_t *notice_to_json(const struct notice *notice);
/* `json` is untrusted. NULL unless it is a notice of a save in `run`. */
struct notice *notice_from_json(json_t *json, const char *run);

struct board *board_new(const char *run, const struct token *job, unsigned nodes);
struct board *board_copy(const struct board *board);
/* Accepts NULL. */
void board_unref(struct board *board);

static inline void board_release(struct board *const *board)
{
    board_unref(*board);
}
#define auto_board __attribute__((cleanup(board_release)))

bool board_has_round(const struct board *board);

/* The caller frees it. */
char *board_key(const char *run);
/* `json` is untrusted. NULL unless it is a board of `run`. */
struct board *board_from_json(json_t *json, const char *run);
/* These block on the store. -ENOENT if the run has never had a job. */
int board_load(struct store *store, const char *run, struct board **board, struct error *error);
/* Increments the sequence and stores the board. -ESTALE if the stored board no longer has its
 * `etag`. */
int board_store(struct store *store, struct board *board, struct error *error);
