/* Merges the parts of a round into one manifest. */
#pragma once

#include "job/board.h"

/* What peers see of a save's file. */
enum sight {
    SIGHT_UNKNOWN, /* the nodes are not peers, or the save is being changed */
    SIGHT_SHOWN,
    SIGHT_GONE,
};
/* For a file that is shown, it also gives the rank whose version that is. */
typedef enum sight union_view(void *context, const char *directory, const char *path,
                              unsigned *owner);

struct parts {
    const struct board *board;
    const struct notice *notice;
    struct manifest *const *by_rank; /* NULL for a node that wrote nothing */
    const GPtrArray *names;          /* of the nodes; may be short */
    const struct record *save;       /* the save's record now */
    /* If not NULL, it decides which of the last generation's files stay. */
    union_view *view;
    void *context;
};

/* The caller owns `*merged`. If nodes wrote different bytes to one path, a conflict
 * manifest for each that lost is added to `rivals`. Returns UNION_NOT_WHOLE, with the reason,
 * if the parts do not make one whole save. */
int union_make(const struct parts *parts, struct manifest **merged, GPtrArray *rivals,
               struct error *error);
