/* Rank 0 alone changes in the archive what has been committed. So where a change touches another
 * node's copy of that, the copy leaves the node's tree, as if it had never been fetched. */
#pragma once

#include "cache/peers/edit.h"

/* Discards the units that have `path` or lie below it, if they are nothing but copies. */
int copies_discard(struct edit *edit, const char *path);
/* The same for the run's orphans. Their records may be gone, and then no listing would heal them.
 */
int copies_discard_orphans(struct edit *edit);
/* For the saves at or below `path`, which are about to be renamed: removes their copies of
 * committed files, and leaves this node's new ones. */
int copies_strip(struct edit *edit, const char *path);
