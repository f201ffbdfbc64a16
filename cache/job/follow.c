#include "cache/job/follow.h"

#include "base/path.h"
#include "cache/job/part_status.h"
#include "cache/listing/merge.h"
#include "cache/model/drop.h"
#include "cache/model/folder.h"
#include "cache/model/part.h"
#include "cache/model/replicas.h"
#include "cache/seal/assign.h"
#include "cache/seal/set_aside.h"

#define REQUEST_INTERVAL_MAX (10 * MINUTE)

struct follower {
    struct cache *cache;
    struct membership *membership;
    const struct board *board;
    int64_t read_at;
    int64_t now;
};

/* What has been done about the notice of one save. */
struct notice_progress {
    int64_t sequence; /* of the notice that was dealt with */
    int64_t open_since;
};

static struct notice_progress *progress_of(const struct follower *follower,
                                           const struct notice *notice)
{
    char *key = unit_key(notice->directory, notice->name, notice_kind(notice));
    struct notice_progress *progress = g_hash_table_lookup(follower->membership->notices, key);
    if (progress)
        g_free(key);
    else
        g_hash_table_insert(follower->membership->notices, key,
                            progress = g_new0(struct notice_progress, 1));
    return progress;
}

static bool is_shown(struct cache *cache, const struct notice *notice)
{
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit =
        unit_find(cache, notice->directory, notice->name, notice_kind(notice));
    if (notice->state == NOTICE_COMMITTED)
        return unit && token_equal(&unit->base, &notice->token);
    return !unit || !unit->base.text[0];
}

static int show_settled(const struct follower *follower, const struct notice *notice,
                        struct error *error)
{
    struct notice_progress *progress = progress_of(follower, notice);
    if (follower->membership->roster && notice->state == NOTICE_COMMITTED &&
        progress->sequence != notice->sequence) {
        LOCK_SCOPE(&follower->cache->lock);
        part_status_prepare(follower->cache, follower->board, notice);
    }
    int rc = progress->sequence == notice->sequence || is_shown(follower->cache, notice)
                 ? 0
                 : merge_save(follower->cache, notice->directory, notice->name, error);
    if (rc == 0)
        progress->sequence = notice->sequence;
    return rc == UNIT_CHANGED ? 0 : rc;
}

static int answer(const struct follower *follower, const struct notice *notice, struct error *error)
{
    struct notice_progress *progress = progress_of(follower, notice);
    if (progress->sequence != notice->sequence && notice->state != NOTICE_CONFIRM)
        *progress = (struct notice_progress){notice->sequence, follower->now};
    enum part_status part_status;
    {
        LOCK_SCOPE(&follower->cache->lock);
        part_status_prepare(follower->cache, follower->board, notice);
        if (!notice_has_round(notice))
            return 0;
        part_status = part_status_of(follower->cache, follower->membership, notice,
                                     follower->now - progress->open_since);
    }
    return member_answer(&follower->membership->member, notice, part_status, follower->now, error);
}

/* If notices were trimmed from the board before this node saw them, lists the run instead. */
static void catch_up(const struct follower *follower)
{
    struct membership *membership = follower->membership;
    if (follower->board->trimmed == membership->trimmed)
        return;
    int64_t dealt_with = 0;
    FOR_EACH_VALUE (struct notice_progress, progress, membership->notices)
        dealt_with = MAX(dealt_with, progress->sequence);
    membership->trimmed = follower->board->trimmed;
    if (g_hash_table_size(membership->notices) > 16 * follower->board->notices->len)
        g_hash_table_remove_all(membership->notices);
    LOCK_SCOPE(&follower->cache->lock);
    if (dealt_with < membership->trimmed)
        FOR_EACH_VALUE (struct folder, folder, follower->cache->folders)
            if (path_within(folder->path, membership->run) && folder->state != FOLDER_UNFILLED)
                folder_request(follower->cache, folder->path);
}

enum part_action {
    PART_ACTION_NONE,
    PART_ACTION_LEARN_OUTCOME,
    PART_ACTION_DROP,
    PART_ACTION_SET_ASIDE,
    PART_ACTION_REQUEST_ROUND,
};

static void note_awaited(const struct follower *follower, struct unit *unit,
                         const struct notice *notice)
{
    const struct membership *membership = follower->membership;
    const struct cache *cache = follower->cache;
    bool live = notice && !notice_is_settled(notice);
    bool silence = follower->now - MAX(membership->heard_at, unit->touched_at) >
                   cache->config->store.timeout + 3 * JOB_PERIOD + state_long_quiet(cache);
    unit->part.stalled = silence || (live && notice->stalled);
    const char *why = live && notice->why && !silence ? notice->why
                      : membership->rank > 0          ? "waiting for rank 0"
                                                      : "waiting for the other nodes";
    g_free(unit->awaited);
    unit->awaited = unit->part.resting && !unit_is_due(unit) ? NULL : g_strdup(why);
}

/* Decides whether to ask rank 0 for a round. Rank 0 may not know of the save, or may lack the
 * marker file that this node has. */
static enum part_action consider_asking(const struct follower *follower, struct unit *unit,
                                        bool overlooked)
{
    int64_t patience = state_long_quiet(follower->cache);
    bool urged = follower->now - follower->membership->flushing_at < 2 * SECOND;
    bool wanted = unit_is_due(unit) || unit->sealed->pinned ||
                  (overlooked && (urged || follower->read_at > unit->sealed_at + patience));
    if (follower->membership->leader || !wanted || follower->now < unit->part.request_at)
        return PART_ACTION_NONE;
    int64_t interval = MAX(patience, SECOND) << MIN(unit->part.requests, 10U);
    unit->part.requests++;
    unit->part.request_at = follower->now + MIN(interval, REQUEST_INTERVAL_MAX);
    return PART_ACTION_REQUEST_ROUND;
}

/* A settled notice may be about an earlier save of the same name. It applies to this part if the
 * part existed before the notice was settled, or if the series has a newer save on the board. */
static enum part_action act_on_settled(const struct follower *follower, struct unit *unit,
                                       const struct notice *notice)
{
    bool meant = unit->part.seen_on_board || board_supersedes(follower->board, notice, false);
    if (notice->state == NOTICE_TORN && (meant || follower->membership->leader))
        return PART_ACTION_SET_ASIDE;
    if (notice->state != NOTICE_SKIP || !notice->series)
        return consider_asking(follower, unit, true);
    unit->part.resting = true;
    return meant && !follower->membership->leader ? PART_ACTION_DROP
                                                  : consider_asking(follower, unit, false);
}

static enum part_action choose_action(const struct follower *follower, struct unit *unit,
                                      const struct notice *notice)
{
    if (unit_is_submitted(unit)) {
        if (!notice || !notice_has_round(notice) ||
            !token_equal(&notice->token, &unit->sending->round))
            return follower->now >= unit->part.settle_at ? PART_ACTION_LEARN_OUTCOME
                                                         : PART_ACTION_NONE;
        return notice->stalled && unit_is_whole(unit) && part_has_changed(unit)
                   ? consider_asking(follower, unit, true)
                   : PART_ACTION_NONE;
    }
    if (!unit_is_part(unit) || unit_is_dirty(unit) || unit_is_torn(unit) ||
        follower->read_at < unit->sealed_at)
        return PART_ACTION_NONE;
    unit->part.resting = false;
    if (!notice)
        return consider_asking(follower, unit, true);
    if (notice_is_settled(notice))
        return act_on_settled(follower, unit, notice);

    unit->part.seen_on_board = true;
    bool doubted = notice->state == NOTICE_OPEN && !notice->why;
    bool can_vouch = doubted && unit->sealed->part.proven && unit->sealed->marker &&
                     !follower->membership->leader;
    unit->part.resting = notice->state == NOTICE_HELD || (doubted && !can_vouch);
    return notice_has_round(notice) ? PART_ACTION_NONE : consider_asking(follower, unit, can_vouch);
}

static bool is_skipped(struct cache *cache G_GNUC_UNUSED, struct unit *unit)
{
    return unit_is_part(unit) && unit->part.resting && !unit_is_dirty(unit) && !unit->sending &&
           !unit->abandoned;
}

static int tend(const struct follower *follower, struct unit *unit, struct error *error)
{
    struct cache *cache = follower->cache;
    const struct notice *notice =
        notice_find(follower->board->notices, unit->directory, unit->name);
    struct notice *round_request = NULL;
    enum part_action action;
    {
        LOCK_SCOPE(&cache->lock);
        action = unit_is_forgotten(unit) ? PART_ACTION_NONE : choose_action(follower, unit, notice);
        if (unit_is_part(unit))
            note_awaited(follower, unit, notice);
        if (action == PART_ACTION_REQUEST_ROUND)
            round_request = part_notice(unit, NOTICE_DUE);
        if (!follower->membership->leader && !unit_needs_watching(unit))
            g_hash_table_remove(follower->membership->watched, unit);
    }
    /* Among peers, a save that the board gives up may only have been renamed. */
    if ((action == PART_ACTION_DROP || action == PART_ACTION_SET_ASIDE) &&
        follower->board->state == BOARD_RUNNING &&
        !cache->peers->catch_up(cache, follower->membership->run))
        return 0;
    int rc = 0;
    if (action == PART_ACTION_LEARN_OUTCOME) {
        rc = merge_save(cache, unit->directory, unit->name, error);
        LOCK_SCOPE(&cache->lock);
        unit->part.settle_at = rc == 0 && unit_is_submitted(unit) ? follower->now + JOB_PERIOD : 0;
    } else if (action == PART_ACTION_DROP) {
        (void)drop_unit(cache, unit, is_skipped, "rank 0 has dropped or removed it");
    } else if (action == PART_ACTION_SET_ASIDE) {
        rc = aside_own(cache, unit, notice->why ? notice->why : "rank 0's part of it is torn",
                       error);
    } else if (action == PART_ACTION_REQUEST_ROUND) {
        rc = member_request_round(&follower->membership->member, round_request, error);
    }
    notice_free(round_request);
    return rc == UNIT_CHANGED ? 0 : rc;
}

static GPtrArray *list_watched(struct cache *cache, const struct membership *membership)
{
    GPtrArray *units = unit_array_new();
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct unit, unit, membership->watched)
        g_ptr_array_add(units, unit_ref(unit));
    return units;
}

static int send_request(const struct follower *follower, struct error *error)
{
    struct membership *membership = follower->membership;
    enum job_request request;
    {
        LOCK_SCOPE(&follower->cache->lock);
        if (membership->request_sent_at && follower->board->flushes > membership->request_flushes) {
            membership->flushed_for = membership->request_began;
            membership->closed = membership->request == REQUEST_CLOSE;
            membership->request_began = membership->request_sent_at = 0;
        }
        if (follower->now - membership->waited_at > JOB_PERIOD)
            membership->request_began = membership->request_sent_at = 0;
        if (!membership->request_began || follower->read_at < membership->request_began ||
            (membership->request_sent_at &&
             follower->now - membership->request_sent_at < JOB_PERIOD))
            return 0;
        if (!membership->request_sent_at)
            membership->request_flushes = follower->board->flushes;
        membership->request_sent_at = follower->now;
        request = membership->request;
    }
    if (!membership->leader)
        return member_request(&membership->member, request, error);
    membership->leader->requests[request] = follower->now;
    return 0;
}

int follow_board(struct cache *cache, struct membership *membership, int64_t read_at,
                 struct error *error)
{
    struct follower follower = {cache, membership, membership->board, read_at, clock_steady()};
    if (board_has_round(membership->board))
        assign_changes(cache);
    catch_up(&follower);
    int rc = 0;
    g_autoptr(GPtrArray) units = list_watched(cache, membership);
    FOR_EACH (struct unit, unit, units)
        if (rc == 0)
            rc = tend(&follower, unit, error);
    FOR_EACH (struct notice, notice, membership->board->notices)
        if (rc == 0)
            rc = notice_is_settled(notice) ? show_settled(&follower, notice, error)
                                           : answer(&follower, notice, error);
    return rc < 0 ? rc : send_request(&follower, error);
}

/* An upload that is still going on cannot have been committed. */
static void stop_upload(struct cache *cache, struct unit *unit)
{
    unit->task.upload_cancelled = true;
    if (!unit_claim(cache, unit))
        return;
    if (!unit->part.delivered && !unit->abandoned)
        unit_abandon_upload(cache, unit);
    unit_unclaim(cache, unit);
}

static bool may_drop_carried(struct cache *cache, struct unit *unit)
{
    if (unit_is_dirty(unit) || (unit->sending && unit->abandoned) ||
        !replicas_of_unit(cache, unit, KEPT_CARRIED))
        return false;
    /* Whatever the archive has under the name must stay there. */
    unit->base = (struct token){""};
    return true;
}

static bool is_carried(struct cache *cache, const struct unit *unit)
{
    LOCK_SCOPE(&cache->lock);
    return replicas_of_unit(cache, unit, KEPT_CARRIED) != NULL;
}

/* Reads the record first, because the part may have been committed without this node knowing. */
static int wind_up_unit(struct cache *cache, struct membership *membership, struct unit *unit,
                        struct error *error)
{
    bool submitted;
    {
        LOCK_SCOPE(&cache->lock);
        if (!unit_is_dirty(unit) && !unit_is_part(unit)) {
            g_hash_table_remove(membership->watched, unit);
            return 0;
        }
        if (unit_is_dirty(unit))
            return UNIT_CHANGED;
        if (unit_is_submitted(unit) && unit->task.busy &&
            replicas_of_unit(cache, unit, KEPT_CARRIED))
            stop_upload(cache, unit);
        submitted = unit_is_submitted(unit);
    }
    int rc = submitted ? merge_save(cache, unit->directory, unit->name, error) : 0;
    if (rc == 0 && is_carried(cache, unit))
        return drop_unit(cache, unit, may_drop_carried, NULL) < 0 ? UNIT_CHANGED : 0;
    return rc < 0 ? rc
                  : aside_own(cache, unit, "its job ended before all of its parts were archived",
                              error);
}

bool follow_wind_up(struct cache *cache, struct membership *membership)
{
    int64_t now = clock_steady();
    if (now - membership->failed_at < SECOND)
        return false;
    /* The second pass stops watching the units that the first pass set aside. */
    for (int pass = 0; pass < 2; pass++) {
        g_autoptr(GPtrArray) units = list_watched(cache, membership);
        FOR_EACH (struct unit, unit, units) {
            struct error error;
            int rc = wind_up_unit(cache, membership, unit, &error);
            if (rc == 0 || rc == UNIT_CHANGED)
                continue;
            state_report(cache, "job %s on /%s: %s", membership->id, membership->run,
                         error.message);
            LOCK_SCOPE(&cache->lock);
            membership->failed_at = now;
            return false;
        }
    }
    LOCK_SCOPE(&cache->lock);
    return g_hash_table_size(membership->watched) == 0;
}
