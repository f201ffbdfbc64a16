/* Updates the tree to match the archive. These block on the store, and are not called locked. */
#pragma once

#include "cache/model/state.h"

/* `first` is true if the directory has not been filled in before. Sets `*lags` if the archive has a
 * change that the tree does not show yet, because a task was running on its unit or the disk
 * failed. */
int merge_directory(struct cache *cache, const char *directory, bool first, bool *lags,
                    struct error *error);
/* The same for the record of a deferred directory, with one request. Returns 1 if it lags. */
int merge_deferred(struct cache *cache, const char *path, struct error *error);
/* The same for one save, with one request. Returns UNIT_CHANGED if it lags. */
int merge_save(struct cache *cache, const char *directory, const char *name, struct error *error);
