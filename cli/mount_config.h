/* The config file of a mount, which `doctor` reads too. */
#pragma once

#include "cli/command.h"

option_parser option_when_full; /* enum when_full */

/* Reads `arguments->config_file`, if there is one, skipping the options in `given`. The file may
 * have the flags of `mount`, `archive`, `mountpoint`, and a [run PATH] section for each run. */
int mount_config_load(struct arguments *arguments, GHashTable *given, struct error *error);
/* Makes the runs' paths relative to the mountpoint, which must be resolved by now. */
int mount_config_place_runs(struct cache_config *config, struct error *error);
/* The default cache of a mountpoint, and the directory that holds all default caches. The caller
 * frees them. */
char *mount_default_cache(const char *mountpoint);
char *mount_default_caches(void);
