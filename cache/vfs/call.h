/* What the calls of vfs.h have in common. All but the first two run inside cache_enter(). */
#pragma once

#include "cache/fetch/fetch.h"
#include "cache/vfs.h"

/* Longer paths would not fit in an object's key beside the archive's prefix. */
#define CALL_MAX_PATH 800

struct fetch_patience call_patience(struct cache_call *call);

/* The errno that the application gets when a fetch or a listing gave `rc`. It is never ENOENT. */
int call_errno(int rc);

/* Returns CACHE_RETRY, to have `prepare` run first with no lock held. */
int call_defer(struct cache_call *call, int (*prepare)(struct cache_call *, const char *),
               const char *path);
/* The same, but the call is not repeated: what `complete` returns is its result. */
int call_hand_over(struct cache_call *call, int (*complete)(struct cache_call *, const char *),
                   const char *argument);
/* The first needs the tree to have all the directory's entries, and the second needs it to show
 * whether `path` exists. Each returns 0 if it does, and CACHE_RETRY if a listing is needed. */
int call_need_filled(struct cache_call *call, const char *directory);
int call_need_parent(struct cache_call *call, const char *path);

/* On a read-only mount, gives CACHE_RETRY once if another node may have replaced `path` since its
 * directory was listed. */
int call_need_fresh(struct cache_call *call, const char *path, bool opening);

/* Gives CACHE_RETRY if `path`, or with `deep` something below it, may be in another tool's save, to
 * have that adopted first. Calls that write do not ask, because a save never waits for the
 * archive. */
int call_need_adopted(struct cache_call *call, const char *path, bool deep);

/* Refuses a new name that cannot be archived. */
int call_check_name(const char *path);
/* Both that and call_need_parent(), for a path that is about to be created. */
int call_may_create(struct cache_call *call, const char *path);
/* Makes the caller the owner of a new entry, and tells the sealer. */
void call_created(struct cache_call *call, const char *path);
/* Only tells the sealer, for a new name of something that exists. */
void call_wrote(struct cache_call *call, const char *path);

/* Whether `path` was dropped, and the caller is a process that saved it. See model/dropped.h. */
bool call_sees_dropped(struct cache_call *call, const char *path, struct stat *attributes);
