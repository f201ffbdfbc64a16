#include "cache/disk/disk.h"

#include "cache/disk/ballast.h"
#include "cache/disk/ctime.h"
#include "cache/disk/writeback.h"

static _Thread_local bool tree_is_exclusive;

struct disk *disk_new(const struct cache_config *config, const struct disk_host *host)
{
    struct disk *disk = g_new(struct disk, 1);
    *disk = (struct disk){
        .config = config,
        .host = *host,
        .uid = geteuid(),
        .gid = getegid(),
        .root_fd = -1,
        .tree_fd = -1,
        .held_fd = -1,
        .work_fd = -1,
        .writeback = writeback_new(),
        .ctimes = ctimes_new(),
        .ballast = ballast_new(),
        .undeleted = g_async_queue_new_full(g_free),
        .sweep_candidates = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL),
    };
    /* A steady stream of calls must not keep a rename, or an eviction, waiting for ever. */
    pthread_rwlockattr_t fair;
    pthread_rwlockattr_init(&fair);
    pthread_rwlockattr_setkind_np(&fair, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(&disk->tree_lock, &fair);
    pthread_rwlockattr_destroy(&fair);
    pthread_mutex_init(&disk->mark_lock, NULL);
    pthread_mutex_init(&disk->sweep_lock, NULL);
    return disk;
}

void disk_free(struct disk *disk)
{
    writeback_free(disk->writeback);
    ctimes_free(disk->ctimes);
    ballast_free(disk->ballast);
    g_async_queue_unref(disk->undeleted);
    g_hash_table_unref(disk->sweep_candidates);
    scope_close(&disk->tree_fd);
    scope_close(&disk->held_fd);
    scope_close(&disk->work_fd);
    scope_close(&disk->root_fd);
    g_free(disk->tree_path);
    g_free(disk->held_path);
    g_free(disk->archive);
    g_free(disk);
}

struct disk *disk_lock_tree(struct disk *disk, bool exclusive)
{
    CHECK(!lock_is_held(&disk->mark_lock));
    (exclusive ? pthread_rwlock_wrlock : pthread_rwlock_rdlock)(&disk->tree_lock);
    tree_is_exclusive = exclusive;
    return disk;
}

void disk_unlock_tree(struct disk *disk)
{
    tree_is_exclusive = false;
    pthread_rwlock_unlock(&disk->tree_lock);
}

bool disk_tree_is_exclusive(void)
{
    return tree_is_exclusive;
}
