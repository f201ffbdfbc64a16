/* A table of struct peer_file by path, in which all that lies below a path can be found quickly.
 * Rank 0 keeps one of the other nodes' files. Not thread-safe. */
#pragma once

#include "peer/message.h"

struct registry_item {
    struct peer_file *file;
    int64_t pass; /* of the report that last listed it */
};

GTree *registry_new(void);
/* Borrowed, or NULL. */
struct peer_file *registry_find(GTree *registry, const char *path);
/* Takes its own reference, and replaces any file of the same path. */
void registry_put(GTree *registry, struct peer_file *file, int64_t pass);
void registry_remove(GTree *registry, const char *path);
/* Copies of the items at and below `path`, in an array of struct registry_item that the caller
 * unrefs. */
GPtrArray *registry_select(GTree *registry, const char *path);
bool registry_has_below(GTree *registry, const char *path);
/* Moves what is at and below `from`. */
void registry_move(GTree *registry, const char *from, const char *to);
