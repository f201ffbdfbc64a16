/* The mount of `ckptfs run`: the one that is there, or one that it makes and the last task removes.
 */
#pragma once

#include "cli/client.h"

struct run_mount {
    char *mountpoint;
    int turn; /* while it is held, no other task mounts, attaches or unmounts */
    bool mounted;
};

/* Finds the mountpoint from the flags, the config file or `run`. A failure is a usage error. */
int run_mount_locate(struct run_mount *mount, const struct invocation *invocation, const char *run,
                     struct error *error);
/* Takes the turn, and mounts unless a live mount is there. */
int run_mount_open(struct run_mount *mount, const struct invocation *invocation,
                   struct error *error);
/* Fails if `status` shows another archive than the one that was asked for. */
int run_mount_check(const struct invocation *invocation, const json_t *status, struct error *error);
/* Whether this task or another made the mount that `status` describes. */
bool run_mount_is_transient(const struct run_mount *mount, const json_t *status);
/* Call once this task has hung up. Unmounts if the mount is transient and has no task left. */
int run_mount_close(struct run_mount *mount, int64_t timeout, struct error *error);
void run_mount_clear(struct run_mount *mount);
