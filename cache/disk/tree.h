/* Reading the tree into manifests, and building it from them. Nothing here touches a unit. */
#pragma once

#include "backends/archive/manifest.h"
#include "cache/disk/disk.h"
#include "cache/disk/mark.h"

/* A save may be this deep and hold this many entries. */
#define TREE_MAX_DEPTH 64
#define TREE_MAX_ENTRIES 100000
#define TREE_LIMITS                                                            \
    "a save may hold " G_STRINGIFY(TREE_MAX_ENTRIES) " entries, " G_STRINGIFY( \
        TREE_MAX_DEPTH) " levels deep"

/* The attributes that the user should see, and the mark. `mark` may be NULL. */
int tree_stat(struct disk *disk, const char *path, struct stat *attributes, struct mark *mark);
uint64_t tree_local_bytes(const struct mark *mark, const struct stat *attributes);

/* What the marks of the entries say. */
struct tree_marks {
    GHashTable *stubs;        /* the entries that are stubs */
    const struct entry *lost; /* one that the disk failed to store, or NULL */
    int failure;              /* the errno of that failure */
};

/* Appends the entry `name` of `directory` to `entries`, and with `deep` everything below it. A
 * file's content comes from its mark, if it has one. `marks` may be NULL. Sockets, FIFOs and
 * devices are left out. Returns -E2BIG past the limits above. */
int tree_describe(struct disk *disk, const char *directory, const char *name, bool deep,
                  GPtrArray *entries, struct tree_marks *marks);

struct usage {
    uint64_t bytes;
    uint64_t local_bytes;
    uint64_t allocated_bytes; /* less than local_bytes in a sparse file */
    uint64_t files;
    uint64_t stubs;
};

/* Adds the files at or below `top`/`path` to `usage`. `top` is a folder of the cache, such as
 * "tree". */
void tree_measure(struct disk *disk, const char *top, const char *path, struct usage *usage);

/* A folder in work/ where new entries are built. The entries that they replace are moved into
 * it. */
struct stage {
    struct disk *disk;
    struct token name;
    int fd;
};

int stage_open(struct disk *disk, struct stage *stage);
/* Deletes the folder and its contents. That can be slow, so hold no lock. Safe after a failed
 * stage_open(). */
void stage_close(struct stage *stage);
#define auto_stage __attribute__((cleanup(stage_close)))

/* Builds the entries in the stage. A file becomes a link to its content in held/, or a new stub if
 * held/ lacks it. With `unfilled`, directories are marked as unfilled. */
int stage_build(struct stage *stage, const GPtrArray *entries, bool unfilled);

/* Creates a file in work/ with the entry's attributes. It is a stub, or an empty file if the entry
 * has no content. Returns a descriptor, which the caller closes. */
int tree_make_file(struct disk *disk, const char *name, const struct entry *entry);

/* These make changes to the tree that no call on the mount asked for. They keep the parent's times,
 * and tell the observer. The caller holds the tree lock exclusively. */

/* Moves `name` from `from_fd` into `directory`. With `exchange`, an entry that already has that
 * name is moved to `from_fd`. */
int tree_put(struct disk *disk, int from_fd, const char *directory, const char *name,
             bool exchange);
/* Moves the entry at `path` into the directory `to_fd`. */
int tree_take(struct disk *disk, const char *path, int to_fd);

/* The same, but into work/, which needs no free space. Adds its name there to `doomed`. */
int tree_discard(struct disk *disk, const char *path, GPtrArray *doomed);

/* These delete entries of work/. That can be slow, so hold no lock. If a deletion fails,
 * tree_retry_deletions() tries it again. */
void tree_delete(struct disk *disk, const GPtrArray *doomed);
void tree_delete_one(struct disk *disk, const char *name);
void tree_retry_deletions(struct disk *disk);

/* For these, the caller need only ensure that nothing else changes `path` meanwhile. */

/* Gives the directory at `path` the entry's attributes. */
int tree_set_attributes(struct disk *disk, const char *path, const struct entry *entry);
/* Renames a file in work/ over `path`, keeping the parent's times. The observer is not told. */
int tree_replace_file(struct disk *disk, const char *name, const char *path);
void tree_tell_observer(struct disk *disk, const char *path, bool same_contents);
