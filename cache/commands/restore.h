#pragma once

#include "cache/model/state.h"

/* Not locked. If something under `path` is known to be cold, STORE_COLD with a message that names
 * the newest such thing and the remedy. Else 0. */
int restore_suggest(struct cache *cache, const char *path, struct error *error);
