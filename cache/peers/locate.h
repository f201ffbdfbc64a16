/* Finds where a path of a shared run is, for a call on the mount. */
#pragma once

#include "cache/peers/run.h"
#include "cache/vfs.h"

/* The name is only that of a dropped save, which the local call deals with. */
#define LOCATE_DROPPED 1

/* Inside cache_enter(). Sets `*remote`, which the caller unrefs, unless this node's tree has the
 * right version. Returns CACHE_RETRY if rank 0 must be asked. */
int locate(struct shared_run *run, struct cache_call *call, const char *path,
           struct peer_file **remote);
/* Blocks. Returns a descriptor for cache_readdir(). */
int locate_list(struct cache_call *call, const char *path);
/* Keeps the file that a reply of rank 0 describes. */
void locate_learn(struct shared_run *run, const char *path, json_t *reply, int64_t asked_at);
/* Unlike any in this node's tree. */
ino_t locate_inode(unsigned rank, uint64_t inode);
