/* The calls of vfs.h, for paths in a shared run. */
#pragma once

#include "cache/peers/run.h"
#include "cache/vfs.h"

int shared_stat(struct shared_run *run, struct cache_call *call, const char *path,
                struct stat *attributes);
int shared_readlink(struct shared_run *run, struct cache_call *call, const char *path,
                    char **target);
int shared_opendir(struct shared_run *run, struct cache_call *call, const char *path);
int shared_rewinddir(struct shared_run *run, struct cache_call *call, const char *path);
/* With a NULL `name`, it lists the attributes. */
int shared_getxattr(struct shared_run *run, struct cache_call *call, const char *path,
                    const char *name, void *value, size_t size);

/* Makes a directory, or with a `target`, a symlink. */
int shared_make(struct shared_run *run, struct cache_call *call, const char *path, mode_t mode,
                const char *target);
/* For a removal, a rename within the run, or a change of attributes. */
int shared_change(struct shared_run *run, struct cache_call *call, struct peer_change *change);

int shared_file_open(struct shared_run *run, struct cache_call *call, const char *path, int flags,
                     mode_t mode, struct cache_file **file);
/* Makes a hard link to `from`, or if that is NULL, an empty file. */
int shared_link(struct shared_run *run, struct cache_call *call, const char *from, const char *path,
                mode_t mode);
/* Outside cache_enter(). Notes that a file has been closed. With `wait`, it also reports it. */
void shared_file_closed(struct cache_file *file, bool wait);
