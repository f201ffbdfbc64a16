/* Reports rank 0's saves to the job's leader. Rank 0's policy decides for the whole job. */
#pragma once

#include "cache/model/membership.h"

struct leader_host lead_host(struct cache *cache, const char *run);

/* Called with the jobs' lock held, and without the cache's. Returns whether the leader has
 * something to act on. */
bool lead_report(struct cache *cache, struct membership *membership);
