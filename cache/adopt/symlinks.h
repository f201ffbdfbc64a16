/* The symlinks of a directory archive, which a mount does not show. They often mark the best
 * checkpoint, so adoption must not lose what they say. */
#pragma once

#include "cache/adopt/adopt.h"

/* Not locked; blocks on the archive. Looks in the candidates' directories, and in those above
 * them. A symlink beside the checkpoint that it names becomes one of its pointers. Any other that
 * leads into a checkpoint pins it. */
int symlinks_apply(struct store *store, const GPtrArray *candidates, struct error *error);
