/* Tells the kernel of changes that it did not request. A separate thread sends the notifications,
 * because one can block on a request that is itself waiting for the tree lock. */
#pragma once

#include "cache/cache.h"
#include "fs/nodes.h"

struct notifier *notifier_start(struct fuse_session *session, struct nodes *nodes);
/* Call it while requests are still being served, or after the connection has gone. Later changes
 * update the nodes, but the kernel is not told. */
void notifier_stop(struct notifier *notifier);
void notifier_free(struct notifier *notifier);

/* Its context is the notifier. */
cache_change_observer notifier_changed;
/* Returns when the kernel has been told of every change so far, or its cached copies have
 * expired. */
void notifier_flush(struct notifier *notifier);
