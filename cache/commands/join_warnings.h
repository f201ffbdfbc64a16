/* What `join` tells the user that it passed over, so that lost work never looks like a new run. */
#pragma once

#include "cache/commands/command.h"
#include "job/leader.h"
#include "job/roll_call.h"

/* Call it, not locked, once the roll call has its outcome. `leader` is the one that ended the last
 * job, or NULL. `carried` is an array of struct carried, or NULL for nodes that only read. Returns
 * whether the run has been saved to, and yet there is nothing to resume from. */
bool join_warn(struct command *command, const struct roll_call *roll_call,
               const struct leader *leader, const GPtrArray *carried);
