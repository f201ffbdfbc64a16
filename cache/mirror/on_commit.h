/* Runs the user's command for each save that this node commits, one at a time and in order. */
#pragma once

#include "cache/model/unit.h"

/* Locked. */
void hook_note_commit(struct cache *cache, const struct unit *unit);
/* A command that is running when the cache closes is left to finish. */
void *hook_run(void *context);
