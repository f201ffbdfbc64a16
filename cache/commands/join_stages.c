#include "cache/commands/join_stages.h"

#include "base/log.h"
#include "base/path.h"
#include "base/text.h"
#include "cache/commands/carry_over.h"
#include "cache/commands/latest.h"
#include "cache/job/lead.h"
#include "cache/job/thread.h"
#include "cache/job/wait.h"
#include "cache/listing/lister.h"
#include "cache/model/folder.h"
#include "cache/model/members.h"
#include "cache/model/part.h"
#include "cache/model/replicas.h"
#include "cache/model/series.h"
#include "cache/peers/replication.h"
#include "cache/peers/service.h"
#include "cache/peers/swarm.h"
#include "cache/seal/assign.h"
#include "cache/seal/set_aside.h"
#include "peer/address.h"

#define POLL (50 * MILLISECOND)
/* Without --timeout: for the nodes to arrive, and then for the last job's uploads. */
#define ROLL_CALL_LIMIT (10 * MINUTE)
#define JOIN_LIMIT (6 * HOUR)
/* And for peers to get in touch, which some begin to do seconds after others. */
#define CONTACT_LIMIT MINUTE
/* For the last job's peers to make a replica set of a save that has only just been sealed. */
#define SET_LIMIT (500 * MILLISECOND)

/* Returns 1 when done, 0 to be called again, or an errno. */
typedef int stage(struct joiner *joiner, struct error *error);

/* Takes `why`. */
static int wait_for(struct joiner *joiner, char *why)
{
    g_free(joiner->why);
    joiner->why = why;
    return 0;
}

static int wait_for_unit(struct joiner *joiner, const struct unit *unit, const char *why)
{
    g_autofree char *path = unit_path(joiner->cache, unit);
    return wait_for(joiner, g_strdup_printf("%s: %s", path, why));
}

static int settle(struct joiner *joiner, struct error *error)
{
    struct cache *cache = joiner->cache;
    assign_changes(cache);
    {
        LOCK_SCOPE(&cache->lock);
        const struct unit *unsettled = NULL;
        FOR_EACH_VALUE (struct unit, unit, cache->dirty)
            if (unit_is_save(unit) && unit_matches(unit, joiner->run)) {
                unit_hurry(unit, true);
                unsettled = unit;
            }
        if (unsettled)
            return wait_for_unit(joiner, unsettled,
                                 unsettled->waiting_for ? unsettled->waiting_for
                                                        : "it is being written");
    }
    int rc = command_set_aside(&joiner->command, joiner->run, error);
    joiner->settled = rc >= 0;
    return rc < 0 ? rc : 1;
}

static int recall_parts(struct joiner *joiner, struct error *error G_GNUC_UNUSED)
{
    struct cache *cache = joiner->cache;
    struct enrolment *own = &joiner->roll_call.own;
    g_autoptr(shared_run) shared = run_find(cache, joiner->run);
    LOCK_SCOPE(&cache->lock);
    if (shared && replication_is_behind(shared) && clock_steady() - joiner->stage_began < SET_LIMIT)
        return 0;
    if (shared)
        replication_freeze(shared, true);
    own->replicas = statement_new();
    replicas_state(cache, joiner->run, true, own->replicas);
    const struct membership *membership = membership_covering(cache, joiner->run);
    if (!membership || !g_str_equal(membership->run, joiner->run))
        return 1;
    own->past_job = membership->job;
    own->past_rank = membership->rank;
    FOR_EACH_VALUE (struct unit, unit, membership->watched) {
        if (!unit_is_part(unit))
            continue;
        bool wanted = unit_is_due(unit) || !unit->series || unit->plan.protection != REASON_NONE;
        if (!wanted && unit_is_removed(unit))
            continue;
        const struct kept_part *kept = replicas_of_unit(cache, unit, KEPT_ANYHOW);
        struct notice *save = part_notice(unit, wanted ? NOTICE_DUE : NOTICE_HELD);
        save->token = kept ? kept->set->id : save->token;
        g_ptr_array_add(own->past_saves, save);
    }
    return 1;
}

/* Also keeps the last job's membership looking at its board. */
static void archive_own(struct joiner *joiner)
{
    struct cache *cache = joiner->cache;
    LOCK_SCOPE(&cache->lock);
    (void)jobs_await(cache, joiner->run, GOAL_SETTLED, joiner->began);
    joiner->roll_call.own.ready |= joiner->roll_call.reading;
    if (joiner->roll_call.own.ready || !joiner->settled)
        return;
    FOR_EACH_VALUE (struct series, series, cache->series) {
        struct unit *newest =
            path_within(series->directory, joiner->run) ? series_newest(series) : NULL;
        if (newest && !unit_is_part(newest))
            unit_make_due(cache, newest, REASON_NEWEST);
    }
    FOR_EACH_VALUE (struct unit, unit, cache->units_to_schedule)
        if (unit_is_save(unit) && !unit_is_part(unit) && (unit_is_due(unit) || unit->sending) &&
            unit_matches(unit, joiner->run)) {
            wait_for_unit(joiner, unit,
                          unit->task.failure_message ? unit->task.failure_message
                                                     : "it is being uploaded");
            return;
        }
    joiner->roll_call.own.ready = true;
    wait_for(joiner, NULL);
}

static int call_roll(struct joiner *joiner, struct error *error)
{
    archive_own(joiner);
    return roll_call_lead(&joiner->roll_call, false, error);
}

static int take_over(struct joiner *joiner, struct error *error)
{
    archive_own(joiner);
    struct leader_host host = lead_host(joiner->cache, joiner->run);
    int rc = takeover_step(&joiner->takeover, &joiner->roll_call, &host, clock_steady(), error);
    const struct notice *awaited = takeover_awaited(&joiner->takeover);
    joiner->stalled = awaited && awaited->stalled;
    wait_for(joiner,
             awaited ? g_strdup_printf("%s/%s: %s", awaited->directory, awaited->name, awaited->why)
                     : NULL);
    return rc;
}

static int await_ready(struct joiner *joiner, struct error *error)
{
    archive_own(joiner);
    return roll_call_lead(&joiner->roll_call, true, error);
}

static int attend(struct joiner *joiner, struct error *error)
{
    archive_own(joiner);
    return roll_call_attend(&joiner->roll_call, error);
}

static int leave_last_job(struct joiner *joiner, struct error *error)
{
    struct cache *cache = joiner->cache;
    const struct roll_call *roll_call = &joiner->roll_call;
    if (!joiner->carried)
        joiner->carried = roll_call->rank == 0
                              ? g_ptr_array_ref(joiner->takeover.carried)
                              : carry_from_json(roll_call->carried, joiner->run, roll_call->rank);
    carry_over_claim(cache, joiner->run, joiner->carried);
    g_autoptr(GPtrArray) units = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        g_autoptr(GPtrArray) shared = run_select(cache, joiner->run);
        if (!memberships_end(cache, joiner->run) || shared->len > 0)
            return wait_for(joiner, g_strdup("the last job's parts are being set aside"));
        units = unit_select(cache, joiner->run);
    }
    FOR_EACH (struct unit, unit, units) {
        int rc = aside_own(cache, unit, "another node saved the same name first", error);
        if (rc < 0)
            return rc;
    }
    return 1;
}

/* When a trainer deletes a series' newest committed checkpoint, it disappears only on that node.
 * Show it again, so that all nodes list the same checkpoints. */
static bool show_hidden(struct cache *cache, const char *run)
{
    bool any = false;
    g_autoptr(GPtrArray) units = unit_select(cache, run);
    FOR_EACH (struct unit, unit, units) {
        if (!unit_is_removed(unit) || !unit_current(unit) || !unit_is_save(unit))
            continue;
        any = true;
        if (unit->plan.action == ACTION_STAY_VISIBLE && !unit->task.busy && !unit->sealed) {
            unit->base = (struct token){""};
            unit_changed(cache, unit);
        }
    }
    return any;
}

static int list_run(struct joiner *joiner, struct error *error)
{
    struct cache *cache = joiner->cache;
    {
        LOCK_SCOPE(&cache->lock);
        if (show_hidden(cache, joiner->run))
            return wait_for(joiner, g_strdup("removals have yet to reach the archive"));
    }
    int64_t began = clock_steady();
    lister_freshen(cache, joiner->run, FRESHEN_FORCE);
    int rc = lister_await_tree(cache, joiner->run, &joiner->command.patience, error);
    if (rc < 0)
        return rc;
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct folder, folder, cache->folders)
        if (path_within(folder->path, joiner->run) && folder_lags(folder, began))
            return wait_for(
                joiner, g_strdup_printf("/%s has yet to be listed: %s", folder->path,
                                        folder->failure_message ? folder->failure_message : ""));
    return 1;
}

/* Starting without a save that only replicas have would delete them. */
static int check_nothing_left(struct joiner *joiner, struct error *error)
{
    GPtrArray *left = joiner->takeover.uncarried;
    carry_over_prune(joiner->cache, left);
    if (left->len == 0)
        return 1;
    const char *old_ranks = joiner->roll_call.old_ranks;
    g_autofree char *path = replica_set_path(((struct carried *)left->pdata[left->len - 1])->set);
    return error_set(
        error, -EBUSY, "a part of %s is left only as a replica; to resume from it, %s%s", path,
        old_ranks ? "upgrade ckptfs on " : "join with --peers", old_ranks ? old_ranks : "");
}

static int choose(struct joiner *joiner, struct error *error)
{
    if (joiner->carried) {
        carry_over_prune(joiner->cache, joiner->carried);
        json_decref(joiner->roll_call.carried);
        joiner->roll_call.carried = carry_to_json(joiner->carried);
    }
    int rc = latest_find(&joiner->command, joiner->run, true, joiner->carried,
                         &joiner->roll_call.resume, error);
    return rc < 0 ? rc : 1;
}

static int conclude(struct joiner *joiner, struct error *error)
{
    int rc = roll_call_conclude(&joiner->roll_call, error);
    return rc < 0 ? rc : 1;
}

static bool is_carried(const struct joiner *joiner, const char *path)
{
    if (joiner->carried)
        FOR_EACH (struct carried, one, joiner->carried)
            FOR_EACH (char, cover, one->set->save->covers) {
                g_autofree char *member = path_join(one->set->save->directory, cover);
                if (path_overlaps(member, path))
                    return true;
            }
    return false;
}

static int check_chosen(struct joiner *joiner, struct error *error)
{
    const char *chosen = joiner->roll_call.resume;
    if (chosen && is_carried(joiner, chosen))
        return 1;
    LOCK_SCOPE(&joiner->cache->lock);
    const struct unit *unit = chosen ? members_owner(joiner->cache, chosen) : NULL;
    if (chosen && !(unit && (unit->foreign || unit_data_is_archived(unit))))
        return error_set(error, -EEXIST,
                         "rank 0 chose %s, but this node has something else there; move that away "
                         "and join again",
                         chosen);
    return 1;
}

static int carry_over(struct joiner *joiner, struct error *error)
{
    int rc = carry_over_install(joiner->cache, &joiner->roll_call, joiner->carried, error);
    return rc < 0 ? rc : 1;
}

static int begin_job(struct joiner *joiner, const struct membership *model, struct error *error)
{
    struct swarm *swarm;
    if (joiner->roll_call.reading) {
        swarm_leave_readers(joiner->cache, joiner->run);
        return model->roster ? swarm_join(joiner->cache, joiner->run, model->id, model->roster,
                                          steal_fd(&joiner->listener), &swarm, error)
                             : 0;
    }
    int rc = model->nodes > 1 ? membership_begin(joiner->cache, model, error) : 0;
    return rc == 0 && model->roster
               ? service_start(joiner->cache, joiner->run, steal_fd(&joiner->listener), error)
               : rc;
}

static int become_member(struct joiner *joiner, struct error *error)
{
    const struct roll_call *roll_call = &joiner->roll_call;
    g_autoptr(GPtrArray) names =
        roll_call->rank == 0 ? roll_call_names(roll_call) : g_ptr_array_new();
    struct membership model = {.run = (char *)joiner->run,
                               .id = (char *)roll_call->id,
                               .job = roll_call->own.attempt,
                               .rank = roll_call->rank,
                               .nodes = roll_call->own.nodes,
                               .names = names,
                               .replicas = roll_call->own.peer ? roll_call->replicas : 0,
                               .peer_bandwidth = joiner->peer_bandwidth};
    if (roll_call->own.peer &&
        !(model.roster = roster_new(roll_call->peers, roll_call->rank, &joiner->key)))
        return error_set(
            error, -EPROTO,
            "rank 0 gave no sound list of peers; its ckptfs may be too old for --peers");
    int rc = begin_job(joiner, &model, error);
    roster_unref(model.roster);
    joiner->member_since = clock_steady();
    if (rc < 0)
        return rc;
    log_info("joined job %s on /%s as rank %u of %u, to %s%s", model.id, model.run, model.rank,
             model.nodes, roll_call->resume ? "resume from " : "start afresh",
             roll_call->resume ? roll_call->resume : "");
    return 1;
}

/* It also gives the kernel time to forget the names that it cached before the command began. */
static int make_contact(struct joiner *joiner, struct error *error)
{
    if (!joiner->roll_call.own.peer)
        return 1;
    int rc = (joiner->roll_call.reading ? swarm_check_contact
                                        : service_check_contact)(joiner->cache, joiner->run, error);
    int64_t now = clock_steady();
    if (rc != 0)
        return rc < 0 ? rc : now - joiner->began > KERNEL_CACHE_SECONDS * SECOND;
    joiner->stalled = now - joiner->member_since > CONTACT_LIMIT;
    return wait_for(joiner, g_strconcat(error->message, "; " ADDRESS_ADVICE, NULL));
}

static int give_up(struct joiner *joiner, int rc, struct error *error)
{
    if (rc != -ETIMEDOUT)
        return error_system(error, rc, "stopped joining");
    g_autofree char *missing = joiner->roll_call.enrolled && !joiner->roll_call.complete
                                   ? roll_call_missing(&joiner->roll_call)
                                   : NULL;
    if (missing)
        return error_set(error, rc, "timed out waiting for %s to join job %s", missing,
                         joiner->roll_call.id);
    return error_set(error, rc, "timed out: %s",
                     joiner->why ? joiner->why
                                 : "the nodes are still archiving the last job's checkpoints");
}

static int check_patience(struct joiner *joiner, struct error *error)
{
    const struct cache_watch *watch = joiner->command.watch;
    int64_t limit = joiner->roll_call.complete ? JOIN_LIMIT : ROLL_CALL_LIMIT;
    int rc = command_report(&joiner->command);
    if (rc == 0 && !watch->patient && (joiner->stalled || clock_steady() - joiner->began > limit))
        rc = -ETIMEDOUT;
    return rc < 0 ? give_up(joiner, rc, error) : 0;
}

static int run_stage(struct joiner *joiner, stage *run, struct error *error)
{
    int64_t began = joiner->stage_began = clock_steady();
    wait_for(joiner, NULL);
    for (unsigned setbacks = 0;;) {
        *error = (struct error){""};
        int rc = run(joiner, error);
        if (rc > 0 || (rc < 0 && rc != -EAGAIN && rc != -ETIMEDOUT))
            return MIN(rc, 0);
        if (rc == -ETIMEDOUT || state_count_setback(&setbacks, rc, error) != rc)
            wait_for(joiner, g_strdup(error->message));
        int64_t now = clock_steady();
        int64_t until = now + CLAMP((now - began) / 8, POLL, 5 * SECOND);
        while (clock_steady() < until) {
            rc = check_patience(joiner, error);
            if (rc < 0)
                return rc;
            clock_sleep(POLL);
            archive_own(joiner);
        }
    }
}

int join_run_stages(struct joiner *joiner, struct error *error)
{
    static stage *const leading[] = {
        settle,         recall_parts,  call_roll,          take_over, await_ready,
        leave_last_job, list_run,      check_nothing_left, choose,    conclude,
        carry_over,     become_member, make_contact,       NULL};
    static stage *const following[] = {settle,       recall_parts, attend,     leave_last_job,
                                       list_run,     check_chosen, carry_over, become_member,
                                       make_contact, NULL};
    static stage *const leading_readers[] = {call_roll,     list_run,     choose, conclude,
                                             become_member, make_contact, NULL};
    static stage *const following_readers[] = {attend,        list_run,     check_chosen,
                                               become_member, make_contact, NULL};
    stage *const *stages = joiner->roll_call.rank == 0 ? leading : following;
    if (joiner->roll_call.reading)
        stages = joiner->roll_call.rank == 0 ? leading_readers : following_readers;
    int rc = 0;
    for (stage *const *next = stages; rc == 0 && *next; next++)
        rc = run_stage(joiner, *next, error);
    return rc;
}
