/* The cache's commands that the control socket offers, and who may run each. */
#pragma once

#include "cache/commands.h"

/* The path, or the nearest directory above it that exists, must be readable. The command checks
 * the modes of what it acts on. */
#define BY_ITEM 0x100

struct control_command {
    const char *name;
    cache_command *run;
    bool only_reads;
    int guest_needs; /* the access to the path that a guest needs; 0 if guests may not run it */
};

/* cache_status(), plus the daemon's version, pid and data path. */
cache_command control_status;

/* NULL if there is none. */
const struct control_command *control_command_find(const char *name);
