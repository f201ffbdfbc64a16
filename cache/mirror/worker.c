#include "cache/mirror/worker.h"

#include "cache/mirror/task.h"

#define SMALL_WORKERS 8

#define RETRY_FIRST (200 * MILLISECOND)
#define RETRY_MAX (15 * SECOND)
/* The longest delay after -EBUSY, which may last until a person steps in. */
#define RETRY_BLOCKED_MAX (10 * MINUTE)

static const struct {
    int (*run)(struct cache *cache, struct unit *unit, struct error *error);
    const char *verb;
} tasks[] = {
    [TASK_COMMIT] = {task_commit, "mirror"},
    [TASK_ABANDON] = {task_abandon, "clean up the upload of"},
    [TASK_RETIRE] = {task_retire, "remove from the archive"},
    [TASK_TIDY] = {task_tidy, "tidy the archived copy of"},
    [TASK_EVICT] = {task_evict, "evict"},
};

static struct unit *take_task(struct cache *cache, enum lane lane, enum task *task)
{
    LOCK_SCOPE(&cache->lock);
    while (!cache->cancelled && !g_queue_is_empty(&cache->mirror->queues[lane])) {
        auto_unit struct unit *unit = g_queue_pop_head(&cache->mirror->queues[lane]);
        if (!unit_is_forgotten(unit) && !unit->task.busy &&
            task_is_for_worker(*task = task_of(cache, unit))) {
            (void)unit_claim(cache, unit);
            return g_steal_pointer(&unit);
        }
    }
    return NULL;
}

static void note_result(struct unit *unit, int rc, int64_t began, const struct error *error)
{
    int64_t now = clock_steady();
    unit->task.retry_at = rc == UNIT_CHANGED ? now + RETRY_FIRST : 0;
    if (rc == UNIT_CHANGED)
        return;
    g_free(unit->task.failure_message);
    unit->task.failure_message = rc < 0 ? g_strdup(error->message) : NULL;
    unit->task.failure = rc;
    if (rc == 0) {
        unit->task.failures = 0;
        return;
    }
    if (unit->task.failures == 0)
        unit->task.failing_since = began;
    unit->task.failed_at = now;
    int64_t delay = RETRY_FIRST << MIN(unit->task.failures, 16);
    unit->task.retry_at = now + MIN(delay, rc == -EBUSY ? RETRY_BLOCKED_MAX : RETRY_MAX);
    unit->task.failures++;
}

bool worker_step(struct cache *cache, enum lane lane)
{
    enum task task;
    struct unit *unit = take_task(cache, lane, &task);
    if (!unit)
        return false;
    int64_t began = clock_steady();
    struct error error = {""};
    int rc = state_check_archive(cache, &error);
    if (rc == 0)
        rc = tasks[task].run(cache, unit, &error);

    g_autofree char *path = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        rc = state_count_setback(&unit->task.setbacks, rc, &error);
        /* -EBUSY means that an object is in the way. Another task usually moves it soon, so do
         * not report the first few failures. */
        if (rc < 0 && rc != UNIT_CHANGED && (rc != -EBUSY || unit->task.failures >= 3))
            path = unit_path(cache, unit);
        note_result(unit, rc, began, &error);
        unit_unclaim(cache, unit);
    }
    if (path)
        state_report(cache, "cannot %s %s: %s", tasks[task].verb, path, error.message);
    unit_unref(unit);
    return true;
}

static void work(struct cache *cache, enum lane lane)
{
    while (!cache->cancelled) {
        if (worker_step(cache, lane))
            continue;
        LOCK_SCOPE(&cache->lock);
        if (g_queue_is_empty(&cache->mirror->queues[lane]) && !cache->cancelled)
            pthread_cond_wait(&cache->mirror->worker_wake, &cache->lock);
    }
}

static void *run_bulk(void *cache)
{
    work(cache, LANE_BULK);
    return NULL;
}

static void *run_small(void *cache)
{
    work(cache, LANE_SMALL);
    return NULL;
}

int workers_start(struct cache *cache)
{
    int rc = state_start_thread(cache, "ckptfs-upload", run_bulk);
    for (int i = 0; rc == 0 && i < SMALL_WORKERS; i++)
        rc = state_start_thread(cache, "ckptfs-mirror", run_small);
    return rc;
}
