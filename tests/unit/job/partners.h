/* The simulated nodes' replicas. Rank 0 has a real ledger, and statements and plans pass through
 * their JSON. A replica takes up to 20 seconds to fetch. */
#pragma once

#include "tests/unit/job/cluster.h"

GPtrArray *partners_new_kept(void);
void partners_serve(struct cluster *cluster, struct node *node);

void partners_enrol(const struct cluster *cluster, const struct node *node,
                    struct roll_call *roll_call);
/* For rank 0, after the takeover. Returns the step to resume from. */
int partners_choose(struct node *node, int archived);
/* Once the node is a member: takes over its share of the carried saves. */
void partners_join(struct cluster *cluster, struct node *node);
void partners_leave(struct node *node);

/* The newest step that rank 0 calls safe, or 0. */
int partners_newest_safe(const struct cluster *cluster);
/* Whether the nodes have each shard of the step once, and all of one attempt. */
bool partners_have_whole(const struct cluster *cluster, int step);
