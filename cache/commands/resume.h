/* Which of a run's saves a job should resume from. */
#pragma once

#include "cache/model/unit.h"

struct resume_order {
    GPtrArray *units; /* references, the best first */
    char *remark;     /* for people: what to know about the choice; or NULL */
};

/* Locked. Ranks the whole saves of `run`, or if it has none, those further down. With `archived`,
 * only those that any node can read, and the saves of `carried`. That is an array of struct
 * carried, or NULL. Each of those gets a *stand-in*, a unit that is not in the cache and has only
 * an outline. The caller clears the result. */
struct resume_order resume_rank(struct cache *cache, const char *run, bool archived,
                                const GPtrArray *carried);
/* Locked. The saves that it ranks, oldest first, without the optimizers beside them. Rolling saves
 * count only where there are no numbered ones. The caller unrefs the array, whose units are
 * borrowed. */
GPtrArray *resume_models(struct cache *cache, const char *run);
/* Locked. */
bool resume_is_stand_in(const struct cache *cache, const struct unit *unit);
void resume_order_clear(struct resume_order *order);
#define auto_resume_order __attribute__((cleanup(resume_order_clear)))

/* Locked. The path to give a trainer for that save. The caller frees it. */
char *resume_path(struct cache *cache, const struct unit *unit);
