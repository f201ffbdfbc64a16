/* The cache's directory on the local disk. The code in disk/ deals with files, marks and the index.
 * It knows nothing of units or the archive. */
#pragma once

#include <stdatomic.h>

#include "base/clock.h"
#include "base/scope.h"
#include "base/token.h"
#include "cache/policy/config.h"

/* Eviction leaves a save's files on the disk if they are smaller than this. */
#define SMALL_FILE (UINT64_C(64) << 10)

/* What disk/ needs from the code above it, mostly when the disk fails to store a file. */
struct disk_host {
    void *context;
    /* Whether bytes with this content are known to have been synced before. */
    bool (*was_synced)(void *context, const struct token *content);
    /* Called as a file is marked lost. `content` is empty if the file had no mark. */
    void (*note_lost)(void *context, const struct token *content);
    void (*report)(void *context, int failure);
    /* Called when ckptfs itself has put, replaced or removed the entry at `path`. Any lock may be
     * held. Returns whether the path is in a shared run, where this tree does not decide what a
     * name stands for. */
    bool (*note_replaced)(void *context, const char *path);
};

struct disk {
    /* Fixed once open. */
    const struct cache_config *config;
    struct disk_host host;
    uid_t uid; /* the daemon's */
    gid_t gid;
    int root_fd; /* holds the lock on the cache */
    int tree_fd;
    int held_fd;
    int work_fd; /* for entries being built or deleted; emptied at every start */
    char *tree_path;
    char *held_path;

    /* What cache.json says. */
    struct token id;
    char *archive;
    bool bound;          /* it has written to its archive before */
    bool unclean_reboot; /* true only while the cache is being opened */
    bool state_unnoted;  /* writing cache.json to say that the cache is open failed */
    bool in_doubt;       /* the tree holds saves that the next mount must not trust */

    /* Calls on the mount hold it shared. It is held exclusively for a rename, and when the cache
     * itself changes the tree. */
    pthread_rwlock_t tree_lock;
    cache_change_observer *observer;
    void *observer_context;

    /* Held to change the mark of a file that has one. */
    pthread_mutex_t mark_lock;

    /* Each of these has a lock of its own, which is taken last. */
    struct writeback *writeback;
    struct ctimes *ctimes;
    struct ballast *ballast;
    /* Names in work/ whose deletion failed; only one thread takes from it. */
    GAsyncQueue *undeleted;
    pthread_mutex_t sweep_lock;
    GHashTable *sweep_candidates; /* contents in held/ that may no longer be needed */
};

/* Opens no file: the calls in directory.h do that. `config` must outlive the result. */
struct disk *disk_new(const struct cache_config *config, const struct disk_host *host);
void disk_free(struct disk *disk);

/* The tree lock is not recursive. */
struct disk *disk_lock_tree(struct disk *disk, bool exclusive);
void disk_unlock_tree(struct disk *disk);
/* For assertions: whether this thread holds it exclusively. */
bool disk_tree_is_exclusive(void);

static inline void disk_end_scope(struct disk *const *disk)
{
    disk_unlock_tree(*disk);
}

#define TREE_SCOPE(disk_, exclusive)                                            \
    __attribute__((cleanup(disk_end_scope), unused)) struct disk *tree_locked = \
        disk_lock_tree(disk_, exclusive)
/* Blocks every call on the mount until the end of the enclosing block. */
#define EXCLUSIVE_SCOPE(disk) TREE_SCOPE(disk, true)
#define SHARED_SCOPE(disk) TREE_SCOPE(disk, false)
