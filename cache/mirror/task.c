#include "cache/mirror/task.h"

#include "backends/archive/archive.h"
#include "cache/model/contents.h"
#include "cache/model/part.h"

struct manifest *task_retiree(const struct cache *cache, const struct unit *unit)
{
    struct manifest *conflict = record_find(unit->record, MANIFEST_CONFLICT);
    if (conflict &&
        (unit_is_removed_by_name(unit) || token_equal(&conflict->writer, &cache->disk->id)))
        return conflict;
    return unit_current(unit);
}

uint64_t task_bytes_to_send(struct cache *cache, const struct unit *unit)
{
    const struct manifest *manifest = unit->sending ? unit->sending : unit->sealed;
    uint64_t bytes = 0;
    if (manifest)
        FOR_EACH (struct entry, entry, manifest->entries)
            if (entry->size > 0 && !contents_source(cache, &entry->content))
                bytes += entry->size;
    return bytes;
}

static bool is_recent(const struct cache *cache, int64_t time)
{
    return clock_steady() - time < state_long_quiet(cache) + SECOND;
}

static enum task retirement(struct cache *cache, const struct unit *unit, bool renamed)
{
    if (unit_is_dirty(unit))
        return TASK_DORMANT;
    if (unit->kind == KIND_CHECKPOINT && unit_current(unit))
        return renamed || unit->plan.action == ACTION_RETIRE ? TASK_RETIRE : TASK_DORMANT;
    /* Wait a little, so that a file that is deleted and then written again stays in the archive
     * meanwhile. */
    if (clock_steady() - unit->touched_at < cache->config->settle && !unit_is_removed_by_name(unit))
        return TASK_DEFERRED;

    return TASK_RETIRE;
}

/* Returns TASK_NONE once nothing more is to be removed from the archive. */
static enum task task_of_removed(struct cache *cache, const struct unit *unit)
{
    if (unit->superseded && !unit->sending)
        return unit->record && membership_sharing(cache, unit->directory) ? TASK_DORMANT
                                                                          : TASK_NONE;
    const struct manifest *retiree = task_retiree(cache, unit);
    const struct manifest *last = unit->sealed    ? unit->sealed
                                  : unit->sending ? unit->sending
                                                  : retiree;
    enum succession succession = last ? contents_succession(cache, unit, last) : SUCCESSION_NONE;
    /* A pinned checkpoint that a framework rotates away is still uploaded, so that it reaches the
     * trash. */
    bool pinned = unit->sealed && unit->sealed->pinned && !unit->record;
    bool owed = unit_is_save(unit) && (unit_is_submitted(unit) || (!unit_is_removed_by_name(unit) &&
                                                                   (unit_is_due(unit) || pinned)));
    if (succession == SUCCESSION_PENDING ||
        (succession == SUCCESSION_UNSETTLED && is_recent(cache, unit->touched_at)))
        return TASK_DEFERRED;
    if (owed && succession != SUCCESSION_COMPLETE)
        return TASK_COMMIT;
    if (succession == SUCCESSION_UNSETTLED || unit->plan.occupied)
        return TASK_DORMANT;
    if (unit->sealed || unit->sending)
        return TASK_RELEASE;
    return retiree || unit->foreign ? retirement(cache, unit, succession == SUCCESSION_COMPLETE)
                                    : TASK_NONE;
}

static enum task task_of_present(struct cache *cache, const struct unit *unit)
{
    if (!unit_is_due(unit) && !unit->sending)
        return TASK_NONE;
    /* If the old generation was renamed, let it be copied to its new name before this commit
     * replaces its objects. */
    const struct manifest *current = unit_current(unit);
    if (current && !unit->sending && is_recent(cache, unit->sealed_at) &&
        contents_succession(cache, unit, current) == SUCCESSION_PENDING)
        return TASK_DEFERRED;
    return TASK_COMMIT;
}

static bool wants_tidying(struct cache *cache, const struct unit *unit)
{
    int64_t now = clock_wall();
    if (!unit->tidy_at || unit->tidy_at > now || unit->sending)
        return false;
    /* The question comes up again when its task has ended. */
    if (unit->task.busy)
        return false;
    g_autoptr(GHashTable) needed = contents_needed_from(cache, unit);
    return archive_is_untidy(
        cache->store, unit->record,
        &(struct tidying){cache->disk->id, now, needed, NULL, unit_is_supplanted(cache, unit)});
}

/* Whether renamed stubs still find their objects through this unit's record. */
static bool supplies_stubs(struct cache *cache, const struct unit *unit)
{
    if (unit->record)
        FOR_EACH (struct manifest, manifest, unit->record->manifests)
            if (contents_are_moving(cache, unit, manifest))
                return true;
    return false;
}

/* The task for a unit that holds a part. `ordinary` is the task that it would have outside a
 * job. */
static enum task task_of_part(struct cache *cache, const struct unit *unit, enum task ordinary)
{
    if (unit->sending)
        return unit_is_submitted(unit) && unit->part.delivered ? TASK_DEFERRED : TASK_COMMIT;
    const struct membership *membership = membership_of(cache, unit);
    if (!unit_is_removed(unit))
        return unit_is_due(unit) || !unit->part.resting ? TASK_DEFERRED : TASK_DORMANT;
    if (!membership)
        return TASK_RELEASE;
    /* Only rank 0 may give up a save. */
    return membership->rank > 0 ? TASK_DORMANT : ordinary == TASK_COMMIT ? TASK_DEFERRED : ordinary;
}

enum task task_of(struct cache *cache, const struct unit *unit)
{
    CHECK_LOCKED(cache);
    if (unit->aside)
        return TASK_NONE;
    if (contents_await_census(unit))
        return TASK_DEFERRED;
    enum task task = TASK_NONE;
    if (!cache->config->read_only) {
        /* Clean up first, because a unit can track only one abandoned upload. */
        if (unit->abandoned)
            return TASK_ABANDON;
        task = unit_is_removed(unit) ? task_of_removed(cache, unit) : task_of_present(cache, unit);
        if (unit_is_part(unit) || unit_is_submitted(unit))
            task = task_of_part(cache, unit, task);
        if (task_is_pending(task))
            return task;
        if (wants_tidying(cache, unit))
            return TASK_TIDY;
    }
    if ((unit->plan.evict_wanted || unit->plan.action == ACTION_EVICT) && unit_is_whole(unit) &&
        unit_is_archived(unit))
        return TASK_EVICT;
    if (task == TASK_DORMANT || unit->tidy_at || unit->plan.evict_wanted)
        return TASK_DORMANT;
    bool unused = unit->members->len == 0 && !unit->abandoned && !unit->sealed &&
                  !unit_is_dirty(unit) && !record_find(unit->record, MANIFEST_CONFLICT);
    return !unused ? TASK_NONE : supplies_stubs(cache, unit) ? TASK_DORMANT : TASK_FORGET;
}
