/* Works out the status of this node's part of a save that is on the board. Called locked. */
#pragma once

#include "cache/model/membership.h"

/* For a save that is not settled, or has just committed: has the sealer look at this node's files
 * of it sooner. */
void part_status_prepare(struct cache *cache, const struct board *board,
                         const struct notice *notice);
/* The status for a round that this node first saw `age` ago. If the node has a sealed part, this
 * also submits it. */
enum part_status part_status_of(struct cache *cache, const struct membership *membership,
                                const struct notice *notice, int64_t age);
