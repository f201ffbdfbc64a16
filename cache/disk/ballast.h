/* Measures the disk's free space, and keeps the ballast. All calls are thread-safe. */
#pragma once

#include "cache/disk/disk.h"

#define BALLAST_FILE "ballast"

struct disk_space {
    uint64_t total_bytes;
    uint64_t free_bytes;
    uint64_t free_inodes; /* INT64_MAX on a filesystem that does not count them */
};

struct disk_space disk_measure_space(const struct disk *disk);

/* The ballast is a little space and a few inodes that are held back, so that the index, eviction
 * and listings still work on a disk that is otherwise full. This creates it, if the disk has plenty
 * of room. */
void ballast_lay(struct disk *disk);
/* If `rc` says that the disk is full, frees the ballast. Returns whether that freed anything, so
 * that the call which failed is worth repeating. */
bool ballast_release(struct disk *disk, int rc);

struct ballast *ballast_new(void);
void ballast_free(struct ballast *ballast);
