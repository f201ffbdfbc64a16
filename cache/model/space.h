/* What a thread does when the disk refuses a write for lack of space or inodes. Not called
 * locked. */
#pragma once

#include "cache/model/state.h"

/* What a caller that found the disk full asks the scheduler to free. */
#define SPACE_WANTED_BYTES (UINT64_C(8) << 20)
#define SPACE_WANTED_INODES 64

/* Blocks while the scheduler gives up what it can. Returns whether the call that failed is worth
 * repeating. `*attempts` starts at 0, and ends the repeats when they do not help. */
bool space_await(struct cache *cache, unsigned *attempts);
