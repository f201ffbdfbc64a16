/* A *round* is one attempt to commit a save of many nodes. The leader runs it:
 *   1. An intent with the round's id is added to the save's record. It hides the save's files from
 *      listings. The round cannot commit without it, so removing it ends the round for any leader.
 *   2. Each node answers in the round's folder, with a part record or with RANK.none.
 *   3. Once all have answered, each node with a part writes RANK.sure, or RANK.stale if it has
 *      saved again. If all are sure, the parts were all current at one moment, so they belong to
 *      the same save.
 *   4. When all parts are uploaded, one write replaces the intent with their union.
 *   5. The folder is emptied, and objects that were not committed are deleted.
 * Every call blocks on the store, and can be repeated after a failure. */
#pragma once

#include "job/board.h"

struct answer {
    struct record *part; /* or NULL */
    bool none;
    bool lost;
    bool sure;
    bool stale;
    char *beat;       /* the ETag of RANK.busy, which a node rewrites while it is working */
    int64_t heard_at; /* when any of this last changed */
};

struct round {
    struct token id;
    unsigned nodes;
    struct answer *answers; /* by rank */

    /* The leader's own notes. */
    bool checked;             /* its intent is known to have been in the record */
    char *incomplete;         /* why the parts are not a whole save, though all have arrived */
    bool closing;             /* it is over, and only the clean-up remains */
    enum notice_state failed; /* the notice's state after that, unless it committed */
};

struct round *round_new(const struct token *id, unsigned nodes, int64_t now);
void round_free(struct round *round);

/* The part that a node has submitted, uploaded or not; NULL if there is none. Borrowed. */
struct manifest *answer_part(const struct answer *answer);

/* Step 1, for the round that `notice->token` names. */
int round_open(struct store *store, const struct notice *notice, struct error *error);
/* Brings the answers up to date, reading only part records that changed. */
int round_tally(struct store *store, const struct notice *notice, struct round *round, int64_t now,
                struct error *error);

/* Step 4. `*save` is the version of the record that `merged` was made from, and on return the
 * latest version. The replaced generation goes to the trash, unless this job wrote it and has now
 * rewritten every path of it. -EAGAIN if the record has changed; OBJECT_GONE if an object is
 * gone. */
int round_publish(struct store *store, struct record **save, struct manifest *merged,
                  const GPtrArray *rivals, int64_t trash_expires, struct error *error);
/* Ends the round if it has not committed, then does step 5. On return `*save` is the latest version
 * of the save's record. */
int round_close(struct store *store, const struct notice *notice, struct round *round,
                struct record **save, struct error *error);
