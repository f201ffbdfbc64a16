/* A directory that was removed or renamed can leave objects behind: trash that stays in place, and
 * objects that are referred to. They would make it seem to exist still. A *husk mark* tells a
 * listing to look whether it holds anything else. */
#pragma once

#include "backends/archive/record.h"

/* The caller frees it. */
char *husk_key(const char *directory);

/* These block on the store. The first marks `directory` and those above it, except for those that
 * hold `destination`, which stay in view anyway. The second unmarks those that are empty. */
int husk_mark(struct store *store, const char *directory, const char *destination,
              struct error *error);
int husk_unmark(struct store *store, const char *directory, struct error *error);
