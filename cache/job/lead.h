/* Reports rank 0's saves to the job's leader. Rank 0's policy decides for the whole job. */
#pragma once

#include "cache/model/membership.h"

struct leader_host lead_host(struct cache *cache, const char *run);
/* Not locked. As leader_host.judge(), without the check that peers make. The save is compared with
 * `precedents`, to which this appends the committed ones. */
int lead_judge(struct cache *cache, const struct notice *save, struct manifest *merged,
               const struct manifest *current, GPtrArray *precedents, struct error *error);

/* Called with the jobs' lock held, and without the cache's. Returns whether the leader has
 * something to act on. */
bool lead_report(struct cache *cache, struct membership *membership);
