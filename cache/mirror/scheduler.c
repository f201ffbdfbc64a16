#include "cache/mirror/scheduler.h"

#include "base/path.h"
#include "cache/disk/directory.h"
#include "cache/disk/tree.h"
#include "cache/disk/writeback.h"
#include "cache/mirror/mirror.h"
#include "cache/mirror/room.h"
#include "cache/mirror/sweep.h"
#include "cache/mirror/task.h"
#include "cache/model/contents.h"
#include "cache/model/drop.h"
#include "cache/model/folder.h"
#include "cache/model/foreign.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/model/persist.h"
#include "cache/model/series.h"
#include "cache/policy/rules.h"
#include "cache/seal/evidence.h"

#define TICK (200 * MILLISECOND)
/* An idle mount still has to notice that trash expires, or that other programs fill its disk. */
#define IDLE_TICK (5 * SECOND)
#define PAUSE_MIN (5 * MILLISECOND)

static void protect(struct cache *cache, const char *path, enum reason reason)
{
    struct unit *unit = members_owner(cache, path);
    if (unit && unit->series && unit->plan.protection == REASON_NONE)
        unit->plan.protection = reason;
}

static void protect_best(struct cache *cache, const struct unit *unit)
{
    FOR_EACH (char, name, unit->sealed->best) {
        g_autofree char *path = path_join(unit->directory, name);
        protect(cache, path, REASON_BEST);
    }
}

void scheduler_protect(struct cache *cache, bool resting_too)
{
    FOR_EACH_VALUE (struct series, series, cache->series) {
        const GPtrArray *units = series_sorted(series);
        for (guint i = resting_too ? 0 : series->resting; i < units->len; i++) {
            struct unit *unit = units->pdata[i];
            unit->plan.protection =
                unit->sealed && unit->sealed->pinned ? REASON_PINNED : REASON_NONE;
        }
    }
    FOR_EACH_VALUE (struct series, series, cache->series) {
        const struct unit *newest = series_newest(series);
        if (newest)
            protect_best(cache, newest);
        struct unit *resumable = newest ? series_find_resumable(newest) : NULL;
        if (resumable && resumable->plan.protection == REASON_NONE)
            resumable->plan.protection = REASON_RESUMABLE;
        /* The framework's own record says which of the scored ones matter. */
        if (newest && newest->sealed->best->len > 0)
            continue;
        for (guint i = resting_too ? 0 : series->resting; i < series->units->len; i++) {
            struct unit *unit = series->units->pdata[i];
            if (unit->curated && unit->plan.protection == REASON_NONE)
                unit->plan.protection = REASON_CURATED;
        }
    }
    FOR_EACH_VALUE (struct link, link, cache->links)
        protect(cache, link->target, REASON_LINKED);
}

static struct policy_checkpoint describe(const struct unit *unit)
{
    return (struct policy_checkpoint){
        .due = unit_is_due(unit) || unit->sending || unit_follows(unit),
        .archived = unit_is_archived(unit),
        .committed = unit_current(unit) != NULL,
        .removed = unit_is_removed(unit),
        .forced = unit_is_removed_by_name(unit),
        .evicted = unit_is_evicted(unit),
        .protected = unit->plan.protection != REASON_NONE,
        .doubtful = unit_current(unit) && manifest_doubt(unit_current(unit)),
        .unsettled = !unit_is_whole(unit) || unit_in_conflict(unit) || unit_has_diverged(unit) ||
                     unit_is_doubtful(unit),
    };
}

/* The policy leaves these alone whatever comes after them, and no older checkpoint has a bearing on
 * a newer one. So a long run costs no more to plan than a short one. */
static void let_oldest_rest(struct series *series)
{
    const GPtrArray *units = series_sorted(series);
    for (; series->resting < units->len; series->resting++) {
        struct unit *unit = units->pdata[series->resting];
        if (!unit_is_whole(unit) || !unit_is_archived(unit) ||
            !(unit_is_evicted(unit) || unit_is_doubtful(unit)))
            return;
        unit->plan.rests = true;
        unit->plan.action = ACTION_KEEP;
    }
}

static void plan_series(struct cache *cache, struct series *series)
{
    g_autoptr(GPtrArray) units = series_awake(series);
    if (units->len == 0)
        return;
    g_autofree struct policy_checkpoint *checkpoints = g_new(struct policy_checkpoint, units->len);
    g_autofree enum action *actions = g_new(enum action, units->len);
    for (guint i = 0; i < units->len; i++)
        checkpoints[i] = describe(units->pdata[i]);
    struct policy_series facts = {
        .checkpoints = checkpoints,
        .count = units->len,
        .keep = rules_of(cache->config, series->directory).keep,
        .idle = clock_wall() - series->sealed_at,
        .interval = series->interval,
        .run_removed =
            *series->directory && !g_hash_table_contains(cache->members, series->directory),
    };
    policy_plan(&facts, actions);
    /* Finding siblings takes a walk of all series, so do it only before a drop. */
    bool drops = false;
    for (guint i = 0; i < units->len; i++)
        drops |= actions[i] == ACTION_DROP;
    struct unit *newest = series_newest(series);
    guint at;
    if (drops && newest && series_find_unmatched(cache, newest, "") &&
        g_ptr_array_find(units, newest, &at)) {
        checkpoints[at].unsettled = true;
        policy_plan(&facts, actions);
    }

    for (guint i = 0; i < units->len; i++) {
        struct unit *unit = units->pdata[i];
        if (actions[i] == ACTION_STAY_VISIBLE && unit_current(unit)->adopted &&
            foreign_has_successor(cache, unit))
            actions[i] = ACTION_RETIRE;
        unit->plan.action = cache->config->read_only ? ACTION_KEEP : actions[i];
        if (unit->plan.action == ACTION_MIRROR_NEWEST)
            unit_make_due(cache, unit, REASON_NEWEST);
        if (unit->plan.action == ACTION_MIRROR_PROTECTED)
            unit_make_due(cache, unit, unit->plan.protection);
        if (unit->plan.action != ACTION_KEEP)
            g_hash_table_add(cache->units_to_schedule, unit);
    }
}

/* A removed directory must leave the archive after its contents. Otherwise a listing would infer it
 * from their keys and bring it back. */
static void find_occupied(struct cache *cache)
{
    FOR_EACH_VALUE (struct unit, unit, cache->units_to_schedule)
        unit->plan.occupied = false;
    FOR_EACH_VALUE (struct unit, unit, cache->units_to_schedule) {
        if (!unit_is_removed(unit) || !*unit->directory ||
            !(unit->sealed || unit->task.busy || unit_current(unit) || unit->tidy_at == TIDY_NOW))
            continue;
        g_autofree char *above = path_parent(unit->directory);
        struct unit *parent = unit_find(cache, above, path_name(unit->directory), KIND_DIRECTORY);
        if (parent && unit_is_removed(parent))
            parent->plan.occupied = true;
    }
}

void scheduler_plan(struct cache *cache)
{
    if (!cache->config->read_only)
        links_attach(cache);
    FOR_EACH_VALUE (struct series, series, cache->series) {
        evidence_clear_doubts(cache, series);
        let_oldest_rest(series);
    }
    scheduler_protect(cache, false);
    FOR_EACH_VALUE (struct series, series, cache->series)
        plan_series(cache, series);
    find_occupied(cache);
}

/* Plans again, because a pin or a link may have been added since the last plan. */
static bool is_still_surplus(struct cache *cache, struct unit *unit)
{
    scheduler_plan(cache);
    return unit->series && unit->plan.action == ACTION_DROP;
}

/* A started upload finishes, and then the newest goes first. */
static int compare_urgency(const void *left, const void *right)
{
    const struct unit *first = *(struct unit *const *)left;
    const struct unit *second = *(struct unit *const *)right;
    if (!first->sending != !second->sending)
        return first->sending ? -1 : 1;
    return unit_compare_order(right, left);
}

/* Returns whether the unit needs no more attention. */
static bool dispatch(struct cache *cache, struct unit *unit, GPtrArray *lanes[LANE_COUNT])
{
    if (unit->task.busy) {
        if (unit_is_removed(unit) && unit->sending && !unit_is_submitted(unit) &&
            task_of(cache, unit) == TASK_RELEASE)
            unit->task.upload_cancelled = true;
        return false;
    }
    if (unit_has_diverged(unit) && !unit_is_removed(unit))
        folder_want_fresh(cache, unit->directory);
    enum task task = task_of(cache, unit);
    if (task == TASK_RELEASE) {
        unit_abandon_upload(cache, unit);
        unit_set_sealed(cache, unit, NULL);
    } else if (task == TASK_FORGET) {
        unit_forget(cache, unit);
    } else if (task_is_for_worker(task) && unit->task.retry_at <= clock_steady()) {
        bool bulk =
            task == TASK_COMMIT && unit_is_save(unit) && task_bytes_to_send(cache, unit) > 0;
        g_ptr_array_add(lanes[bulk ? LANE_BULK : LANE_SMALL], unit);
    }
    return task == TASK_NONE && !unit_has_diverged(unit);
}

static void hand_out_tasks(struct cache *cache, GPtrArray *surplus, GPtrArray *uncounted)
{
    LOCK_SCOPE(&cache->lock);
    scheduler_plan(cache);
    g_autoptr(GPtrArray) units = unit_array_new();
    FOR_EACH_VALUE (struct unit, unit, cache->units_to_schedule)
        g_ptr_array_add(units, unit_ref(unit));

    g_autoptr(GPtrArray) bulk = g_ptr_array_new();
    g_autoptr(GPtrArray) small = g_ptr_array_new();
    GPtrArray *lanes[LANE_COUNT] = {[LANE_BULK] = bulk, [LANE_SMALL] = small};
    FOR_EACH (struct unit, unit, units) {
        unit_check(cache, unit);
        if (contents_await_census(unit)) {
            g_ptr_array_add(uncounted, unit_ref(unit));
            cache->scheduler_wanted = true;
        }
        if (unit->series && unit->plan.action == ACTION_DROP)
            g_ptr_array_add(surplus, unit_ref(unit));
        else if (dispatch(cache, unit, lanes))
            g_hash_table_remove(cache->units_to_schedule, unit);
    }
    g_ptr_array_sort(bulk, compare_urgency);
    for (int lane = 0; lane < LANE_COUNT; lane++) {
        g_queue_clear_full(&cache->mirror->queues[lane], (GDestroyNotify)unit_unref);
        FOR_EACH (struct unit, unit, lanes[lane])
            g_queue_push_tail(&cache->mirror->queues[lane], unit_ref(unit));
    }
    if (bulk->len + small->len > 0)
        pthread_cond_broadcast(&cache->mirror->worker_wake);
}

static void sample_rate(struct rate *rate, uint64_t counted, int64_t elapsed)
{
    double latest = (double)(counted - rate->counted) * SECOND / (double)elapsed;
    rate->bytes_per_second = latest > 0 ? (rate->bytes_per_second + latest) / 2 : 0;
    rate->counted = counted;
}

static void sample_rates(struct cache *cache)
{
    int64_t elapsed = clock_steady() - cache->mirror->rates_at;
    if (elapsed < SECOND)
        return;
    sample_rate(&cache->mirror->upload_rate, cache->store->bytes_sent, elapsed);
    sample_rate(&cache->mirror->download_rate, cache->store->bytes_received, elapsed);
    cache->mirror->rates_at += elapsed;
}

int64_t scheduler_pass(struct cache *cache, int64_t *room_at)
{
    bool room_wanted;
    bool room_urgent;
    {
        LOCK_SCOPE(&cache->lock);
        cache->passes_begun++;
        cache->scheduler_wanted = false;
        room_wanted = cache->room_wanted;
        room_urgent = cache->room_urgent;
        cache->room_wanted = cache->room_urgent = false;
    }
    tree_retry_deletions(cache->disk);
    g_autoptr(GPtrArray) surplus = unit_array_new();
    g_autoptr(GPtrArray) uncounted = unit_array_new();
    int64_t began = clock_steady();
    hand_out_tasks(cache, surplus, uncounted);
    int64_t locked = clock_steady() - began;
    FOR_EACH (struct unit, unit, uncounted)
        contents_take_census(cache, unit);

    /* After a power cut, a save that the index lacks counts as torn. So older checkpoints are
     * dropped only once the index has the newer ones. */
    if (surplus->len > 0 && persist_flush(cache, NULL) < 0)
        g_ptr_array_set_size(surplus, 0);
    FOR_EACH (struct unit, unit, surplus)
        (void)drop_unit(cache, unit, is_still_surplus,
                        "older than those kept, and not due to be mirrored");
    sweep_held(cache);
    began = clock_steady();
    if (room_wanted || began >= *room_at) {
        directory_note_running(cache->disk);
        writeback_sweep(cache->disk);
        room_make(cache, room_urgent);
        *room_at = clock_steady() + MAX(TICK, 20 * (clock_steady() - began));
    }
    persist_try_flush(cache);

    LOCK_SCOPE(&cache->lock);
    sample_rates(cache);
    cache->passes_done = cache->passes_begun;
    pthread_cond_broadcast(&cache->progress);
    return locked;
}

/* Locked. */
static bool is_active(const struct cache *cache)
{
    return cache->scheduler_wanted || cache->room_wanted || g_hash_table_size(cache->dirty) > 0 ||
           cache->mirror->upload_rate.bytes_per_second > 0 ||
           cache->mirror->download_rate.bytes_per_second > 0;
}

void *scheduler_run(void *context)
{
    struct cache *cache = context;
    int64_t room_at = 0;
    int64_t active_at = clock_steady();
    while (!cache->cancelled) {
        /* Calls on the mount need the lock too, so sleep ten times as long as it was held. */
        int64_t locked = scheduler_pass(cache, &room_at);
        clock_sleep(CLAMP(10 * locked, PAUSE_MIN, 2 * SECOND));
        LOCK_SCOPE(&cache->lock);
        active_at = is_active(cache) ? clock_steady() : active_at;
        int64_t pause = CLAMP((clock_steady() - active_at) / 8, TICK, IDLE_TICK);
        cache->scheduler_dozes = pause > TICK;
        if (!cache->scheduler_wanted && !cache->cancelled)
            clock_wait(&cache->scheduler_wake, &cache->lock, pause);
        active_at = cache->scheduler_wanted ? clock_steady() : active_at;
    }
    return NULL;
}
