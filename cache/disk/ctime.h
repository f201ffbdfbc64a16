/* Hides the changes of ctime that ckptfs's own bookkeeping causes, such as marking or linking a
 * file. Otherwise tar and backup tools would think that the file had changed. No system call can
 * set a ctime, so the earlier one is kept in memory. Any lock may be held. */
#pragma once

#include "cache/disk/disk.h"
#include "cache/disk/mark.h"

struct ctimes *ctimes_new(void);
void ctimes_free(struct ctimes *ctimes);

/* Sets the ctime that the user should see. Call mark_apply() on `attributes` first. */
void ctime_apply(struct disk *disk, const struct mark *mark, struct stat *attributes);
/* For a file that has been deleted. */
void ctime_forget(struct disk *disk, ino_t inode);

struct ctime_scope {
    struct disk *disk;
    int fd;
    ino_t inode;
};

/* Makes the file behind `fd` show the ctime in `shown` until ctime_end(), and after that until the
 * user changes the file. With a NULL `shown`, it keeps the ctime that it shows now. Does nothing if
 * `fd` is negative. */
struct ctime_scope ctime_begin(struct disk *disk, int fd, const struct stat *shown);
void ctime_end(const struct ctime_scope *scope);

/* Calls ctime_begin() now, and ctime_end() at the end of the enclosing block. `fd` must stay open
 * until then. */
#define CTIME_SCOPE(disk, fd, shown)                                                           \
    __attribute__((cleanup(ctime_end), unused)) struct ctime_scope G_PASTE(ctime_, __LINE__) = \
        ctime_begin(disk, fd, shown)
