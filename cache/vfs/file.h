/* Tracks the files that are open through the mount. */
#pragma once

#include "cache/model/state.h"

/* Sets of struct cache_file. The cache's lock guards them. */
struct open_files {
    GHashTable *all;
    GHashTable *writers;
};

struct open_files *open_files_new(void);
void open_files_free(struct open_files *files);

/* Locked. Updates the paths of files that are open for writing. */
void file_note_renamed(struct cache *cache, const char *from, const char *to, bool exchange);
/* Once no thread is left to use them. */
void file_close_all(struct cache *cache);
