/* How each node of a job, including rank 0, acts on the board. These are called with the jobs' lock
 * held, and without the cache's. They block on the store. */
#pragma once

#include "cache/model/membership.h"

/* Answers open rounds, updates the tree for saves that were committed or removed, and gives up this
 * node's parts of saves that rank 0 has given up. `read_at` is when the read of the board began. */
int follow_board(struct cache *cache, struct membership *membership, int64_t read_at,
                 struct error *error);

/* For a job that is over: sets aside this node's uncommitted parts. Returns whether it has
 * finished. */
bool follow_wind_up(struct cache *cache, struct membership *membership);
