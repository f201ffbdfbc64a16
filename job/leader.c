#include "job/leader.h"

#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"
#include "job/round_decide.h"

/* How many settled notices stay on the board. A member that misses more lists the run instead. */
#define SETTLED_KEPT 64

struct leader *leader_new(struct store *store, const char *run, const struct token *identity,
                          const GPtrArray *names, const struct leader_host *host)
{
    struct leader leader = {
        .store = store,
        .host = *host,
        .run = g_strdup(run),
        .identity = *identity,
        .names = text_array_copy(names),
        .reports = notice_array_new(),
        .rounds = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)round_free),
    };
    return g_memdup2(&leader, sizeof leader);
}

void leader_free(struct leader *leader)
{
    if (!leader)
        return;
    g_free(leader->run);
    g_ptr_array_unref(leader->names);
    board_unref(leader->board);
    g_ptr_array_unref(leader->reports);
    g_hash_table_unref(leader->rounds);
    g_free(leader);
}

static struct round *round_of(struct leader *leader, const struct notice *notice, int64_t now)
{
    struct round *round = g_hash_table_lookup(leader->rounds, notice->token.text);
    if (!round) {
        round = round_new(&notice->token, leader->board->nodes, now);
        g_hash_table_insert(leader->rounds, round->id.text, round);
    }
    return round;
}

/* Whether a request for the save should start a round. An open round is replaced only if its parts
 * did not make a whole save. */
static bool wants_round(const struct leader *leader, const struct notice *posted)
{
    if (!posted || !notice_has_round(posted))
        return true;
    const struct round *round = g_hash_table_lookup(leader->rounds, posted->token.text);
    return round && round->incomplete;
}

static bool is_news(const struct leader *leader, const struct notice *save)
{
    const struct notice *posted = notice_find(leader->board->notices, save->directory, save->name);
    if (save->state == NOTICE_DUE)
        return wants_round(leader, posted);
    /* The next job ends the round of a save that it carries over. */
    if (posted && notice_has_round(posted))
        return save->state >= NOTICE_SKIP || leader->present;
    return !posted || posted->state != save->state || !token_equal(&posted->token, &save->token) ||
           posted->marked != save->marked || !posted->why != !save->why;
}

bool leader_report(struct leader *leader, const struct notice *save)
{
    struct notice *earlier = notice_find(leader->reports, save->directory, save->name);
    if (earlier)
        g_ptr_array_remove(leader->reports, earlier);
    if (leader->board && !is_news(leader, save))
        return false;
    g_ptr_array_add(leader->reports, notice_copy(save));
    return true;
}

void leader_set_closing(struct leader *leader, bool closing)
{
    leader->changed |= leader->board->closing != closing;
    leader->board->closing = closing;
}

void leader_flushed(struct leader *leader)
{
    leader->requests[REQUEST_FLUSH] = leader->requests[REQUEST_CLOSE] = 0;
    leader->board->flushes++;
    leader->changed = true;
}

void leader_end(struct leader *leader)
{
    leader->board->state = BOARD_ENDED;
    leader->changed = true;
}

static void set_state(struct leader *leader, struct notice *notice, enum notice_state state)
{
    notice->state = state;
    notice->sequence = leader->board->sequence + 1;
    leader->changed = leader->news = true;
}

static void post(struct leader *leader, const struct notice *save)
{
    GPtrArray *notices = leader->board->notices;
    struct notice *notice = notice_copy(save);
    struct notice *earlier = notice_find(notices, save->directory, save->name);
    if (earlier)
        g_ptr_array_remove(notices, earlier);
    g_ptr_array_add(notices, notice);
    set_state(leader, notice, save->state);
}

/* Sets the notice's state to `failed`, unless the round turns out to have committed. */
static int close_round(struct leader *leader, struct notice *notice, enum notice_state failed,
                       int64_t now, struct error *error)
{
    auto_record struct record *record = NULL;
    struct round *round = round_of(leader, notice, now);
    round->closing = true;
    round->failed = failed;
    int rc = round_close(leader->store, notice, round, &record, error);
    if (rc < 0)
        return rc;
    g_hash_table_remove(leader->rounds, notice->token.text);
    bool committed = record_find_round(record, &notice->token) != NULL;
    const struct manifest *current = record_find(record, MANIFEST_CURRENT);
    set_state(leader, notice, !committed ? failed : current ? NOTICE_COMMITTED : NOTICE_SKIP);
    notice->token = committed && current ? current->id : (struct token){""};
    notice->stalled = false;
    if (notice->state != NOTICE_TORN)
        g_clear_pointer(&notice->why, g_free);
    leader->host.closed(leader->host.context, notice, record);
    return 0;
}

static int grant(struct leader *leader, const struct notice *save, int64_t now, struct error *error)
{
    struct notice *posted = notice_find(leader->board->notices, save->directory, save->name);
    if (!wants_round(leader, posted))
        return 0;
    int rc = posted && notice_has_round(posted)
                 ? close_round(leader, posted, NOTICE_OPEN, now, error)
                 : 0;
    struct notice opened = *save;
    opened.state = NOTICE_DUE;
    opened.token = token_new();
    opened.why = NULL;
    if (rc == 0)
        rc = round_open(leader->store, &opened, error);
    if (rc < 0)
        return rc;
    round_of(leader, &opened, now)->checked = true;
    post(leader, &opened);
    return 0;
}

static int apply_report(struct leader *leader, const struct notice *save, int64_t now,
                        struct error *error)
{
    struct notice *posted = notice_find(leader->board->notices, save->directory, save->name);
    if (!is_news(leader, save))
        return 0;
    if (save->state == NOTICE_DUE)
        return grant(leader, save, now, error);
    if (posted && notice_has_round(posted))
        return close_round(leader, posted, save->state, now, error);
    post(leader, save);
    return 0;
}

static int hear_round_request(struct leader *leader, json_t *json, int64_t now, struct error *error)
{
    struct notice *round_request = notice_from_json(json, leader->run);
    if (!round_request)
        return 0;
    /* Prefer rank 0's own notice of the save, which has the right order and all the names. */
    const struct notice *posted =
        notice_find(leader->board->notices, round_request->directory, round_request->name);
    bool own = posted && posted->state <= NOTICE_HELD;
    int rc = own && posted->why ? 0 : grant(leader, own ? posted : round_request, now, error);
    notice_free(round_request);
    return rc;
}

/* `equal` holds the objects of one request, by any number of nodes. */
static int hear(struct leader *leader, const GPtrArray *equal, int64_t now, struct error *error)
{
    const struct store_object *object = equal->pdata[0];
    json_auto_t *ask = NULL;
    int rc = message_read(leader->store, object->key, &ask, NULL, error);
    if (rc < 0 && rc != -EBADMSG)
        return rc == -ENOENT ? 0 : rc;
    rc = message_remove_all(leader->store, equal, error);
    if (rc < 0 ||
        g_strcmp0(json_string_value(json_object_get(ask, "job")), leader->board->job.text) != 0)
        return rc;
    const char *request = json_string_value(json_object_get(ask, "plea"));
    int index = request ? text_index(job_request_names, request) : -1;
    if (index >= 0)
        leader->requests[index] = now;
    leader->news |= index >= 0;
    return hear_round_request(leader, json_object_get(ask, "save"), now, error);
}

static int hear_all(struct leader *leader, const GPtrArray *listed, int64_t now,
                    struct error *error)
{
    int rc = 0;
    for (guint i = 0; rc == 0 && i < listed->len;) {
        const char *key = ((struct store_object *)listed->pdata[i])->key;
        g_autofree char *stem =
            g_strndup(key, (gsize)(path_name(key) - key) + strcspn(path_name(key), ".") + 1);
        g_autoptr(GPtrArray) equal = g_ptr_array_new();
        do
            g_ptr_array_add(equal, listed->pdata[i++]);
        while (i < listed->len &&
               g_str_has_prefix(((struct store_object *)listed->pdata[i])->key, stem));
        rc = g_str_has_suffix(key, ".ask") ? hear(leader, equal, now, error) : 0;
    }
    return rc;
}

static int check_board(struct leader *leader, const GPtrArray *listed, struct error *error)
{
    g_autofree char *key = board_key(leader->run);
    FOR_EACH (struct store_object, object, listed)
        if (leader->board && g_str_equal(object->key, key) &&
            g_strcmp0(object->etag, leader->board->etag) == 0)
            return 0;
    auto_board struct board *stored = NULL;
    int rc = board_load(leader->store, leader->run, &stored, error);
    if (rc < 0 && rc != -ENOENT)
        return rc;
    if (rc < 0 || !token_equal(&stored->leader, &leader->identity) || stored->state == BOARD_ENDED)
        return error_set(error, -ESTALE, "another job has taken the run over");
    if (!leader->board) {
        leader->board = g_steal_pointer(&stored);
        return 0;
    }
    /* The board changed but still names this leader, so the reply to our last write was lost. */
    g_free(leader->board->etag);
    leader->board->etag = g_steal_pointer(&stored->etag);
    return 0;
}

static int advance(struct leader *leader, struct notice *notice, int64_t now, struct error *error)
{
    struct round *round = round_of(leader, notice, now);
    if (round->closing)
        return close_round(leader, notice, round->failed, now, error);
    struct decision decision = {0};
    int rc = round_decide(leader, notice, round, now, &decision, error);
    g_autofree char *why = decision.why;
    if (rc < 0)
        return rc;
    if (g_strcmp0(why, notice->why) != 0 || decision.stalled != notice->stalled)
        leader->changed = leader->news = true;
    g_free(notice->why);
    notice->why = g_steal_pointer(&why);
    notice->stalled = decision.stalled;
    if (decision.over)
        return close_round(leader, notice, decision.state, now, error);
    if (decision.state != notice->state)
        set_state(leader, notice, decision.state);
    return 0;
}

static void trim(struct board *board)
{
    unsigned settled = 0;
    for (guint i = board->notices->len; i-- > 0;) {
        const struct notice *notice = board->notices->pdata[i];
        if (notice_is_settled(notice) && ++settled > SETTLED_KEPT) {
            board->trimmed = MAX(board->trimmed, notice->sequence);
            g_ptr_array_remove_index(board->notices, i);
        }
    }
}

/* While members are waiting, stores the board periodically even if it is unchanged, to show that
 * the leader is alive. */
static int store_board(struct leader *leader, int64_t now, struct error *error)
{
    bool awaited = leader->requests[REQUEST_FLUSH] || leader->requests[REQUEST_CLOSE];
    FOR_EACH (struct notice, notice, leader->board->notices)
        awaited |= notice_has_round(notice) || (notice->state == NOTICE_OPEN && notice->why);
    if (!leader->changed && !(awaited && now - leader->stored_at >= JOB_PERIOD))
        return 0;
    trim(leader->board);
    int rc = board_store(leader->store, leader->board, error);
    /* On a conflict, the next step reads the board to see whether it has another leader. */
    if (rc < 0)
        return rc == -ESTALE ? -EAGAIN : rc;
    leader->changed = false;
    leader->stored_at = now;
    return 0;
}

int leader_step(struct leader *leader, int64_t now, struct error *error)
{
    g_autofree char *folder = message_run_folder(leader->run);
    g_autoptr(GPtrArray) listed = NULL;
    leader->news = false;
    /* A waiting member repeats these requests, so one that has not been repeated has lapsed. */
    for (int request = REQUEST_FLUSH; request <= REQUEST_CLOSE; request++)
        if (now - leader->requests[request] > 3 * JOB_PERIOD)
            leader->requests[request] = 0;
    int rc = message_list(leader->store, folder, &listed, error);
    if (rc == 0)
        rc = check_board(leader, listed, error);
    while (rc == 0 && leader->reports->len > 0) {
        rc = apply_report(leader, leader->reports->pdata[0], now, error);
        if (rc == 0)
            g_ptr_array_remove_index(leader->reports, 0);
    }
    if (rc == 0 && !leader->present)
        rc = hear_all(leader, listed, now, error);
    if (rc < 0)
        return rc;

    /* A failure in one round does not stop the others from advancing. */
    struct error later;
    FOR_EACH (struct notice, notice, leader->board->notices) {
        int failure =
            notice_has_round(notice) ? advance(leader, notice, now, rc < 0 ? &later : error) : 0;
        rc = rc < 0 ? rc : failure == -ESTALE ? -EAGAIN : failure;
    }
    int stored = store_board(leader, now, rc < 0 ? &later : error);
    return rc < 0 ? rc : stored;
}
