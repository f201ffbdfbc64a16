/* The policy's settings for one directory. */
#pragma once

#include "cache/policy/config.h"

/* The mount's settings, overridden by those of each run that contains `directory`. The nearest run
 * wins. Needs no lock. */
struct rules rules_of(const struct cache_config *config, const char *directory);
