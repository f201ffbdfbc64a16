/* Where rank 0's view of a shared run meets the commits of its saves. Once a save has committed and
 * rank 0's tree shows it, the other nodes' files leave the registry. */
#pragma once

#include "cache/peers/edit.h"

extern const struct peer_hooks peer_hooks;

/* With no lock held. Moves committed files from the registry to the tree. */
void commits_sweep(struct shared_run *run);
/* The same for the saves that have `path` or lie below it. Returns whether rank 0's tree then has
 * all its committed files, so that other nodes may discard theirs, and sets `*round` to the round
 * that committed them. It is true outside a save, and false in one that has never committed. */
bool commits_absorb(struct edit *edit, const char *path, struct token *round);
/* Whether some node has yet to make a change to `path`. */
bool commits_is_changing(struct shared_run *run, const char *path);
