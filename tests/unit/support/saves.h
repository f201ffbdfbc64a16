/* What an application does to a node, through cache/vfs.h. Missing directories are made, and what
 * is written gets its mtime from the fake clock. */
#pragma once

#include "cache/vfs.h"
#include "tests/unit/support/node.h"

/* A save is a Hugging Face Trainer checkpoint of this many files. Only its weights are large enough
 * to be evicted. */
#define SAVE_FILES 5
#define WEIGHTS "model.safetensors"
#define WEIGHTS_BYTES (SMALL_FILE + 4096)
#define MARKER "trainer_state.json"

/* The weights depend on `seed` alone. */
GBytes *save_weights(unsigned seed);
/* The first writes all but the marker, the second the marker, and the third both. */
void save_begin(struct node *node, const char *path, unsigned seed);
void save_finish(struct node *node, const char *path);
void save_write(struct node *node, const char *path, unsigned seed);
/* Writes run/step-N, with N as its seed, for each N from `first` to `last`. After each, the node
 * runs for long enough to seal and mirror it. */
void save_steps(struct node *node, unsigned first, unsigned last);
/* Reads every file, which fetches it if need be, and compares it with what save_write() wrote. */
void save_check(struct node *node, const char *path, unsigned seed);

struct cache_file *app_open(struct node *node, const char *path, int flags);
void app_write(struct node *node, const char *path, const void *data, size_t length);
/* NULL if it cannot be opened or fetched. */
GBytes *app_read(struct node *node, const char *path);
bool app_exists(struct node *node, const char *path);
void app_rename(struct node *node, const char *from, const char *to);
/* Like rm -r. */
void app_remove(struct node *node, const char *path);
