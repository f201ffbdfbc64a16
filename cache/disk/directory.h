/* The cache's directory: its lock, its folders, and cache.json. That file holds the format version,
 * the archive that the cache is bound to, and whether the cache was closed cleanly. None of these
 * is called locked. */
#pragma once

#include "cache/disk/disk.h"

/* Locks the directory, and sets `id`, `bound` and `unclean_reboot` in `disk`. It writes no file, so
 * a mount that names the wrong archive does not bind the directory to it. */
int directory_claim(struct disk *disk, const char *archive, struct error *error);
/* Renames a damaged index to index.damaged, so that a new one can be built. */
int directory_discard_index(struct disk *disk, struct error *error);
/* Creates any missing folders, and opens the cache's descriptors. */
int directory_open(struct disk *disk, bool *new_tree, struct error *error);
/* Writes cache.json, which is durable on return. So is every earlier rename, because the
 * filesystem's journal commits in order. */
int directory_note_state(struct disk *disk, bool running, struct error *error);
/* Tries again to record that the cache is open, if that failed when it was opened. Once the threads
 * run, only the scheduler calls it. */
void directory_note_running(struct disk *disk);
