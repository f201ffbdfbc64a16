/* Which of a run's saves a job should resume from. */
#pragma once

#include "cache/model/unit.h"

struct resume_order {
    GPtrArray *units; /* references, the best first */
    char *remark;     /* for people: what to know about the choice; or NULL */
};

/* Locked. Ranks the whole saves of `run`, or if it has none, those further down. With `archived`,
 * only those that any node can read. The caller clears the result. */
struct resume_order resume_rank(struct cache *cache, const char *run, bool archived);
void resume_order_clear(struct resume_order *order);
#define auto_resume_order __attribute__((cleanup(resume_order_clear)))

/* Locked. The path to give a trainer for that save. The caller frees it. */
char *resume_path(struct cache *cache, const struct unit *unit);
