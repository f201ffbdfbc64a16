/* Notices when the disk fails to store what was written through the mount.
 *
 * Linux reports a failed write-back once to each open file, and then treats the pages as clean. A
 * second fsync succeeds, and a later read may give zeros. So each written file gets a descriptor
 * that is used only to receive that report, and a file that has had one is marked as lost.
 *
 * The table has its own lock, which is taken last. Unless a comment says otherwise, the caller
 * holds neither `lock` nor mark_lock. */
#pragma once

#include "cache/disk/disk.h"

struct writeback *writeback_new(void);
void writeback_free(struct writeback *writeback);

/* Call these when a file is opened for writing, and when that open file is closed. */
int writeback_open(struct disk *disk, int fd, ino_t inode);
void writeback_close(struct disk *disk, ino_t inode);
/* Any lock may be held. */
bool writeback_has_writer(struct disk *disk, ino_t inode);
/* Stops watching the file if it has no name left, so that its space is freed at once. */
void writeback_note_unlinked(struct disk *disk, ino_t inode);

/* Blocks until the file is durable. If the sync fails, the file is marked as lost, unless its bytes
 * were already durable. Syncing a lost file always fails. */
int writeback_sync(struct disk *disk, int fd, bool data_only);
/* The failure that made the file lost, or 0. It does not wait for the disk. */
int writeback_check(struct disk *disk, ino_t inode);
/* Any lock may be held. The same, but only for a loss that the file's mark does not show yet. */
int writeback_unmarked_loss(struct disk *disk, ino_t inode);

/* Tries again to mark lost files, and stops watching files that were closed long ago. */
void writeback_sweep(struct disk *disk);
/* For a mount that is stopping: syncs every watched file. Fails if a loss could not be marked. */
int writeback_finish(struct disk *disk);
