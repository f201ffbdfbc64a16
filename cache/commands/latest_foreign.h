/* Checkpoints that another tool put in the archive. They have no manifest, so the mount shows their
 * objects as loose files and no policy applies to them, but a job can still resume from one. */
#pragma once

#include "cache/model/state.h"

/* Not locked. The path of the run's one with the highest step whose files, judged by their names,
 * are all there. The caller frees it. NULL if there is none. */
char *foreign_newest(struct cache *cache, const char *run);
