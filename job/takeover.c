#include "job/takeover.h"

#include "base/scope.h"

void takeover_clear(struct takeover *takeover)
{
    leader_free(takeover->leader);
    g_free(takeover->present);
    g_clear_pointer(&takeover->candidates, g_ptr_array_unref);
    g_clear_pointer(&takeover->carried, g_ptr_array_unref);
    g_clear_pointer(&takeover->uncarried, g_ptr_array_unref);
}

static int compare_newest_first(const void *left, const void *right)
{
    int64_t first = (*(struct notice *const *)left)->order;
    int64_t second = (*(struct notice *const *)right)->order;
    return (first < second) - (first > second);
}

/* Prefers rank 0's notice of a save, since saves are ordered by rank 0's clock. */
static void add_candidate(GPtrArray *candidates, const struct notice *save, bool from_rank_0)
{
    struct notice *known = notice_find(candidates, save->directory, save->name);
    if (!known) {
        g_ptr_array_add(candidates, notice_copy(save));
        return;
    }
    known->order = from_rank_0 ? save->order : known->order;
    known->state = save->state == NOTICE_DUE ? NOTICE_DUE : known->state;
}

static void gather(struct takeover *takeover, const struct roll_call *roll_call,
                   const struct board *board)
{
    takeover->present = g_new0(bool, board->nodes);
    takeover->candidates = notice_array_new();
    /* An inherited round may fail, so its save is also a candidate for a new round. */
    FOR_EACH (struct notice, notice, board->notices)
        if (!notice_is_settled(notice)) {
            struct notice save = *notice;
            save.state = notice_has_round(notice) ? NOTICE_DUE : NOTICE_HELD;
            add_candidate(takeover->candidates, &save, true);
        }
    for (unsigned rank = 0; rank < roll_call->own.nodes; rank++) {
        const struct enrolment *node = &roll_call->roll[rank];
        if (!token_equal(&node->past_job, &board->job) || node->past_rank >= board->nodes)
            continue;
        takeover->present[node->past_rank] = true;
        FOR_EACH (struct notice, save, node->past_saves)
            add_candidate(takeover->candidates, save, node->past_rank == 0);
    }
    g_ptr_array_sort(takeover->candidates, compare_newest_first);
}

static void choose_carried(struct takeover *takeover, const struct roll_call *roll_call,
                           const struct board *board)
{
    bool can_carry = (roll_call->peers && !roll_call->old_ranks) || roll_call->own.nodes == 1;
    g_clear_pointer(&takeover->carried, g_ptr_array_unref);
    g_clear_pointer(&takeover->uncarried, g_ptr_array_unref);
    takeover->carried = carry_choose(roll_call, can_carry ? board : NULL);
    takeover->uncarried = carry_choose(roll_call, can_carry ? NULL : board);
}

/* 1 if there is no job to end. */
static int seize(struct takeover *takeover, const struct roll_call *roll_call,
                 const struct leader_host *host, struct error *error)
{
    auto_board struct board *board = NULL;
    int rc = board_load(roll_call->store, roll_call->run, &board, error);
    choose_carried(takeover, roll_call, board);
    if (rc < 0 || board->state == BOARD_ENDED)
        return rc < 0 && rc != -ENOENT ? rc : 1;
    board->leader = roll_call->own.attempt;
    board->state = BOARD_RECOVERING;
    board->closing = true;
    rc = board_store(roll_call->store, board, error);
    if (rc < 0)
        return rc == -ESTALE ? -EAGAIN : rc;

    takeover->seized = board->sequence;
    gather(takeover, roll_call, board);
    g_autoptr(GPtrArray) names = g_ptr_array_new();
    takeover->leader =
        leader_new(roll_call->store, roll_call->run, &roll_call->own.attempt, names, host);
    takeover->leader->present = takeover->present;
    return 0;
}

static bool awaits_newer(const struct leader *leader, const struct notice *save)
{
    FOR_EACH (struct notice, other, leader->board->notices)
        if (notice_has_round(other) && notice_precedes(save, other))
            return true;
    FOR_EACH (struct notice, other, leader->reports)
        if (notice_precedes(save, other))
            return true;
    return false;
}

/* A node may have saved the name again since the set was made. */
static bool has_newest_parts(const struct replica_set *set, const struct roll_call *roll_call)
{
    for (unsigned rank = 0; rank < roll_call->own.nodes; rank++) {
        const struct notice *own =
            notice_find(roll_call->roll[rank].past_saves, set->save->directory, set->save->name);
        if (own && !token_equal(&own->token, &set->id))
            return false;
    }
    return true;
}

static bool is_carried(const struct takeover *takeover, const struct roll_call *roll_call,
                       const struct notice *save)
{
    FOR_EACH (struct carried, carried, takeover->carried)
        if (notice_is_of(carried->set->save, save->directory, save->name)
                ? has_newest_parts(carried->set, roll_call)
                : save->state != NOTICE_DUE && notice_precedes(save, carried->set->save))
            return true;
    return false;
}

/* Returns whether the candidate needs no more attention. */
static bool consider(const struct takeover *takeover, const struct roll_call *roll_call,
                     struct notice *save)
{
    struct leader *leader = takeover->leader;
    const struct notice *posted = notice_find(leader->board->notices, save->directory, save->name);
    if (is_carried(takeover, roll_call, save)) {
        save->state = NOTICE_HELD;
        if (posted && notice_has_round(posted))
            leader_report(leader, save);
        return true;
    }
    if (posted && notice_has_round(posted))
        return false;
    /* Skip a settled save, unless the nodes may have saved it again since it was committed or
     * skipped. */
    if (posted && notice_is_settled(posted) &&
        (save->series ? posted->state != NOTICE_COMMITTED || posted->sequence > takeover->seized
                      : posted->state == NOTICE_TORN))
        return true;
    if (save->state != NOTICE_DUE && board_supersedes(leader->board, save, true))
        return true;
    if (save->state != NOTICE_DUE && awaits_newer(leader, save))
        return false;
    save->state = NOTICE_DUE;
    leader_report(leader, save);
    return true;
}

int takeover_step(struct takeover *takeover, const struct roll_call *roll_call,
                  const struct leader_host *host, int64_t now, struct error *error)
{
    int rc = takeover->leader ? 0 : seize(takeover, roll_call, host, error);
    if (rc != 0)
        return rc;
    struct leader *leader = takeover->leader;
    rc = leader_step(leader, now, error);
    if (rc < 0)
        return rc == -ESTALE ? -ECONNABORTED : rc;
    for (guint i = 0; i < takeover->candidates->len;) {
        if (consider(takeover, roll_call, takeover->candidates->pdata[i]))
            g_ptr_array_remove_index(takeover->candidates, i);
        else
            i++;
    }
    return takeover->candidates->len + leader->reports->len == 0 && !board_has_round(leader->board);
}

const struct notice *takeover_awaited(const struct takeover *takeover)
{
    const struct notice *awaited = NULL;
    if (takeover->leader && takeover->leader->board)
        FOR_EACH (struct notice, notice, takeover->leader->board->notices)
            if (notice_has_round(notice) && notice->why && (!awaited || notice->stalled))
                awaited = notice;
    return awaited;
}
