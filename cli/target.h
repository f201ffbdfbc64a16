/* The archive of a command that needs no daemon. The first operand is an ARCHIVE, or a path in a
 * mount. For a path, the mount is asked where its archive is. The command must take
 * OPTIONS_STORE. */
#pragma once

#include "cli/store_options.h"

struct target {
    const struct store_config *config; /* the invocation's */
    char *path;                        /* in the archive; "" for all of it */
    struct store *store;
};

void target_clear(struct target *target);
#define auto_target __attribute__((cleanup(target_clear)))

/* Both return an exit status. The first leaves `store` NULL, and needs no credentials. */
int target_locate(const struct invocation *invocation, struct target *target, struct error *error);
int target_open(const struct invocation *invocation, struct target *target, struct error *error);
