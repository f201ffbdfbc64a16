#include "cache/policy/policy.h"

#include <glib.h>

#include "base/clock.h"

#define QUIET_INTERVALS 3
#define QUIET_MIN (10 * MINUTE)

static bool has_gone_quiet(const struct policy_series *series)
{
    return series->idle >= MAX(QUIET_MIN, QUIET_INTERVALS * series->interval);
}

static enum action plan_removed(const struct policy_series *series,
                                const struct policy_checkpoint *checkpoint, bool newer_committed)
{
    if (!checkpoint->committed)
        return ACTION_KEEP;
    return newer_committed || checkpoint->forced || series->run_removed ? ACTION_RETIRE
                                                                        : ACTION_STAY_VISIBLE;
}

static enum action plan_older(const struct policy_checkpoint *checkpoint)
{
    if (checkpoint->archived)
        return checkpoint->evicted ? ACTION_KEEP : ACTION_EVICT;
    if (checkpoint->due || checkpoint->committed)
        return ACTION_EVICT_LATER;
    return checkpoint->protected ? ACTION_MIRROR_PROTECTED : ACTION_DROP;
}

void policy_plan(const struct policy_series *series, enum action *actions)
{
    unsigned newer = 0;
    bool newer_committed = false;
    for (size_t i = series->count; i-- > 0;) {
        const struct policy_checkpoint *checkpoint = &series->checkpoints[i];
        actions[i] = ACTION_KEEP;
        if (checkpoint->removed) {
            actions[i] = plan_removed(series, checkpoint, newer_committed);
        } else if (!checkpoint->unsettled) {
            if (newer >= series->keep)
                actions[i] = plan_older(checkpoint);
            else if (newer == 0 && !checkpoint->due && !checkpoint->committed &&
                     has_gone_quiet(series))
                actions[i] = ACTION_MIRROR_NEWEST;
            newer++;
        }
        newer_committed |=
            checkpoint->committed && !checkpoint->doubtful && actions[i] != ACTION_RETIRE;
    }
}

bool policy_is_nth(unsigned since_due, unsigned mirror_every)
{
    return since_due >= mirror_every;
}

int64_t policy_usual_interval(int64_t usual, int64_t latest)
{
    if (latest <= 0)
        return usual;
    /* Limit the effect of one long gap, such as a weekend between two jobs. */
    return usual ? usual + (MIN(latest, 4 * usual + MINUTE) - usual) / 2 : latest;
}

uint64_t policy_recent_largest(uint64_t largest, uint64_t latest)
{
    return MAX(latest, largest - largest / 4);
}

uint64_t policy_reserve(uint64_t largest_save)
{
    return largest_save + largest_save / 4;
}

static bool is_discardable(const struct room_candidate *candidate)
{
    return candidate->class == ROOM_DISCARDED || candidate->class == ROOM_TORN;
}

static void make_room_ahead(struct room_candidate *candidates, size_t count, uint64_t shortfall)
{
    uint64_t planned = 0;
    uint64_t prompt = 0; /* the bytes of `planned` that can be freed without an upload */
    for (enum room_class class = ROOM_FETCHED; class <= ROOM_UNARCHIVED; class ++)
        for (size_t i = 0; i < count && planned < shortfall; i++) {
            struct room_candidate *candidate = &candidates[i];
            if (candidate->class != class || class == ROOM_TORN)
                continue;
            if (!candidate->in_use)
                candidate->action = class == ROOM_DISCARDED ? ROOM_DISCARD : ROOM_EVICT;
            bool stalled = candidate->stalled && class != ROOM_DISCARDED;
            planned += stalled ? 0 : candidate->bytes;
            prompt += stalled || class == ROOM_UNARCHIVED ? 0 : candidate->bytes;
        }

    for (size_t i = 0; i < count && prompt < shortfall; i++)
        if (candidates[i].class == ROOM_UNARCHIVED && candidates[i].skippable) {
            candidates[i].action = ROOM_DISCARD;
            prompt += candidates[i].bytes;
        }
}

/* The order of giving things up for a reader. Fetched data that is in use comes after torn saves,
 * and before anything that must be uploaded first. */
static int rank_for_reader(const struct room_candidate *candidate)
{
    return candidate->in_use && candidate->class == ROOM_FETCHED ? 2 * ROOM_TORN + 1
                                                                 : 2 * (int)candidate->class;
}

static void make_room_for_reader(struct room_candidate *candidates, size_t count, uint64_t wanted)
{
    uint64_t planned = 0;
    for (int rank = 0; rank <= 2 * ROOM_UNARCHIVED; rank++)
        for (size_t i = 0; i < count && planned < wanted; i++) {
            struct room_candidate *candidate = &candidates[i];
            if (rank_for_reader(candidate) != rank)
                continue;
            if (candidate->action == ROOM_LEAVE)
                candidate->action = is_discardable(candidate) ? ROOM_DISCARD : ROOM_EVICT;
            planned += candidate->stalled && !is_discardable(candidate) ? 0 : candidate->bytes;
        }
}

static void free_inodes(struct room_candidate *candidates, size_t count,
                        const struct shortage *shortage)
{
    uint64_t planned = 0;
    enum room_class last = shortage->urgent ? ROOM_TORN : ROOM_DISCARDED;
    for (enum room_class class = ROOM_DISCARDED; class <= last; class ++)
        for (size_t i = 0; i < count && planned < shortage->inodes; i++)
            if (candidates[i].class == class && is_discardable(&candidates[i])) {
                candidates[i].action = ROOM_DISCARD;
                planned += candidates[i].inodes;
            }
}

void policy_make_room(struct room_candidate *candidates, size_t count,
                      const struct shortage *shortage)
{
    for (size_t i = 0; i < count; i++)
        candidates[i].action = ROOM_LEAVE;
    make_room_ahead(candidates, count, shortage->bytes);
    make_room_for_reader(candidates, count, shortage->urgent_bytes);
    free_inodes(candidates, count, shortage);
}
