/* Units, series and deferred directories in the index. */
#pragma once

#include "cache/model/series.h"

/* Not locked. Reads them all. `*fresh` tells whether the index was empty. */
int persist_load(struct cache *cache, bool *fresh, struct error *error);
/* Not locked. Restores the deferred directories, once the folders of the tree are known. */
int persist_load_deferred(struct cache *cache, struct error *error);
/* Not locked. Blocks until every change so far is durable. A failure is also reported, and the
 * caller must not go on with what depends on the index. `error` may be NULL. */
G_GNUC_WARN_UNUSED_RESULT int persist_flush(struct cache *cache, struct error *error);
/* Not locked. The same where nothing depends on it. The scheduler tries again after a failure. */
void persist_try_flush(struct cache *cache);

/* Locked. */
void persist_forget(struct cache *cache, struct unit *unit);
void persist_deferred(struct cache *cache, const char *path, bool deferred);
