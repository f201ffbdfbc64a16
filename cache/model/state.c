#include "cache/model/state.h"

#include "backends/archive/archive.h"
#include "base/log.h"

void state_wake_scheduler(struct cache *cache)
{
    CHECK_LOCKED(cache);
    cache->scheduler_wanted = true;
    pthread_cond_signal(&cache->scheduler_wake);
}

int64_t state_next_order(struct cache *cache)
{
    CHECK_LOCKED(cache);
    int64_t now = clock_wall();
    cache->last_order = MAX(cache->last_order + 1, now);
    return cache->last_order;
}

void state_report_as(struct cache *cache, bool disk, const char *format, ...)
{
    CHECK_UNLOCKED(cache);
    if (cache->cancelled && !disk)
        return;
    va_list args;
    va_start(args, format);
    g_autofree char *message = g_strdup_vprintf(format, args);
    va_end(args);

    bool repeated;
    {
        LOCK_SCOPE(&cache->lock);
        repeated = g_strcmp0(cache->last_error, message) == 0;
        g_free(cache->last_error);
        cache->last_error = g_utf8_make_valid(message, -1);
        cache->last_error_at = clock_wall();
        cache->errors++;
        if (disk) {
            cache->disk_errors++;
            g_free(cache->last_disk_error);
            cache->last_disk_error = g_strdup(cache->last_error);
        }
    }
    if (!repeated)
        log_warning("%s", message);
}

int state_check_archive(struct cache *cache, struct error *error)
{
    CHECK_UNLOCKED(cache);
    if (cache->archive_checked)
        return 0;
    struct preparation preparation = {.read_only = cache->config->read_only,
                                      .used_before = cache->disk->bound};
    int rc = archive_prepare(cache->store, &preparation, error);
    if (rc == 0)
        cache->ignores_conditions = preparation.ignores_conditions;
    if (rc == 0 && !atomic_exchange(&cache->archive_checked, true) &&
        preparation.ignores_conditions)
        log_warning("%s ignores conditional writes, so only one node at a time may write to it",
                    cache->store->location);
    return rc;
}

int state_start_thread(struct cache *cache, const char *name, void *(*run)(void *cache))
{
    pthread_t thread;
    int code = pthread_create(&thread, NULL, run, cache);
    if (code != 0)
        return -code;
    (void)pthread_setname_np(thread, name);
    g_array_append_val(cache->threads, thread);
    return 0;
}
