/* Waiting for the background threads to finish with a path. */
#include "cache/job/wait.h"
#include "base/path.h"
#include "cache/commands/command.h"
#include "cache/mirror/scheduler.h"
#include "cache/mirror/task.h"
#include "cache/model/membership.h"
#include "cache/model/persist.h"
#include "cache/model/series.h"
#include "cache/peers/replication.h"
#include "cache/seal/assign.h"
#include "cache/seal/sealer.h"

#define POLL (50 * MILLISECOND)
#define LISTED_MAX 100
/* For rank 0 to hear that the writers have stopped, and to give up the saves that they cut short.
 */
#define CLOSING_TIME (5 * SECOND)

struct waiter {
    struct cache *cache;
    const char *path;
    enum goal goal;
    bool patient;
    bool urgent; /* these three are options of cache_wait_archived() */
    bool ended;
    bool closing;
    int64_t began;

    /* What the last look found. */
    GPtrArray *pending;
    bool settling;
    uint64_t unsent;
    const struct unit *hopeless;
    struct job_wait jobs;
    int64_t signs; /* of other nodes' work, as last counted */
};

/* A log never goes quiet, so it is enough that the sealer has looked at it once since the wait
 * began. */
static bool is_settling(const struct waiter *waiter, const struct unit *unit)
{
    if (!unit_is_dirty(unit) || waiter->cache->config->read_only)
        return false;
    if (unit_is_save(unit))
        return !unit_has_writer(unit) || waiter->goal == GOAL_IDLE || waiter->goal == GOAL_ARCHIVED;
    return unit->sealed_at < waiter->began && unit->sealing.dirty_since <= waiter->began;
}

static void look_at_dirty(struct waiter *waiter)
{
    struct cache *cache = waiter->cache;
    FOR_EACH_VALUE (struct unit, unit, cache->dirty) {
        if (!unit_matches(unit, waiter->path) || !is_settling(waiter, unit))
            continue;
        unit_hurry(unit, waiter->goal == GOAL_DRAINED || waiter->ended ||
                             (!unit_is_save(unit) && !unit_is_provisional(unit)));
        /* The fault may have passed since the sealer last tried. */
        if (unit_is_blocked(unit) && unit->sealing.blocked_at < waiter->began)
            unit->sealing.look_after = 0;
        else if (unit_is_blocked(unit) && !waiter->patient)
            waiter->hopeless = unit;
        if (waiter->ended && !waiter->patient && unit_is_save(unit) && unit_has_writer(unit) &&
            clock_steady() - waiter->began > cache->config->store.timeout)
            waiter->hopeless = unit;
        waiter->settling |= !unit_has_writer(unit);
        g_ptr_array_add(waiter->pending, unit);
    }
}

static void make_newest_due(struct waiter *waiter)
{
    FOR_EACH_VALUE (struct series, series, waiter->cache->series) {
        struct unit *newest = series_newest(series);
        FOR_EACH (struct unit, unit, series->units)
            if (newest && unit_matches(unit, waiter->path)) {
                unit_make_due(waiter->cache, newest,
                              waiter->goal == GOAL_DRAINED ? REASON_NEWEST : REASON_REQUESTED);
                break;
            }
    }
}

/* The store has retried for the whole timeout by the time that it reports one. */
static bool keeps_failing(const struct waiter *waiter, const struct unit *unit)
{
    int64_t since = MAX(unit->task.failing_since, waiter->began);
    return unit->task.failures > 0 && unit->task.failed_at > waiter->began &&
           (unit->task.failure == -ETIMEDOUT
                ? unit->task.failed_at - unit->task.failing_since
                : unit->task.failed_at - since) >= waiter->cache->config->store.timeout;
}

static bool index_keeps_failing(const struct cache *cache)
{
    return cache->index_failure &&
           clock_steady() - cache->index_failing_since >= cache->config->store.timeout;
}

static bool heeds_stalls(const struct waiter *waiter)
{
    return !waiter->closing || clock_steady() - waiter->began > CLOSING_TIME;
}

static void look_at_tasks(struct waiter *waiter)
{
    struct cache *cache = waiter->cache;
    FOR_EACH_VALUE (struct unit, unit, cache->units_to_schedule) {
        if (!unit_matches(unit, waiter->path))
            continue;
        enum task task = task_of(cache, unit);
        bool surplus = unit->series && unit->plan.action == ACTION_DROP;
        bool blocked =
            task == TASK_TIDY && unit->task.failure == -EBUSY && unit->task.failures >= 3;
        /* What is archived is safe, so a stopping mount leaves evictions for the next one. */
        bool dispensable = task == TASK_EVICT && waiter->goal == GOAL_DRAINED;
        if (blocked || dispensable || (!task_is_pending(task) && !unit->task.busy && !surplus))
            continue;
        g_ptr_array_add(waiter->pending, unit);
        if (task == TASK_COMMIT) {
            uint64_t bytes = task_bytes_to_send(cache, unit);
            waiter->unsent += bytes - MIN(bytes, unit->task.sent);
        }
        if (unit->task.failed_at < waiter->began)
            unit->task.retry_at = 0;
        if (!waiter->patient &&
            (keeps_failing(waiter, unit) || (surplus && index_keeps_failing(cache)) ||
             (unit_is_part(unit) && unit->part.stalled && heeds_stalls(waiter))))
            waiter->hopeless = unit;
    }
}

/* Locked. */
static void look(struct waiter *waiter)
{
    g_ptr_array_set_size(waiter->pending, 0);
    waiter->settling = false;
    waiter->unsent = 0;
    waiter->hopeless = NULL;
    waiter->jobs = jobs_await(waiter->cache, waiter->path,
                              waiter->closing ? GOAL_DRAINED : waiter->goal, waiter->began);
    waiter->jobs.stalled &= heeds_stalls(waiter);
    look_at_dirty(waiter);
    if (waiter->goal == GOAL_SETTLED)
        return;
    if (waiter->goal >= GOAL_ARCHIVED && (waiter->urgent || !waiter->settling))
        make_newest_due(waiter);
    scheduler_plan(waiter->cache);
    look_at_tasks(waiter);
}

static const char *why_pending(struct cache *cache, const struct unit *unit)
{
    if (unit_is_dirty(unit) || unit_is_torn(unit))
        return unit->waiting_for ? unit->waiting_for : "it is being written";
    if (unit->task.failure_message)
        return unit->task.failure_message;
    if (unit_is_part(unit) && unit->awaited)
        return unit->awaited;
    if (unit_in_conflict(unit))
        return "another node saved the same name; `ckptfs mirror` on it puts this one in place";
    enum task task = task_of(cache, unit);
    if (task == TASK_COMMIT)
        return unit->task.busy ? "it is being uploaded" : "it is waiting to be uploaded";
    if (cache->index_failure)
        return cache->index_failure;
    return task == TASK_EVICT ? "it is waiting to be evicted"
                              : "the archive has yet to follow a change";
}

/* Locked. */
static int fail(struct waiter *waiter, int rc, json_t **left, struct error *error)
{
    struct cache *cache = waiter->cache;
    g_ptr_array_sort(waiter->pending, unit_compare_order);
    json_auto_t *list = json_array();
    g_autoptr(GHashTable) listed = g_hash_table_new(NULL, NULL);
    const struct unit *example = waiter->hopeless;
    FOR_EACH (struct unit, unit, waiter->pending) {
        example = example && (example == waiter->hopeless || unit->kind == KIND_DIRECTORY) ? example
                                                                                           : unit;
        if (!g_hash_table_add(listed, unit) || json_array_size(list) >= LISTED_MAX)
            continue;
        g_autofree char *path = unit_path(cache, unit);
        json_array_append_new(list,
                              json_pack("{ss ss}", "path", path, "why", why_pending(cache, unit)));
    }
    if (left)
        *left = json_incref(list);
    const char *verb = waiter->hopeless ? "gave up" : rc == -ETIMEDOUT ? "timed out" : "stopped";
    if (!example && waiter->jobs.why)
        return error_set(error, rc, "%s %s", rc == -EIO ? "gave up" : verb, waiter->jobs.why);
    if (!example)
        return error_set(error, rc, "%s", verb);
    g_autofree char *path = unit_path(cache, example);
    return error_set(error, rc, "%s with %u left; %s: %s", verb, g_hash_table_size(listed), path,
                     why_pending(cache, example));
}

/* The disk failed to store it, and no later save makes up for that. */
static bool is_lost(struct cache *cache, const struct unit *unit)
{
    struct series *series =
        unit->series_name ? series_find(cache, unit->directory, unit->series_name) : NULL;
    const struct unit *newest = series ? series_newest(series) : NULL;
    return unit_is_torn(unit) && unit->disk_failure &&
           !(newest && unit_order(newest) > unit_order(unit));
}

/* Locked. Fails if something can never be archived by waiting: a save that is still open, that lost
 * a conflict, or that the disk failed to store. */
static int check_outcome(struct waiter *waiter, json_t **left, struct error *error)
{
    if (waiter->goal < GOAL_ARCHIVED)
        return 0;
    FOR_EACH_VALUE (struct unit, unit, waiter->cache->members)
        if (unit_matches(unit, waiter->path) &&
            (waiter->goal == GOAL_DRAINED
                 ? unit_is_save(unit) && unit_has_writer(unit)
                 : unit_in_conflict(unit) || is_lost(waiter->cache, unit))) {
            g_ptr_array_add(waiter->pending, unit);
            waiter->hopeless = unit;
        }
    return waiter->hopeless ? fail(waiter, -EBUSY, left, error) : 0;
}

/* A stopping mount that has nothing left to upload waits for the other nodes of its job, but does
 * not fail for them. */
static bool awaits_jobs(const struct waiter *waiter, int rc)
{
    return waiter->jobs.why &&
           !(waiter->goal == GOAL_DRAINED && (waiter->jobs.stalled || rc == -ETIMEDOUT));
}

static void update_progress(struct cache_progress *progress, struct waiter *waiter)
{
    /* Count the other nodes' uploads as progress, so that a caller does not give up on a
     * standstill. */
    if (waiter->jobs.signs > waiter->signs && progress->total > 0) {
        progress->total++;
        progress->done++;
    }
    waiter->signs = waiter->jobs.signs;
    uint64_t before = progress->total - progress->done;
    if (waiter->unsent > before)
        progress->total += waiter->unsent - before;
    progress->done = progress->total - waiter->unsent;
    progress->activity = waiter->unsent > 0 ? "uploading"
                         : waiter->settling ? "settling"
                                            : "finishing";
}

static int await_threads(struct command *command, const char *path, enum goal goal, json_t **left,
                         struct error *error)
{
    struct cache *cache = command->cache;
    g_autoptr(GPtrArray) pending = g_ptr_array_new();
    const json_t *options = command->watch ? command->watch->options : NULL;
    struct waiter waiter = {.cache = cache,
                            .path = path,
                            .goal = goal,
                            .pending = pending,
                            .patient = command->watch && command->watch->patient,
                            .urgent = json_is_true(json_object_get(options, "urgent")),
                            .ended = json_is_true(json_object_get(options, "ended")),
                            .closing = goal == GOAL_DRAINED ||
                                       json_is_true(json_object_get(options, "closing")),
                            .began = clock_steady()};
    /* Once idle, one more whole pass of the scheduler makes room and writes the index. */
    uint64_t last_pass = 0;
    int rc = 0;
    for (;;) {
        bool busy;
        int64_t cost;
        assign_changes(cache);
        {
            LOCK_SCOPE(&cache->lock);
            int64_t began = clock_steady();
            look(&waiter);
            cost = clock_steady() - began;
            busy = pending->len > 0 || awaits_jobs(&waiter, rc);
            if (!busy && (goal == GOAL_SETTLED ||
                          (last_pass && cache->passes_done >= last_pass && !cache->room_wanted)))
                return check_outcome(&waiter, left, error);
            if (waiter.hopeless ||
                (busy && pending->len == 0 && waiter.jobs.stalled && !waiter.patient) ||
                (rc < 0 && (busy || rc != -ETIMEDOUT)))
                return fail(&waiter, rc < 0 ? rc : -EIO, left, error);
            if (busy) {
                last_pass = 0;
            } else if (!last_pass) {
                last_pass = cache->passes_begun + 1;
                cache->room_wanted = true;
            }
            state_wake_scheduler(cache);
            update_progress(&command->progress, &waiter);
        }
        rc = command_report(command);
        /* Calls on the mount need the lock too. */
        clock_sleep(busy ? CLAMP(50 * cost, POLL, SECOND) : POLL / 5);
    }
}

static int check_seen(struct cache *cache, const char *path, struct error *error)
{
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (char, unseen, cache->sealer->unseen)
        if (path_within(unseen, path) || path_within(path, unseen))
            return error_set(error, -EIO, "the cache's disk fails to read /%s", unseen);
    return 0;
}

int command_await(struct command *command, const char *path, enum goal goal, json_t **left,
                  struct error *error)
{
    int rc = await_threads(command, path, goal, left, error);
    if (rc == 0)
        rc = check_seen(command->cache, path, error);
    /* Work that the index does not know of would be forgotten, or done again, after a restart. */
    return rc < 0 || goal == GOAL_SETTLED ? rc : persist_flush(command->cache, error);
}

static int await_goal(struct cache *cache, const char *path, enum goal goal,
                      const struct cache_watch *watch, json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "settling");
    return command_await(&command, path, goal, result, error);
}

int cache_wait(struct cache *cache, const char *path, const struct cache_watch *watch,
               json_t **result, struct error *error)
{
    return await_goal(cache, path, GOAL_IDLE, watch, result, error);
}

/* Fails if the newest save of some run is plainly one part of several. Sets `*newest` to the order
 * of the newest sound checkpoint. */
static int check_newest(struct cache *cache, const char *path, int64_t *newest, struct error *error)
{
    LOCK_SCOPE(&cache->lock);
    g_autoptr(GPtrArray) units = unit_select(cache, path);
    g_autoptr(GHashTable) seen = g_hash_table_new(g_str_hash, g_str_equal);
    for (guint i = units->len; i-- > 0;) {
        const struct unit *unit = units->pdata[i];
        bool whole = unit_is_whole(unit);
        if (!unit_is_save(unit) || unit->members->len == 0)
            continue;
        if (whole && unit->series && !unit_is_doubtful(unit))
            *newest = MAX(*newest, unit->sealed->order);
        const char *why = unit_is_torn(unit)                ? unit->part_reason
                          : whole && unit_is_doubtful(unit) ? unit->sealed->facts.part_reason
                                                            : NULL;
        g_autofree char *name = why ? unit_path(cache, unit) : NULL;
        if (g_hash_table_add(seen, unit->series_name ? unit->directory : unit->key) && why)
            return error_set(error, -EBUSY, "%s is only one part of a save: %s; " JOIN_ADVICE, name,
                             why);
    }
    return 0;
}

int cache_wait_archived(struct cache *cache, const char *path, const struct cache_watch *watch,
                        json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "settling");
    int rc = command_await(&command, path, GOAL_ARCHIVED, result, error);
    int64_t newest = 0;
    /* Two nodes that save without having joined also come into conflict. Report the missing parts
     * instead, since they show the cause. */
    int partial = rc == 0 || rc == -EBUSY ? check_newest(cache, path, &newest, error) : 0;
    if (rc == 0 && partial == 0)
        command_warn_of_flaws(&command, path, newest);
    return partial < 0 ? partial : rc;
}

static int await_replicas(struct command *command, struct shared_run *run, const char *path,
                          struct error *error)
{
    int64_t patience = run->cache->config->store.timeout + state_long_quiet(run->cache);
    int64_t refresh = 0;
    int64_t began = clock_steady();
    command->progress.activity = "replicating";
    for (int64_t hopeful_at = began;;) {
        struct error why = {""};
        int rc = run->stopping ? error_set(&why, -ECANCELED, "its job has ended")
                               : replication_check(run, path, &refresh, &why);
        if (rc > 0)
            return 0;
        int64_t now = clock_steady();
        hopeful_at = rc == 0 ? now : hopeful_at;
        if (rc == -ECANCELED || (now - hopeful_at > patience && !command->watch->patient))
            return error_set(error, -EIO, "gave up: %s", why.message);
        if ((rc = command_report(command)) < 0)
            return error_set(error, rc, "%s: %s", rc == -ETIMEDOUT ? "timed out" : "stopped",
                             why.message);
        clock_sleep(CLAMP((now - began) / 50, POLL / 5, 4 * POLL));
    }
}

/* Where no job keeps replicas, only the archive makes a save safe. */
int cache_wait_replicated(struct cache *cache, const char *path, const struct cache_watch *watch,
                          json_t **result, struct error *error)
{
    g_autoptr(shared_run) run = run_find(cache, path);
    if (!run || !run->replication)
        return cache_wait_archived(cache, path, watch, result, error);
    struct command command;
    command_begin(&command, cache, watch, "settling");
    int rc = await_replicas(&command, run, path, error);
    /* A save that was never whole is offered by no node. */
    int64_t newest = 0;
    if (rc == 0 && (rc = check_newest(cache, path, &newest, error)) == 0)
        command_warn_of_flaws(&command, path, newest);
    return rc;
}

int cache_drain(struct cache *cache, const char *path, const struct cache_watch *watch,
                json_t **result, struct error *error)
{
    return await_goal(cache, path, GOAL_DRAINED, watch, result, error);
}
