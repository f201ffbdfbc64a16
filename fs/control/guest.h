/* A guest is a user who runs commands but has no access to the cache's directory. The kernel does
 * not see which files a command touches, so file modes are checked here, against the ids that the
 * socket gives. These calls block like those of cache/commands.h. */
#pragma once

#include <sys/types.h>

#include "cache/commands.h"

struct guest {
    struct cache *cache;
    uid_t uid;
    GArray *groups; /* gid_t, the primary one included */
};

/* Reads the ids of the peer of `socket`. The caller clears `guest`, even after a failure. */
int guest_identify(struct guest *guest, struct cache *cache, int socket);
void guest_clear(struct guest *guest);

/* `wanted` as for access(), perhaps with OR_OWNER. A directory must be searchable too. */
bool guest_permits(const struct guest *guest, const struct stat *attributes, int wanted);
/* Whether the guest can reach `path` and has `wanted` (R_OK, W_OK) on it: 0 or an errno. */
int guest_access(const struct guest *guest, const char *path, int wanted);
/* Whether the guest could take `path` out of its directory. */
bool guest_may_remove(const struct guest *guest, const char *path);

/* Removes from the result of a command on `path` the names that the guest could not find by listing
 * directories. Returns the code to reply with. */
int guest_censor(const struct guest *guest, const char *path, int code, json_t **result,
                 struct error *error);
/* Replaces the message of a failure with one that names no path, and returns `code`. */
int guest_censor_error(int code, struct error *error);
