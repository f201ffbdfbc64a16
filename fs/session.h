/* One FUSE mount of a cache, and the threads that serve it. */
#pragma once

#include "cache/cache.h"

struct session_config {
    bool allow_other;
    bool no_passthrough;
    const char *invitation; /* the value of CONTROL_INVITATION_XATTR, or NULL */
};

struct session;

/* Mounts, starts the cache, and starts serving. The caller must be the only thread. `cache`,
 * `config` and the invitation must outlive the session. Uses SIGUSR1. */
int session_start(struct cache *cache, const struct cache_config *config,
                  const struct session_config *options, struct session **started,
                  struct error *error);
/* Becomes readable when the filesystem has been unmounted. */
int session_ended_fd(const struct session *session);

/* Makes the kernel read the attributes under `path` again, and waits until it has heard of every
 * change so far. */
void session_refresh(struct session *session, const char *path);

/* Stops serving, unmounts if that is still to do, and closes the files that it had open. */
void session_stop(struct session *session);
void session_free(struct session *session);
