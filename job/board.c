#include "job/board.h"

#include "base/json.h"
#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"

static const char *const notice_states[] = {"open",      "held", "due",  "confirm",
                                            "committed", "skip", "torn", NULL};
static const char *const board_states[] = {"running", "recovering", "ended", NULL};

struct notice *notice_copy(const struct notice *notice)
{
    struct notice *copy = g_memdup2(notice, sizeof *notice);
    copy->directory = g_strdup(notice->directory);
    copy->name = g_strdup(notice->name);
    copy->series = g_strdup(notice->series);
    copy->covers = text_array_copy(notice->covers);
    copy->series_key = g_strdup(notice->series_key);
    copy->why = g_strdup(notice->why);
    return copy;
}

void notice_free(struct notice *notice)
{
    if (!notice)
        return;
    g_free(notice->directory);
    g_free(notice->name);
    g_free(notice->series);
    g_ptr_array_unref(notice->covers);
    g_free(notice->series_key);
    g_free(notice->why);
    g_free(notice);
}

GPtrArray *notice_array_new(void)
{
    return g_ptr_array_new_with_free_func((GDestroyNotify)notice_free);
}

bool notice_is_of(const struct notice *notice, const char *directory, const char *name)
{
    return g_str_equal(notice->name, name) && g_str_equal(notice->directory, directory);
}

char *notice_path(const struct notice *notice)
{
    return path_join(notice->directory,
                     notice->covers->len ? notice->covers->pdata[0] : notice->name);
}

struct notice *notice_find(const GPtrArray *notices, const char *directory, const char *name)
{
    FOR_EACH (struct notice, notice, notices)
        if (notice_is_of(notice, directory, name))
            return notice;
    return NULL;
}

bool notice_precedes(const struct notice *notice, const struct notice *later)
{
    return notice->series && later->order > notice->order &&
           g_strcmp0(later->series, notice->series) == 0 &&
           g_str_equal(later->directory, notice->directory);
}

bool board_supersedes(const struct board *board, const struct notice *notice, bool committed)
{
    FOR_EACH (struct notice, later, board->notices)
        if ((later->state == NOTICE_COMMITTED || (!committed && !notice_is_settled(later))) &&
            notice_precedes(notice, later))
            return true;
    return false;
}

json_t *notice_to_json(const struct notice *notice)
{
    return json_pack("{ss ss ss* sI sI so ss sb ss ss ss* sb sI}", "directory", notice->directory,
                     "name", notice->name, "series", notice->series, "step",
                     (json_int_t)notice->step, "order", (json_int_t)notice->order, "covers",
                     json_from_strings(notice->covers), "kin", notice->series_key, "marked",
                     notice->marked, "state", notice_states[notice->state], "token",
                     notice->token.text, "why", notice->why, "stalled", notice->stalled, "sequence",
                     (json_int_t)notice->sequence);
}

static bool is_name(const char *text)
{
    return path_is_plain(text) && !strchr(text, '/');
}

static bool stays_in_run(const struct notice *notice, const char *run)
{
    FOR_EACH (char, cover, notice->covers)
        if (!is_name(cover))
            return false;
    return (!*notice->directory || path_is_plain(notice->directory)) &&
           path_within(notice->directory, run) && !path_within(notice->directory, ARCHIVE_OWN) &&
           *notice->name && !strchr(notice->name, '/');
}

struct notice *notice_from_json(json_t *json, const char *run)
{
    g_autoptr(GPtrArray) covers = g_ptr_array_new_with_free_func(g_free);
    struct notice notice = {.covers = covers};
    const char *state, *token;
    json_int_t step, order, sequence;
    int marked, stalled;
    if (json_unpack(json, "{ss ss s?s sI sI ss sb ss ss s?s sb sI}", "directory", &notice.directory,
                    "name", &notice.name, "series", &notice.series, "step", &step, "order", &order,
                    "kin", &notice.series_key, "marked", &marked, "state", &state, "token", &token,
                    "why", &notice.why, "stalled", &stalled, "sequence", &sequence) < 0)
        return NULL;
    json_to_strings(json_object_get(json, "covers"), covers);
    int state_index = text_index(notice_states, state);
    notice.state = (enum notice_state)MAX(state_index, 0);
    notice.step = step;
    notice.order = order;
    notice.marked = marked;
    notice.stalled = stalled;
    notice.sequence = sequence;
    token_parse(token, &notice.token);
    bool sound =
        state_index >= 0 && order >= 0 && order <= INT64_MAX / 2 && stays_in_run(&notice, run);
    return sound ? notice_copy(&notice) : NULL;
}

struct board *board_new(const char *run, const struct token *job, unsigned nodes)
{
    struct board *board = g_atomic_rc_box_new(struct board);
    *board = (struct board){.run = g_strdup(run),
                            .job = *job,
                            .leader = *job,
                            .nodes = nodes,
                            .notices = notice_array_new(),
                            .carried = g_ptr_array_new_with_free_func(g_free)};
    return board;
}

struct board *board_copy(const struct board *board)
{
    struct board *copy = g_atomic_rc_box_dup(sizeof *board, (struct board *)board);
    copy->run = g_strdup(board->run);
    copy->etag = g_strdup(board->etag);
    copy->carried = text_array_copy(board->carried);
    copy->notices = notice_array_new();
    FOR_EACH (struct notice, notice, board->notices)
        g_ptr_array_add(copy->notices, notice_copy(notice));
    return copy;
}

static void clear_board(void *box)
{
    struct board *board = box;
    g_free(board->run);
    g_free(board->etag);
    g_ptr_array_unref(board->notices);
    g_ptr_array_unref(board->carried);
}

void board_unref(struct board *board)
{
    if (board)
        box_release(board, clear_board);
}

bool board_has_round(const struct board *board)
{
    FOR_EACH (struct notice, notice, board->notices)
        if (notice_has_round(notice))
            return true;
    return false;
}

char *board_key(const char *run)
{
    g_autofree char *folder = message_run_folder(run);
    return path_join(folder, "board.json");
}

struct board *board_from_json(json_t *json, const char *run)
{
    const char *job_text, *leader_text, *state;
    json_int_t sequence, trimmed, flushes;
    int nodes, closing;
    json_t *notices;
    struct token job;
    if (json_unpack(json, "{ss ss si ss sb sI sI sI so}", "job", &job_text, "leader", &leader_text,
                    "nodes", &nodes, "state", &state, "closing", &closing, "sequence", &sequence,
                    "trimmed", &trimmed, "flushes", &flushes, "notices", &notices) < 0 ||
        !token_parse(job_text, &job) || nodes < 1 || nodes > JOB_MAX_NODES ||
        text_index(board_states, state) < 0 || MAX(sequence, flushes) > INT64_MAX / 2)
        return NULL;
    auto_board struct board *board = board_new(run, &job, (unsigned)nodes);
    token_parse(leader_text, &board->leader);
    board->state = (enum board_state)text_index(board_states, state);
    board->closing = closing;
    board->sequence = sequence;
    board->trimmed = trimmed;
    board->flushes = flushes;
    json_to_strings(json_object_get(json, "carried"), board->carried);
    for (size_t i = 0; i < json_array_size(notices); i++) {
        struct notice *notice = notice_from_json(json_array_get(notices, i), run);
        if (notice)
            g_ptr_array_add(board->notices, notice);
        if (!notice || (notice_has_round(notice) && !notice->token.text[0]))
            return NULL;
    }
    return g_steal_pointer(&board);
}

int board_load(struct store *store, const char *run, struct board **board, struct error *error)
{
    g_autofree char *key = board_key(run);
    g_autofree char *etag = NULL;
    json_auto_t *json = NULL;
    int rc = message_read(store, key, &json, &etag, error);
    if (rc < 0)
        return rc;
    *board = board_from_json(json, run);
    if (!*board) {
        error_set(error, -EBADMSG, "%s/%s is damaged; delete it and join again", store->location,
                  key);
        return -EBADMSG;
    }
    (*board)->etag = g_steal_pointer(&etag);
    return 0;
}

int board_store(struct store *store, struct board *board, struct error *error)
{
    json_t *notices = json_array();
    FOR_EACH (struct notice, notice, board->notices)
        json_array_append_new(notices, notice_to_json(notice));
    board->sequence++;
    g_autofree char *key = board_key(board->run);
    json_t *json = json_pack(
        "{ss ss ss si ss sb sI sI sI so so*}", "run", board->run, "job", board->job.text, "leader",
        board->leader.text, "nodes", (int)board->nodes, "state", board_states[board->state],
        "closing", board->closing, "sequence", (json_int_t)board->sequence, "trimmed",
        (json_int_t)board->trimmed, "flushes", (json_int_t)board->flushes, "notices", notices,
        "carried", board->carried->len > 0 ? json_from_strings(board->carried) : NULL);
    return message_replace(store, key, json, &board->etag, error);
}
