#include "cache/job/wait.h"

#include "base/path.h"

static const char *why_of(const struct notice *notice)
{
    return notice->why ? notice->why : "waiting for the other nodes";
}

static void await_flush(struct membership *membership, enum goal goal, int64_t began,
                        struct job_wait *wait)
{
    enum job_request request = goal == GOAL_DRAINED ? REQUEST_CLOSE : REQUEST_FLUSH;
    if (membership->flushed_for >= began)
        return;
    if (membership->request_began < began) {
        membership->request =
            membership->request_began ? MAX(membership->request, request) : request;
        membership->request_began = began;
        membership->request_sent_at = 0;
        membership->closed = false;
    }
    wait->why = "waiting for rank 0 to archive the newest checkpoint";
}

static void await_job(struct membership *membership, const char *path, enum goal goal,
                      int64_t began, struct job_wait *wait)
{
    int64_t now = membership->waited_at = clock_steady();
    membership->wanted_at = MAX(membership->wanted_at, began);
    if (membership->over)
        wait->why = membership->failed_at < began && goal != GOAL_SETTLED
                        ? "its job has ended, and parts are being set aside"
                        : wait->why;
    else if (MAX(membership->read_at, membership->failed_at) < began && now - began < 2 * SECOND)
        wait->why = "waiting for news of the other nodes";
    if (membership->over || goal == GOAL_SETTLED)
        return;

    struct job_wait own = {0};
    if (goal >= GOAL_ARCHIVED)
        await_flush(membership, goal, began, &own);
    if (membership->board)
        FOR_EACH (struct notice, notice, membership->board->notices) {
            g_autofree char *save = notice_path(notice);
            if (notice_has_round(notice) && path_overlaps(save, path) && !own.stalled)
                own = (struct job_wait){why_of(notice), notice->stalled, 0};
        }
    if (!own.why)
        return;
    bool silence = now - MAX(membership->heard_at, began) > 5 * JOB_PERIOD / 2;
    wait->why = membership->failure_message
                    ?: silence && membership->rank > 0 ? "waiting for rank 0"
                                                       : own.why;
    wait->stalled |= silence || own.stalled;
    wait->signs += membership->board && !own.stalled ? membership->board->sequence : 0;
}

struct job_wait jobs_await(struct cache *cache, const char *path, enum goal goal, int64_t began)
{
    struct job_wait wait = {0};
    FOR_EACH (struct membership, membership, cache->memberships)
        if (path_overlaps(membership->run, path) && !cache->config->read_only)
            await_job(membership, path, goal, began, &wait);
    return wait;
}

static json_t *describe_waiting(struct cache *cache, const struct membership *membership)
{
    json_t *waiting = json_array();
    FOR_EACH_VALUE (struct unit, unit, membership->watched) {
        g_autofree char *path = unit_is_part(unit) && unit->awaited ? unit_path(cache, unit) : NULL;
        if (path)
            json_array_append_new(waiting, json_pack("{ss ss sb}", "path", path, "why",
                                                     unit->awaited, "stalled", unit->part.stalled));
    }
    if (membership->board)
        FOR_EACH (struct notice, notice, membership->board->notices) {
            const struct unit *unit =
                unit_find(cache, notice->directory, notice->name, notice_kind(notice));
            g_autofree char *path = notice_path(notice);
            if (notice_has_round(notice) && !(unit && unit_is_part(unit) && unit->awaited))
                json_array_append_new(waiting,
                                      json_pack("{ss ss sb}", "path", path, "why", why_of(notice),
                                                "stalled", notice->stalled));
        }
    return waiting;
}

json_t *jobs_describe(struct cache *cache, const char *path, peers_describer *describe_peers)
{
    json_t *jobs = json_array();
    FOR_EACH (struct membership, membership, cache->memberships)
        if (path_overlaps(membership->run, path) && !membership->over)
            json_array_append_new(jobs,
                                  json_pack("{ss ss si si so so*}", "run", membership->run, "job",
                                            membership->id, "rank", (int)membership->rank, "nodes",
                                            (int)membership->nodes, "waiting",
                                            describe_waiting(cache, membership), "peers",
                                            describe_peers(cache, membership)));
    return jobs;
}
