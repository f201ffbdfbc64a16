#include "cache/model/state.h"

#include "backends/archive/archive.h"
#include "base/log.h"

#define LOG_REPEAT_TIME (5 * MINUTE)
#define SETBACKS_ALLOWED 5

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
        if (clock_steady() - cache->logged_since > LOG_REPEAT_TIME) {
            g_hash_table_remove_all(cache->logged);
            cache->logged_since = clock_steady();
        }
        repeated = !g_hash_table_add(cache->logged, g_strdup(message)) ||
                   g_strcmp0(cache->last_error, message) == 0;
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
    /* The next mount finds what a crash leaves under the cache's id, but two probes at once would
     * find one another's conditions false. */
    struct token prober = cache->checking_archive++ ? token_new() : cache->disk->id;
    struct preparation preparation = {cache->config->read_only ? NULL : &prober,
                                      cache->disk->bound};
    int rc = archive_prepare(cache->store, &preparation, error);
    cache->checking_archive--;
    if (rc == 0)
        cache->archive_checked = true;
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

int state_count_setback(unsigned *setbacks, int rc, const struct error *error)
{
    if (rc == 0)
        *setbacks = 0;
    return rc == UNIT_CHANGED && *error->message && ++*setbacks >= SETBACKS_ALLOWED ? -EIO : rc;
}
