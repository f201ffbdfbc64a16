/* Reconciles the index with the tree after any kind of stop. */
#pragma once

#include "cache/model/state.h"

/* Runs before any thread starts. On return, every save has been sealed or set aside, unless a
 * writer still has it open. `new_tree` means that the tree was just created, so the index may
 * describe files that it never had. */
int recovery_run(struct cache *cache, bool new_tree, struct error *error);
