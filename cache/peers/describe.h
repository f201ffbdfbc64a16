/* Describes this node's tree to its peers. The caller holds the tree's lock. Paths may be a peer's,
 * so no symlink is followed. */
#pragma once

#include "cache/peers/run.h"

/* lstat(). -ENOENT also if a symlink or a file is in the way. */
int describe_stat(struct shared_run *run, const char *path, struct stat *attributes);
/* -ENOENT also for a FIFO, socket or device. `with_text` adds the bytes of a small file. */
int describe_file(struct shared_run *run, const char *path, bool with_text,
                  struct peer_file **file);
/* Whether a regular file was written on this node, and is not a copy of the archive's. */
bool describe_is_own(struct shared_run *run, const struct peer_file *file);
/* Whether this tree has `file` at its path. It goes by size and mtime, which committing keeps. */
bool describe_has_committed(struct shared_run *run, const struct peer_file *file);
