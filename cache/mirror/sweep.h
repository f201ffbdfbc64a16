/* Frees the space of files that only held/ still has. */
#pragma once

#include "cache/model/state.h"

/* Not locked. Deletes the links of contents that are neither in the tree nor in a sealed
 * generation. */
void sweep_held(struct cache *cache);
