/* A view is a read-only directory at the root that shows the tree in another arrangement. It is not
 * stored on the disk, and a listing of the root does not show it. To add a view, add a row to the
 * table in view.c. */
#pragma once

#include "cache/vfs.h"

/* Each function gets the path below the view's own name, and runs inside cache_enter(). */
struct view {
    const char *name;
    /* The path in the tree that `path` stands for. It points into `path`. */
    const char *(*target)(const char *path);
    /* These may return CACHE_RETRY. */
    int (*stat)(struct cache_call *call, const char *path, struct stat *attributes);
    /* Calls view_add_entry() for each entry, "." and ".." included. */
    int (*list)(struct cache_call *call, const char *path, GByteArray *entries);
    /* NULL if a file is simply its target. */
    int (*open)(struct cache_call *call, const char *path, struct exported **file);
};

extern const struct view tiers_view, weights_view;

void view_add_entry(GByteArray *entries, const char *name, ino_t inode, mode_t mode);

/* As in vfs.h, for paths of which cache_is_view() is true. */
int view_stat(struct cache_call *call, const char *path, struct stat *attributes);
int view_opendir(struct cache_call *call, const char *path);
/* Leaves `*file` NULL for a path that stands for a file of the tree, in a view or not. */
int view_open(struct cache_call *call, const char *path, struct exported **file);
/* A descriptor like that, of a directory with these entries, or with none if NULL. */
int view_open_entries(const GByteArray *entries);
/* Makes `fd` stand for `listing`, which it takes, and which may be an errno. */
int view_replace(int fd, int listing);
/* cache_readdir() on a descriptor from view_opendir(). */
int view_readdir(int fd, off_t offset, void *entries, size_t size);
