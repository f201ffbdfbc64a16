/* What the rooms of cache/ share. docs/architecture.md has the map and a glossary.
 *
 * The tree is the truth about what exists. Calls on the mount only note which paths changed. The
 * sealer assigns those to units and compares each with its last sealed generation, the scheduler
 * applies the policy, and the workers bring the archive into line.
 *
 * Locks are taken in this order: the jobs' lock, adoption_lock or a shared run's `reporting`; the
 * sealer's or flush_lock; the disk's tree_lock and mark_lock; `lock`; and then any that guards one
 * table alone. Only those first three are held while waiting for the network. flush_lock is held
 * during a sync, and so is mark_lock before a sealed file is written in place. In a comment,
 * "locked" means that the caller holds `lock`. */
#pragma once

#include "backends/archive/record.h"
#include "cache/disk/disk.h"
#include "cache/disk/index.h"
#include "job/union.h"

/* The result of work on a unit that was touched meanwhile. It is no fault: try again later. */
#define UNIT_CHANGED (-EAGAIN)

/* Losing a race for the archive also gives UNIT_CHANGED, with a message, and is tried again in
 * silence. Returns `rc`, or -EIO once that has happened several times with no success between. */
int state_count_setback(unsigned *setbacks, int rc, const struct error *error);

struct cache;
struct download;

/* What peers/ does for the rooms before it. The functions are not called locked. */
struct peer_hooks {
    const struct source_ops *source;
    union_view *view;
    /* Called before rank 0 commits a union. It gives -EAGAIN to wait, or UNION_NOT_WHOLE. */
    int (*check_union)(struct cache *cache, const struct manifest *merged, const char *directory,
                       struct error *error);
    /* Makes the changes that rank 0 has logged. Returns false if it cannot be reached. */
    bool (*catch_up)(struct cache *cache, const char *run);
    /* Called before a record that was just read is merged into the tree. */
    void (*absorb)(struct cache *cache, const struct record *record);
    /* Whether peers share the downloads of this directory, block by block. May be called locked. */
    bool (*share_downloads)(struct cache *cache, const char *directory);
    /* Tries to read a block of an archived file from a peer. Returns whether it is written and has
     * passed its checksum. `directory` and `name` are those of the file's record. */
    bool (*fetch)(struct cache *cache, const char *directory, const char *name,
                  const struct entry *entry, const struct download *request);
};

struct cache {
    /* Fixed once open. */
    const struct cache_config *config;
    struct disk *disk;
    struct index *index;
    struct store *store;
    struct classifier *classifier;
    GArray *threads;
    /* Whether a stub with this content is being read. The fetcher supplies it. Called locked. */
    bool (*is_being_fetched)(struct cache *cache, const struct token *content);
    const struct peer_hooks *peers;

    /* What only one room needs, and those after it. Each room's header defines its own. */
    struct fetcher *fetcher;
    struct cold_table *cold;
    struct sealer *sealer;
    struct mirror *mirror;
    struct listers *listers;
    struct jobs *jobs;
    struct open_files *open_files;
    struct exporters *exporters;
    _Atomic uint64_t rewrites; /* counts the sealed files that became writable in place */
    struct shared_runs *shared_runs;

    atomic_bool cancelled;
    atomic_bool archive_checked; /* its format is known to be ours, so it may be written */
    atomic_uint checking_archive;

    _Atomic uint64_t swarm_bytes; /* of archived files, received from peers */

    pthread_mutex_t adoption_lock; /* held while saves get their places and their records */

    /* One thread at a time writes the index. */
    pthread_mutex_t flush_lock;

    /* Guards all below, and every unit, series, folder, link and membership. */
    pthread_mutex_t lock;
    pthread_cond_t sealer_wake;
    pthread_cond_t scheduler_wake;
    pthread_cond_t lister_wake;
    pthread_cond_t progress; /* for callers that wait for any background thread */

    GHashTable *units;             /* by key; holds a reference */
    GHashTable *members;           /* path to the unit that has it as a member */
    GHashTable *dirty;             /* the units that the sealer has to look at */
    GHashTable *units_to_schedule; /* the units that may have work for the scheduler or a worker */
    GHashTable *unsaved;           /* the units that differ from their entries in the index */
    GHashTable *series;            /* by key */
    GHashTable *contents;          /* content to an array of its holders */
    GHashTable *changed;      /* path to struct change, until the sealer assigns it to a unit */
    bool assigning;           /* some changed paths have left `changed`, and have no unit yet */
    GHashTable *folders;      /* by path */
    GQueue fill_queue;        /* paths of folders to list for the first time */
    GQueue refresh_queue;     /* and of those to list again */
    GQueue bundle_queue;      /* and of those with records to bundle */
    GHashTable *links;        /* by path */
    GPtrArray *pending_links; /* links not yet attached to their checkpoints */
    GPtrArray *memberships;   /* changed only with the jobs' lock held too */
    struct replicas *replicas;
    GTree *dropped; /* by path; see dropped.h */
    uint64_t dropped_count;
    int64_t last_order;
    uint64_t syncs; /* counts finished tasks, to tell which ones a listing has seen */

    /* Requests to the scheduler, and its answers. */
    bool scheduler_wanted;
    bool scheduler_dozes; /* it has been idle, and looks less often */
    bool room_wanted;
    bool room_urgent; /* a reader has found the disk full */
    bool room_coming; /* the last pass that was urgent left work under way that will free some */
    uint64_t replica_room; /* bytes that a partner's part needs, and that are not free */
    uint64_t passes_begun;
    uint64_t passes_done;
    uint64_t releases; /* counts evictions and drops, to tell whether a measure of space is stale */

    GHashTable *logged; /* the faults that have been logged since this time: */
    int64_t logged_since;

    /* For `status`. */
    uint64_t errors;
    char *last_error;
    int64_t last_error_at;
    uint64_t disk_errors;
    char *last_disk_error;
    char *index_failure; /* why the last write of the index failed, or NULL */
    int64_t index_failing_since;
};

#define CHECK_LOCKED(cache) CHECK(lock_is_held(&(cache)->lock))
#define CHECK_UNLOCKED(cache) CHECK(!lock_is_held(&(cache)->lock))

/* The quiet time where nothing else shows that a writer has finished. */
static inline int64_t state_long_quiet(const struct cache *cache)
{
    return 10 * cache->config->settle;
}

/* Locked. */
void state_wake_scheduler(struct cache *cache);
/* Locked. A value for `order`, later than any before on this or any node that we have heard of. */
int64_t state_next_order(struct cache *cache);
void state_report_as(struct cache *cache, bool disk, const char *format, ...) G_GNUC_PRINTF(3, 4);
/* Not locked. Logs a fault, unless it repeats a recent one, and keeps it for `status`. */
#define state_report(cache, ...) state_report_as(cache, false, __VA_ARGS__)
/* The same for a write that the local disk failed. */
#define state_report_disk(cache, ...) state_report_as(cache, true, __VA_ARGS__)
/* Not locked. The archive's format is checked by the first caller that reaches it. */
int state_check_archive(struct cache *cache, struct error *error);
/* Only while the cache is being opened. The thread must end soon after `cancelled` is set. */
int state_start_thread(struct cache *cache, const char *name, void *(*run)(void *cache));
