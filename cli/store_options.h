/* The options that say how to reach an archive, for every command that uses one. They are parsed
 * into `arguments->mount.cache.store`. */
#pragma once

#include "cli/command.h"

option_parser option_patience;   /* int64_t, more than 0 */
option_parser option_addressing; /* as option_text */

#define STORE_ARGUMENT(field) ARGUMENT(mount.cache.store.field)

/* clang-format off */
#define OPTIONS_STORE                                                             \
    {"endpoint", "URL", option_text, STORE_ARGUMENT(endpoint), NULL,              \
     "an S3 server other than Amazon's", false},                                  \
    {"region", "REGION", option_text, STORE_ARGUMENT(region), NULL,               \
     "the bucket's region", false},                                               \
    {"profile", "NAME", option_text, STORE_ARGUMENT(profile), NULL,               \
     "a profile in the AWS config and credentials files", false},                 \
    {"addressing-style", "STYLE", option_addressing, STORE_ARGUMENT(addressing),  \
     NULL, "auto, path, or virtual for the bucket in the host name", false},      \
    {"archive-timeout", "TIME", option_patience, STORE_ARGUMENT(timeout), "60",   \
     "how long a call waits for a failing archive", false}
/* clang-format on */

/* Sets the location from an ARCHIVE operand. */
int store_options_locate(struct store_config *store, const char *archive, struct error *error);
