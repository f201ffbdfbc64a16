/* Whether another tool's save is whole, and where it stands in its series. Not called locked. */
#pragma once

#include "cache/adopt/adopt.h"
#include "cache/disk/tree.h"

/* Blocks on the archive. Puts samples of the candidate's files in `stage`, which is open. A file
 * that turns out to be cold is marked so in the manifest. */
int judge_sample(struct cache *cache, struct candidate *candidate, const struct stage *stage,
                 struct error *error);

/* Inspects the samples, and fills in the manifest and the outcome. `before` has the candidates that
 * were judged earlier, in their order. Fails only if the disk does. */
int judge_save(struct cache *cache, struct candidate *candidate, const struct stage *stage,
               const GPtrArray *before);
