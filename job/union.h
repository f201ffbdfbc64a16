/* Merges the parts of a round into one manifest. Pure. */
#pragma once

#include "job/board.h"

struct parts {
    const struct board *board;
    const struct notice *notice;
    struct manifest *const *by_rank; /* NULL for a node that wrote nothing */
    const GPtrArray *names;          /* of the nodes; may be short */
    const struct record *save;       /* the save's record now */
};

/* The caller owns `*merged`. If a node wrote different bytes to a path than a lower rank did, a
 * conflict manifest for that node is added to `rivals`. Returns UNION_NOT_WHOLE, with the reason,
 * if the parts do not make one whole save. */
int union_make(const struct parts *parts, struct manifest **merged, GPtrArray *rivals,
               struct error *error);
