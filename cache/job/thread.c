#include "cache/job/thread.h"

#include "base/json.h"
#include "base/log.h"
#include "base/path.h"
#include "base/text.h"
#include "cache/job/follow.h"
#include "cache/job/lead.h"
#include "cache/model/part.h"
#include "cache/model/persist.h"

#define TICK (50 * MILLISECOND)
/* ckptfs is not told when training finishes, so a job ends after this long without activity. */
#define FORGOTTEN_AFTER (7 * DAY)

static struct membership *add(struct cache *cache, const struct membership *model)
{
    struct membership *membership = g_new(struct membership, 1);
    *membership = (struct membership){
        .run = g_strdup(model->run),
        .id = g_strdup(model->id),
        .job = model->job,
        .rank = model->rank,
        .nodes = model->nodes,
        .names = text_array_copy(model->names),
        .roster = model->roster ? roster_ref(model->roster) : NULL,
        .replicas = model->replicas,
        .peer_bandwidth = model->peer_bandwidth,
        .discarded = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free),
        .series_keys = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL),
        .watched = g_hash_table_new_full(NULL, NULL, (GDestroyNotify)unit_unref, NULL),
        .notices = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free),
    };
    membership->heard_at = membership->news_at = membership->wanted_at = clock_steady();
    member_init(&membership->member, cache->store, membership->run, &membership->job,
                membership->rank);
    struct leader_host host = lead_host(cache, membership->run);
    if (membership->rank == 0)
        membership->leader =
            leader_new(cache->store, membership->run, &membership->job, membership->names, &host);
    g_ptr_array_add(cache->memberships, membership);
    return membership;
}

static void membership_free(struct membership *membership)
{
    member_clear(&membership->member);
    leader_free(membership->leader);
    board_unref(membership->board);
    g_free(membership->run);
    g_free(membership->id);
    g_free(membership->failure_message);
    g_ptr_array_unref(membership->names);
    roster_unref(membership->roster);
    g_hash_table_unref(membership->discarded);
    g_hash_table_unref(membership->series_keys);
    g_hash_table_unref(membership->watched);
    g_hash_table_unref(membership->notices);
    g_free(membership);
}

struct jobs *jobs_new(void)
{
    struct jobs *jobs = g_new(struct jobs, 1);
    pthread_mutex_init(&jobs->lock, NULL);
    clock_condition_init(&jobs->wake);
    jobs->joining = g_ptr_array_new();
    return jobs;
}

void jobs_free(struct cache *cache)
{
    g_ptr_array_unref(cache->jobs->joining);
    g_free(cache->jobs);
    FOR_EACH (struct membership, membership, cache->memberships)
        membership_free(membership);
    g_ptr_array_unref(cache->memberships);
}

static int load(void *context, const char *key, const char *value, struct error *error)
{
    struct cache *cache = context;
    json_auto_t *json = json_loads(value, 0, NULL);
    g_autoptr(GPtrArray) names = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) series_keys = g_ptr_array_new();
    struct membership model = {.names = names};
    const char *job;
    if (json_unpack(json, "{ss ss ss si si}", "run", &model.run, "id", &model.id, "job", &job,
                    "rank", &model.rank, "nodes", &model.nodes) < 0 ||
        !token_parse(job, &model.job))
        return error_set(error, -EBADMSG, "its entry %s is damaged", key);
    json_to_strings(json_object_get(json, "names"), names);
    json_to_strings(json_object_get(json, "kins"), series_keys);
    model.replicas = (unsigned)json_integer_value(json_object_get(json, "replicas"));
    model.peer_bandwidth = (uint64_t)json_integer_value(json_object_get(json, "peer_bandwidth"));
    model.roster = roster_from_json(json_object_get(json, "peers"), model.rank);
    LOCK_SCOPE(&cache->lock);
    struct membership *membership = add(cache, &model);
    roster_unref(model.roster);
    FOR_EACH (char, series_key, series_keys)
        g_hash_table_add(membership->series_keys, series_key);
    return 0;
}

int memberships_load(struct cache *cache, struct error *error)
{
    return index_visit(cache->index, MEMBERSHIP_PREFIX, load, cache, error);
}

int membership_begin(struct cache *cache, const struct membership *model, struct error *error)
{
    {
        LOCK_SCOPE(&cache->jobs->lock);
        LOCK_SCOPE(&cache->lock);
        membership_remember(cache, add(cache, model));
        FOR_EACH_VALUE (struct unit, unit, cache->units)
            if (unit_is_part(unit) && token_equal(&unit->sealed->job, &model->job))
                membership_note_change(cache, unit, false);
        pthread_cond_signal(&cache->jobs->wake);
    }
    int rc = persist_flush(cache, error);
    return rc < 0 ? error_prefix(error, rc, "cannot note the job") : 0;
}

static void end(struct membership *membership, const char *why)
{
    if (!membership->over)
        log_info("job %s on /%s is over: %s", membership->id, membership->run, why);
    membership->over = true;
}

bool memberships_end(struct cache *cache, const char *path)
{
    bool gone = true;
    FOR_EACH (struct membership, membership, cache->memberships)
        if (path_within(membership->run, path)) {
            end(membership, "this node is joining another");
            membership->left = true;
            gone = false;
        }
    return gone;
}

static bool is_pending(const struct membership *membership)
{
    FOR_EACH_VALUE (struct unit, unit, membership->watched)
        if (unit_is_dirty(unit) || unit_is_submitted(unit) ||
            (unit_is_part(unit) && !unit->part.resting))
            return true;
    if (membership->board)
        FOR_EACH (struct notice, notice, membership->board->notices)
            if (notice_has_round(notice) || notice->state == NOTICE_OPEN)
                return true;
    return false;
}

static bool is_time_to_look(struct cache *cache, struct membership *membership, int64_t now)
{
    LOCK_SCOPE(&cache->lock);
    int64_t last = MAX(membership->read_at, membership->failed_at);
    bool awaited = now - membership->waited_at < SECOND;
    int64_t quiet = awaited ? 0 : now - membership->news_at;
    return last < membership->wanted_at ||
           now - last >=
               member_pause(awaited || is_pending(membership), quiet, cache->config->settle);
}

static int64_t last_change(const struct board *board)
{
    int64_t last = board->flushes;
    FOR_EACH (struct notice, notice, board->notices)
        last = MAX(last, notice->sequence + board->flushes);
    return last;
}

/* Takes `board`. */
static void learn(struct cache *cache, struct membership *membership, struct board *board,
                  bool news)
{
    LOCK_SCOPE(&cache->lock);
    auto_board struct board *before = membership->board;
    membership->board = board;
    if (!before || before->sequence != board->sequence)
        membership->heard_at = clock_steady();
    if (news || !before || last_change(before) != last_change(board))
        membership->news_at = clock_steady();
}

/* JOB_OVER once the job is over. */
static int read_board(struct cache *cache, struct membership *membership, int64_t now,
                      struct error *error)
{
    int rc = membership->leader ? leader_step(membership->leader, now, error) : 0;
    if (rc == JOB_OVER)
        g_clear_pointer(&membership->leader, leader_free);
    if (membership->leader) {
        /* Even if the step failed, answer the rounds that advanced. But use the board only once it
         * is stored, so that this node sees what the others do. */
        if (!membership->leader->board || membership->leader->changed)
            return rc;
        learn(cache, membership, board_copy(membership->leader->board), membership->leader->news);
        return membership->leader->board->state == BOARD_ENDED ? JOB_OVER : rc;
    }
    struct board *board = NULL;
    rc = member_read(&membership->member, &board, error);
    if (rc == 0)
        learn(cache, membership, board, false);
    return rc;
}

static void serve(struct cache *cache, struct membership *membership)
{
    struct error error = {""};
    int64_t now = clock_steady();
    uint64_t sent = membership->member.sent;
    bool look = (membership->leader && lead_report(cache, membership) &&
                 now - membership->failed_at > SECOND) ||
                is_time_to_look(cache, membership, now);
    int rc = look ? state_check_archive(cache, &error) : 0;
    if (rc == 0 && look)
        rc = read_board(cache, membership, now, &error);
    /* After a failure, do not act on the board again until it is next read. */
    int followed =
        rc != JOB_OVER && membership->board && (look || membership->failed_at < membership->read_at)
            ? follow_board(cache, membership, look && rc == 0 ? now : membership->read_at, &error)
            : 0;
    rc = rc < 0 ? rc : followed;
    if (look || rc < 0)
        rc = state_count_setback(&membership->setbacks, rc, &error);
    bool failed = rc < 0 && rc != JOB_OVER && rc != -EAGAIN;
    if (failed)
        state_report(cache, "job %s on /%s: %s", membership->id, membership->run, error.message);

    LOCK_SCOPE(&cache->lock);
    membership->answers += membership->member.sent - sent;
    if (failed || (look && rc == 0)) {
        g_free(membership->failure_message);
        membership->failure_message = failed ? g_utf8_make_valid(error.message, -1) : NULL;
    }
    if (rc == JOB_OVER)
        end(membership, "a member has unmounted, or another job has joined the run");
    else if (rc < 0)
        membership->failed_at = now;
    else if (look)
        membership->read_at = now;
    if (now - membership->news_at > FORGOTTEN_AFTER)
        end(membership, "nothing has been saved for a week");
}

/* A `join` that is under way may carry some of the job's saves over. */
static bool may_wind_up(struct cache *cache, const struct membership *membership)
{
    LOCK_SCOPE(&cache->lock);
    FOR_EACH (char, run, cache->jobs->joining)
        if (path_within(membership->run, run))
            return membership->left;
    return true;
}

static void forget_membership(struct cache *cache, struct membership *membership)
{
    if (!may_wind_up(cache, membership) || !follow_wind_up(cache, membership) ||
        persist_flush(cache, NULL) < 0)
        return;
    {
        LOCK_SCOPE(&cache->lock);
        if (g_hash_table_size(membership->watched) > 0)
            return;
        g_autofree char *key = membership_index_key(membership);
        index_put(cache->index, key, NULL);
        g_ptr_array_remove(cache->memberships, membership);
        membership_free(membership);
    }
    persist_try_flush(cache);
}

static bool is_over(struct cache *cache, const struct membership *membership)
{
    LOCK_SCOPE(&cache->lock);
    return membership->over;
}

static void serve_all(struct cache *cache)
{
    LOCK_SCOPE(&cache->jobs->lock);
    for (guint i = cache->memberships->len; i-- > 0 && !cache->cancelled;) {
        struct membership *membership = cache->memberships->pdata[i];
        if (!is_over(cache, membership))
            serve(cache, membership);
        if (is_over(cache, membership))
            forget_membership(cache, membership);
    }
}

void *jobs_run(void *context)
{
    struct cache *cache = context;
    while (!cache->cancelled) {
        if (!cache->config->read_only)
            serve_all(cache);
        clock_sleep(TICK);
        LOCK_SCOPE(&cache->lock);
        if (cache->memberships->len == 0 && !cache->cancelled)
            pthread_cond_wait(&cache->jobs->wake, &cache->lock);
    }
    return NULL;
}

static int leave(struct membership *membership, struct error *error)
{
    if (!membership->leader)
        return member_request(&membership->member, REQUEST_LEAVE, error);
    leader_end(membership->leader);
    int rc = leader_step(membership->leader, clock_steady(), error);
    return rc == JOB_OVER ? 0 : rc;
}

static bool may_leave(struct cache *cache, const struct membership *membership)
{
    LOCK_SCOPE(&cache->lock);
    return membership->closed && !membership->over && membership->board->state == BOARD_RUNNING;
}

void memberships_leave(struct cache *cache)
{
    {
        LOCK_SCOPE(&cache->jobs->lock);
        FOR_EACH (struct membership, membership, cache->memberships) {
            struct error error;
            if (!may_leave(cache, membership) || leave(membership, &error) < 0)
                continue;
            LOCK_SCOPE(&cache->lock);
            end(membership, "this node has unmounted");
        }
    }
    serve_all(cache);
}
