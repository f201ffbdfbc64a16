/* The system's table of mounts, and paths as users type them. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

struct mount_entry {
    char *mountpoint;
    char *subtree; /* the mounted path within the filesystem: "" except for a bind mount */
    char *device;  /* "MAJOR:MINOR" */
};

void mount_entry_free(struct mount_entry *entry);
typedef struct mount_entry mount_entry;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(mount_entry, mount_entry_free)

/* The absolute form of `path`, with symlinks resolved as far as it exists. The caller frees it. */
char *mounts_resolve(const char *path);
/* The part of `path` below `ancestor`. Both are absolute. Returns "" if they are equal, and NULL if
 * `path` is not below `ancestor`. */
const char *mounts_below(const char *path, const char *ancestor);

/* The ckptfs mount that holds the resolved `path`, or NULL. It sends no request to any mount. */
struct mount_entry *mounts_find(const char *path);
/* Whether the daemon of a mount has died. */
bool mounts_is_dead(const char *mountpoint);
/* Whether a process is using it. Only root can tell without unmounting; others get false. */
bool mounts_is_busy(const char *mountpoint);
/* Unmounts, through fusermount3 if need be. -EBUSY if it is in use, unless `lazy`. */
int mounts_unmount(const char *mountpoint, bool lazy, struct error *error);
