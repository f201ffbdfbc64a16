/* The leader's work, which rank 0 does besides being a member: it writes the board, and runs each
 * round to its end. All of its state is in the archive, so a new leader can continue where another
 * stopped. Not thread-safe. Times are on any steady clock. */
#pragma once

#include "job/member.h"
#include "job/union.h"

/* Called from leader_step(). */
struct leader_host {
    void *context;
    /* Checks from the names of its files that the merged save is whole, and sets its layout and
     * marker. If it is not whole, returns UNION_NOT_WHOLE with the reason. `current` is the
     * manifest that it would replace, or NULL. */
    int (*judge)(void *context, const struct notice *save, struct manifest *merged,
                 const struct manifest *current, struct error *error);
    /* Called when a round has ended, with the save's record, which the host must tidy. */
    void (*closed)(void *context, const struct notice *save, const struct record *record);
    int64_t patience; /* how long to wait for a silent node before its round counts as stalled */
    int64_t trash;
    union_view *view; /* may be NULL */
};

struct leader {
    struct store *store;
    struct leader_host host;
    char *run;
    struct token identity; /* it leads for as long as the board names this as its leader */
    GPtrArray *names;      /* of the nodes, by rank; may be short */
    const bool *present;   /* borrowed; when recovering, the ranks that can still answer */

    struct board *board; /* private; NULL before the first step */
    bool changed;        /* since it was stored */
    int64_t stored_at;
    GPtrArray *reports;
    GHashTable *rounds; /* by id */

    /* When each request was last made, or 0. The host acts on them, then calls leader_flushed(). */
    int64_t requests[REQUEST_COUNT];
    bool news; /* the last step learned or changed something */
};

struct leader *leader_new(struct store *store, const char *run, const struct token *identity,
                          const GPtrArray *names, const struct leader_host *host);
/* Accepts NULL. */
void leader_free(struct leader *leader);

/* These make no request. They take effect at the next leader_step(). */

/* Reports the state of a save on rank 0: open, held, due, committed, skip or torn. While a save is
 * reported as open with a `why`, members' requests for a round on it are ignored. Returns whether
 * the next step has something to do for it. */
bool leader_report(struct leader *leader, const struct notice *save);
void leader_set_closing(struct leader *leader, bool closing);
/* Tells the members that everything due, and the newest checkpoint of each series, is archived. */
void leader_flushed(struct leader *leader);
void leader_end(struct leader *leader);

/* Blocks on the store. Makes two requests or fewer unless there is work. After a failure the next
 * step carries on. JOB_OVER once the board has another leader. */
int leader_step(struct leader *leader, int64_t now, struct error *error);
