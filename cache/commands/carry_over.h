/* This node's share in carrying saves over from the last job, as job/carry.h chose them. `carried`
 * is an array of struct carried. None is called locked. */
#pragma once

#include "cache/commands/command.h"
#include "job/carry.h"

/* Has the last job's parts of those saves leave the tree without being set aside. */
void carry_over_claim(struct cache *cache, const char *run, const GPtrArray *carried);
/* For rank 0, once the run has been listed: takes out those that the archive has by now. */
void carry_over_prune(struct cache *cache, GPtrArray *carried);
/* Puts this node's parts in its tree, as sealed parts of the job that is about to begin, or in
 * a job of one node as whole saves. They are due, and durable on return. The run's other replicas
 * are released. Call it before the node is a member, or it could say that it has no part. */
int carry_over_install(struct cache *cache, const struct roll_call *roll_call,
                       const GPtrArray *carried, struct error *error);
