#include "job/round_decide.h"

#include "base/scope.h"
#include "job/part_record.h"
#include "job/union.h"

/* What the leader waits for from each rank, in the order of arrival. */
enum awaited {
    AWAITED_ANSWER,
    AWAITED_UPLOAD,
    AWAITED_WORD,
    AWAITED_COUNT,
};

struct count {
    GArray *awaited[AWAITED_COUNT];
    GArray *lost;
    bool stale;
    bool silent; /* some awaited rank has sent no heartbeat for too long */
};

/* If a node cannot confirm its part, the part is known to belong to this save only if the name was
 * saved just once. */
static bool was_saved_once(const struct notice *notice, const struct round *round)
{
    for (unsigned rank = 0; rank < round->nodes; rank++) {
        const struct manifest *part = answer_part(&round->answers[rank]);
        if (part && part->part.resaved)
            return false;
    }
    return notice->series != NULL;
}

static void count_answers(const struct leader *leader, const struct notice *notice,
                          const struct round *round, int64_t now, struct count *count)
{
    bool saved_once = was_saved_once(notice, round);
    for (unsigned rank = 0; rank < round->nodes; rank++) {
        const struct answer *answer = &round->answers[rank];
        const struct manifest *part = answer_part(answer);
        bool absent = leader->present && !leader->present[rank];
        bool foreign = part && !(part->partial && part->part.rank == rank &&
                                 token_equal(&part->job, &leader->board->job));
        bool answered = part || answer->none;
        bool sure = !part || answer->sure || (absent && saved_once);
        enum awaited awaited = !answered                                 ? AWAITED_ANSWER
                               : part && part->state != MANIFEST_CURRENT ? AWAITED_UPLOAD
                               : !sure && (absent || notice->state == NOTICE_CONFIRM)
                                   ? AWAITED_WORD
                                   : AWAITED_COUNT;
        count->stale |= (answer->stale && !answer->sure) || (answer->none && part);
        if (foreign || (answer->lost && !(answer->sure && awaited == AWAITED_COUNT)) ||
            (absent && awaited != AWAITED_COUNT))
            g_array_append_val(count->lost, rank);
        if (awaited == AWAITED_COUNT)
            continue;
        g_array_append_val(count->awaited[awaited], rank);
        count->silent |= now - answer->heard_at > leader->host.patience + 2 * JOB_PERIOD;
    }
}

static int commit(const struct leader *leader, const struct notice *notice, struct round *round,
                  struct decision *decision, struct error *error)
{
    auto_record struct record *save = NULL;
    int rc = record_load(leader->store, notice->directory, notice->name, &save, error);
    decision->over = rc == 0 && !part_round_is_open(save, &round->id);
    if (rc < 0 || decision->over)
        return rc;

    g_autofree struct manifest **by_rank = g_new(struct manifest *, round->nodes);
    for (unsigned rank = 0; rank < round->nodes; rank++)
        by_rank[rank] = answer_part(&round->answers[rank]);
    struct parts parts = {leader->board,       notice, by_rank,
                          leader->names,       save,   leader->host.view,
                          leader->host.context};
    auto_manifest struct manifest *merged = NULL;
    g_autoptr(GPtrArray) rivals = manifest_array_new();
    rc = union_make(&parts, &merged, rivals, error);
    if (rc == 0)
        rc = leader->host.judge(leader->host.context, notice, merged,
                                record_find(save, MANIFEST_CURRENT), error);
    if (rc == UNION_NOT_WHOLE) {
        round->incomplete = g_strdup(error->message);
        return 0;
    }
    if (rc == 0)
        rc = round_publish(leader->store, &save, merged, rivals, clock_wall() + leader->host.trash,
                           error);
    /* If an object is missing, end the round. A new round uploads it again. */
    decision->over = rc == 0 || rc == OBJECT_GONE;
    return decision->over ? 0 : rc;
}

static bool has_parts(const struct round *round)
{
    for (unsigned rank = 0; rank < round->nodes; rank++)
        if (answer_part(&round->answers[rank]))
            return true;
    return false;
}

/* A later write can still complete the save, unless it is gone, the writers have stopped or a newer
 * checkpoint has committed. */
static void judge_incomplete(const struct leader *leader, const struct notice *notice,
                             const struct round *round, struct decision *decision)
{
    bool hopeless = !has_parts(round) || leader->board->closing ||
                    board_supersedes(leader->board, notice, true);
    *decision = (struct decision){hopeless, hopeless ? NOTICE_TORN : notice->state,
                                  g_strdup(round->incomplete), true};
}

/* Returns whether it is ready to commit. */
static bool judge_count(const struct leader *leader, const struct notice *notice,
                        const struct count *count, struct decision *decision)
{
    static const char *const wants[AWAITED_COUNT] = {"an answer from", "the upload of",
                                                     "a confirmation from"};
    if (count->lost->len > 0) {
        g_autofree char *ranks = message_name_ranks(count->lost, leader->names);
        *decision = (struct decision){true, NOTICE_TORN,
                                      g_strdup_printf("the part of %s is lost", ranks), false};
        return false;
    }
    *decision = (struct decision){count->stale, NOTICE_OPEN, NULL, false};
    if (count->stale)
        return false;

    g_autoptr(GString) why = g_string_new(NULL);
    for (int awaited = 0; awaited < AWAITED_COUNT; awaited++) {
        g_autofree char *ranks = message_name_ranks(count->awaited[awaited], leader->names);
        if (count->awaited[awaited]->len > 0)
            g_string_append_printf(why, "%s %s %s", why->len ? ", and" : "waiting for",
                                   wants[awaited], ranks);
    }
    if (why->len == 0 && notice->state == NOTICE_CONFIRM)
        return true;
    decision->state = count->awaited[AWAITED_ANSWER]->len > 0 ? NOTICE_DUE : NOTICE_CONFIRM;
    decision->why = why->len ? g_strdup(why->str) : NULL;
    decision->stalled = count->silent;
    return false;
}

/* An earlier leader may have committed or ended the round without updating the board. */
static int check_inherited(const struct leader *leader, const struct notice *notice,
                           struct round *round, struct decision *decision, struct error *error)
{
    auto_record struct record *save = NULL;
    int rc = record_load(leader->store, notice->directory, notice->name, &save, error);
    round->checked = rc == 0;
    decision->over = rc == 0 && !part_round_is_open(save, &round->id);
    return rc;
}

int round_decide(const struct leader *leader, const struct notice *notice, struct round *round,
                 int64_t now, struct decision *decision, struct error *error)
{
    *decision = (struct decision){.state = NOTICE_OPEN};
    int rc = round->checked ? 0 : check_inherited(leader, notice, round, decision, error);
    if (rc == 0 && !decision->over)
        rc = round_tally(leader->store, notice, round, now, error);
    if (rc < 0 || decision->over)
        return rc;

    g_autoptr(GArray) answers = g_array_new(false, false, sizeof(unsigned));
    g_autoptr(GArray) uploads = g_array_new(false, false, sizeof(unsigned));
    g_autoptr(GArray) words = g_array_new(false, false, sizeof(unsigned));
    g_autoptr(GArray) lost = g_array_new(false, false, sizeof(unsigned));
    struct count count = {.awaited = {answers, uploads, words}, .lost = lost};
    count_answers(leader, notice, round, now, &count);
    if (!judge_count(leader, notice, &count, decision))
        return 0;
    if (!round->incomplete)
        rc = commit(leader, notice, round, decision, error);
    if (round->incomplete)
        judge_incomplete(leader, notice, round, decision);
    return rc;
}
