#include "cache/cache.h"

#include "base/log.h"
#include "base/path.h"
#include "cache/disk/ballast.h"
#include "cache/disk/directory.h"
#include "cache/disk/writeback.h"
#include "cache/fetch/cold.h"
#include "cache/fetch/fetch.h"
#include "cache/job/thread.h"
#include "cache/listing/lister.h"
#include "cache/mirror/mirror.h"
#include "cache/mirror/on_commit.h"
#include "cache/mirror/scheduler.h"
#include "cache/mirror/worker.h"
#include "cache/model/contents.h"
#include "cache/model/dropped.h"
#include "cache/model/folder.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/model/persist.h"
#include "cache/model/replicas.h"
#include "cache/model/series.h"
#include "cache/peers/commits.h"
#include "cache/peers/service.h"
#include "cache/recovery.h"
#include "cache/seal/sealer.h"
#include "cache/vfs/exporter.h"
#include "cache/vfs/file.h"
#include "formats/classify.h"

static GHashTable *by_name(GDestroyNotify free_key, void *free_value)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, free_key, (GDestroyNotify)free_value);
}

static bool was_synced(void *context, const struct token *content)
{
    struct cache *cache = context;
    LOCK_SCOPE(&cache->lock);
    return contents_were_synced(cache, content);
}

static void note_lost(void *context, const struct token *content)
{
    struct cache *cache = context;
    LOCK_SCOPE(&cache->lock);
    members_touch_holders(cache, content);
}

static void report_lost(void *cache, int failure)
{
    state_report_disk(cache, "the disk failed to store a file: %s", g_strerror(-failure));
}

static struct cache *cache_new(const struct cache_config *config)
{
    struct cache *cache = g_new(struct cache, 1);
    *cache = (struct cache){
        .config = config,
        .disk = disk_new(config, &(struct disk_host){cache, was_synced, note_lost, report_lost,
                                                     run_note_replaced}),
        .threads = g_array_new(false, false, sizeof(pthread_t)),
        .is_being_fetched = fetch_is_open,
        .peers = &peer_hooks,
        .fetcher = fetcher_new(),
        .cold = cold_table_new(),
        .sealer = sealer_new(),
        .mirror = mirror_new(),
        .listers = g_new0(struct listers, 1),
        .jobs = jobs_new(),
        .open_files = open_files_new(),
        .exporters = exporters_new(),
        .shared_runs = shared_runs_new(),
        .units = by_name(NULL, unit_unref),
        .members = by_name(NULL, NULL),
        .dirty = g_hash_table_new(NULL, NULL),
        .units_to_schedule = g_hash_table_new(NULL, NULL),
        .unsaved = g_hash_table_new(NULL, NULL),
        .series = by_name(NULL, series_free),
        .contents = by_name(g_free, g_ptr_array_unref),
        .changed = by_name(g_free, g_free),
        .folders = by_name(NULL, folder_free),
        .replicas = replicas_new(),
        .dropped = dropped_new(),
        .links = by_name(NULL, link_free),
        .pending_links = g_ptr_array_new_with_free_func((GDestroyNotify)link_free),
        .logged = by_name(g_free, NULL),
        .memberships = g_ptr_array_new(),
    };
    pthread_mutex_init(&cache->adoption_lock, NULL);
    pthread_mutex_init(&cache->flush_lock, NULL);
    pthread_mutex_init(&cache->lock, NULL);
    clock_condition_init(&cache->sealer_wake);
    clock_condition_init(&cache->scheduler_wake);
    clock_condition_init(&cache->lister_wake);
    clock_condition_init(&cache->progress);
    return cache;
}

static void cache_free(struct cache *cache)
{
    shared_runs_free(cache);
    open_files_free(cache->open_files);
    exporters_free(cache->exporters);
    jobs_free(cache);
    g_free(cache->listers);
    mirror_free(cache->mirror);
    sealer_free(cache->sealer);
    cold_table_free(cache->cold);
    g_queue_clear_full(&cache->fill_queue, g_free);
    g_queue_clear_full(&cache->refresh_queue, g_free);
    g_queue_clear_full(&cache->bundle_queue, g_free);
    GHashTable *tables[] = {cache->members, cache->dirty,    cache->units_to_schedule,
                            cache->unsaved, cache->contents, cache->series,
                            cache->units,   cache->changed,  cache->folders,
                            cache->links,   cache->logged};
    for (size_t i = 0; i < G_N_ELEMENTS(tables); i++)
        g_hash_table_unref(tables[i]);
    g_ptr_array_unref(cache->pending_links);
    replicas_free(cache->replicas);
    g_tree_unref(cache->dropped);
    g_array_unref(cache->threads);
    if (cache->index)
        index_close(cache->index);
    if (cache->classifier)
        classifier_free(cache->classifier);
    if (cache->store)
        cache->store->ops->close(cache->store);
    disk_free(cache->disk);
    g_free(cache->last_disk_error);
    g_free(cache->index_failure);
    g_free(cache->last_error);
    g_free(cache);
}

static void note_fault(void *cache, const char *message)
{
    state_report(cache, "%s", message);
}

/* A cache that has been used before can open while its archive is down. Any other failure, such as
 * a wrong setting, is still an error. */
static int connect_archive(struct cache *cache, struct error *error)
{
    int rc = state_check_archive(cache, error);
    if (rc == -ETIMEDOUT && cache->disk->bound) {
        state_report(cache, "%s", error->message);
        rc = 0;
    }
    cache->store->on_fault = note_fault;
    cache->store->on_fault_context = cache;
    return rc;
}

int cache_start(struct cache *cache, struct error *error)
{
    int rc = state_start_thread(cache, "ckptfs-seal", sealer_run);
    if (rc == 0)
        rc = state_start_thread(cache, "ckptfs-schedule", scheduler_run);
    if (rc == 0)
        rc = state_start_thread(cache, "ckptfs-job", jobs_run);
    if (rc == 0)
        rc = state_start_thread(cache, "ckptfs-peers", service_supervise);
    if (rc == 0)
        rc = workers_start(cache);
    if (rc == 0 && cache->config->on_commit)
        rc = state_start_thread(cache, "ckptfs-hook", hook_run);
    if (rc == 0)
        rc = listers_start(cache);
    if (rc == 0)
        rc = fetcher_start(cache);
    return rc < 0 ? error_system(error, rc, "cannot start a thread") : 0;
}

static int prepare(struct cache *cache, struct error *error)
{
    const struct cache_config *config = cache->config;
    g_autofree char *index_path = path_join(config->directory, "index");
    bool new_tree = false;
    int rc = classifier_new(config->patterns, &cache->classifier, error);
    if (rc == 0)
        rc = store_open(&config->store, &cache->store, error);
    if (rc == 0)
        rc = directory_claim(cache->disk, cache->store->location, error);
    if (rc == 0 && !index_is_sound(index_path))
        rc = directory_discard_index(cache->disk, error);
    if (rc == 0)
        rc = connect_archive(cache, error);
    if (rc == 0)
        rc = directory_open(cache->disk, &new_tree, error);
    if (rc == 0)
        rc = index_open(index_path, &cache->index, error);
    if (rc == 0)
        rc = recovery_run(cache, new_tree, error);
    if (rc < 0)
        return rc;
    service_resume_all(cache);
    cache->disk->state_unnoted |= cache->disk->unclean_reboot;
    directory_note_running(cache->disk);
    cache->disk->unclean_reboot = false;
    ballast_lay(cache->disk);
    return 0;
}

static void stop_threads(struct cache *cache)
{
    cache_cancel(cache);
    for (guint i = 0; i < cache->threads->len; i++)
        pthread_join(g_array_index(cache->threads, pthread_t, i), NULL);
    file_close_all(cache);
    fetcher_free(cache);
}

void cache_abandon(struct cache *cache)
{
    stop_threads(cache);
    cache_free(cache);
}

int cache_open(const struct cache_config *config, struct cache **cache, struct error *error)
{
    struct cache *opened = cache_new(config);
    int rc = prepare(opened, error);
    if (rc < 0) {
        cache_abandon(opened);
        return rc;
    }
    *cache = opened;
    return 0;
}

void cache_observe(struct cache *cache, cache_change_observer *observer, void *context)
{
    EXCLUSIVE_SCOPE(cache->disk);
    cache->disk->observer = observer;
    cache->disk->observer_context = context;
    LOCK_SCOPE(&cache->lock);
    cache->mirror->mounted = observer != NULL;
    pthread_cond_broadcast(&cache->progress);
}

void cache_leave_jobs(struct cache *cache)
{
    memberships_leave(cache);
}

void cache_cancel(struct cache *cache)
{
    cache->cancelled = true;
    if (cache->store)
        cache->store->ops->cancel(cache->store);
    fetcher_wake(cache->fetcher);
    service_wake(cache);
    LOCK_SCOPE(&cache->lock);
    pthread_cond_broadcast(&cache->sealer_wake);
    pthread_cond_broadcast(&cache->scheduler_wake);
    pthread_cond_broadcast(&cache->mirror->worker_wake);
    pthread_cond_broadcast(&cache->lister_wake);
    pthread_cond_broadcast(&cache->jobs->wake);
    pthread_cond_broadcast(&cache->progress);
}

/* After a clean stop, the next mount trusts that every file in the tree has reached the disk. So
 * unsealed files are synced too. */
static int sync_unsealed(struct cache *cache)
{
    bool unsealed = g_hash_table_size(cache->changed) > 0;
    FOR_EACH_VALUE (struct unit, unit, cache->members)
        unsealed |= unit_is_save(unit) && !unit_is_whole(unit);
    int rc = writeback_finish(cache->disk);
    /* This fails if any write-back on the filesystem has failed since the cache was opened. */
    cache->disk->in_doubt |= rc < 0 || (unsealed && syncfs(cache->disk->root_fd) < 0);
    return rc;
}

int cache_close(struct cache *cache, struct error *error)
{
    stop_threads(cache);
    int failure = sync_unsealed(cache);
    int rc = persist_flush(cache, error);
    if (rc == 0 || cache->disk->in_doubt) {
        int noted = directory_note_state(cache->disk, false, error);
        if (ballast_release(cache->disk, noted))
            noted = directory_note_state(cache->disk, false, error);
        rc = noted < 0 ? noted : rc;
    }
    if (failure < 0)
        rc =
            error_system(error, failure, "the disk failed to store a file, and to mark it as lost");
    cache_free(cache);
    return rc < 0 ? error_prefix(error, rc, "the cache was not closed cleanly") : 0;
}
