/* A job of peers *carries over* the last job's whole replica sets, instead of waiting for their
 * uploads. Each part goes to a joining node that has it, and becomes that node's own. Pure. */
#pragma once

#include "job/roll_call.h"

struct carried {
    struct replica_set *set;
    struct manifest *outline; /* these two are known only to rank 0 */
    bool due;
    GArray *parts;  /* unsigned: the parts that this node takes */
    json_t *takers; /* [[part, rank], ...] */
};

/* For rank 0, once all have enrolled. Of the sets that the last job made or carried over, and whose
 * every part is on some node: the newest of each series, and those that are due. `last` is that
 * job's board, or NULL. The caller unrefs the array. */
GPtrArray *carry_choose(const struct roll_call *roll_call, const struct board *last);

json_t *carry_to_json(const GPtrArray *carried);
/* `json` is untrusted, and may be NULL. */
GPtrArray *carry_from_json(const json_t *json, const char *run, unsigned rank);
