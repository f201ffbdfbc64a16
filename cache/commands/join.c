/* The `join` command: checks a request, hands it to the stages, and undoes a join that fails. */
#include "base/json.h"
#include "base/path.h"
#include "cache/commands/join_stages.h"
#include "cache/commands/join_warnings.h"
#include "cache/job/thread.h"
#include "cache/model/members.h"
#include "cache/model/replicas.h"
#include "cache/peers/replication.h"
#include "cache/peers/service.h"
#include "cache/peers/swarm.h"
#include "peer/address.h"

#define ID_MAX 256
#define POLL (50 * MILLISECOND)

static int read_options(json_t *options, struct roll_call *roll_call, struct error *error)
{
    int nodes, rank;
    if (json_unpack(options, "{ss si si}", "job", &roll_call->id, "nodes", &nodes, "rank", &rank) <
        0)
        return error_set(error, -EPROTO, "the request is malformed");
    if (!*roll_call->id || strlen(roll_call->id) > ID_MAX)
        return error_set(error, -EINVAL, "a job's name has 1 to %d bytes", ID_MAX);
    if (nodes < 1 || nodes > JOB_MAX_NODES || rank < 0 || rank >= nodes)
        return error_set(error, -EINVAL, "a job has 1 to %d nodes, and ranks count from 0",
                         JOB_MAX_NODES);
    roll_call->own.nodes = (unsigned)nodes;
    roll_call->rank = (unsigned)rank;
    const json_t *replicas = json_object_get(options, "replicas");
    roll_call->replicas =
        replicas ? (unsigned)CLAMP(json_integer_value(replicas), 0, REPLICAS_MAX) : 1;
    return 0;
}

/* One node has no peers, and opens no port. */
static int offer_peering(struct joiner *joiner, struct error *error)
{
    struct cache *cache = joiner->cache;
    struct enrolment *own = &joiner->roll_call.own;
    const json_t *options = joiner->command.watch->options;
    if (!json_is_true(json_object_get(options, "peers")) || own->nodes == 1)
        return 0;
    if (own->nodes > ROSTER_MAX_NODES)
        return error_set(error, -EINVAL, "--peers takes at most %d nodes", ROSTER_MAX_NODES);
    joiner->peer_bandwidth = (uint64_t)json_get_count(options, "peer_bandwidth");
    /* The last swarm may have the port. */
    if (joiner->roll_call.reading)
        swarm_leave_readers(cache, joiner->run);
    g_autofree char *address = NULL;
    g_autofree char *bound = NULL;
    int rc =
        address_choose(json_string_value(json_object_get(options, "peer_address")),
                       json_string_value(json_object_get(options, "interfaces")), &address, error);
    if (rc == 0)
        rc = joiner->listener = service_listen(cache, joiner->run, address, &bound, error);
    if (rc < 0 || (rc = peer_key_make(&joiner->key, error)) < 0)
        return rc;
    own->peer = peer_to_json(
        &(struct peer){own->node, bound, joiner->key.fingerprint, cache->disk->id.text});
    return 0;
}

static int check_run(struct joiner *joiner, struct error *error)
{
    struct cache *cache = joiner->cache;
    joiner->roll_call.reading =
        cache->config->read_only &&
        json_is_true(json_object_get(joiner->command.watch->options, "peers"));
    int rc = joiner->roll_call.reading ? 0 : command_need_writable(cache, error);
    if (rc == 0)
        rc = state_check_archive(cache, error);
    if (rc == 0 && !store_has_conditions(cache->store) && joiner->roll_call.own.nodes > 1)
        return error_set(
            error, -EOPNOTSUPP,
            "%s lacks conditional writes, without which nodes would overwrite one another",
            cache->store->location);
    if (rc == 0)
        rc = command_look(&joiner->command, joiner->run, error);
    if (rc < 0)
        return rc;
    g_autoptr(shared_run) outer = run_find(cache, joiner->run);
    if (outer && !g_str_equal(outer->path, joiner->run))
        return error_set(error, -EBUSY,
                         "it is inside /%s, which a job shares; join that with --nodes 1 to end it",
                         outer->path);
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = members_owner(cache, joiner->run);
    if ((unit && unit->kind != KIND_DIRECTORY) || !g_utf8_validate(joiner->run, -1, NULL))
        return error_set(error, -ENOTDIR,
                         "%s is a file, or is named like a checkpoint; name the directory that "
                         "holds the checkpoints",
                         joiner->run);
    FOR_EACH (char, other, cache->jobs->joining)
        if (path_overlaps(other, joiner->run))
            return error_set(error, -EBUSY,
                             "this node is joining /%s already; run join once on each node", other);
    g_ptr_array_add(cache->jobs->joining, (char *)joiner->run);
    return 0;
}

/* Returns whether the run is no longer shared. */
static bool end_job(const struct joiner *joiner)
{
    g_autoptr(GPtrArray) shared = run_select(joiner->cache, joiner->run);
    LOCK_SCOPE(&joiner->cache->lock);
    (void)memberships_end(joiner->cache, joiner->run);
    return shared->len == 0;
}

static int join(struct joiner *joiner, struct error *error)
{
    struct cache *cache = joiner->cache;
    cache->shared_runs->joining++;
    int rc = offer_peering(joiner, error);
    if (rc == 0)
        rc = join_run_stages(joiner, error);
    if (rc < 0 && !joiner->member_since)
        roll_call_abandon(&joiner->roll_call, error->message);
    while (rc < 0 && joiner->member_since && !cache->cancelled && !end_job(joiner))
        clock_sleep(POLL);
    if (rc < 0 && joiner->roll_call.reading)
        swarm_leave_readers(cache, joiner->run);
    cache->shared_runs->joining--;
    g_autoptr(shared_run) shared = run_find(cache, joiner->run);
    LOCK_SCOPE(&cache->lock);
    if (shared)
        replication_freeze(shared, false);
    FOR_EACH (struct kept_part, kept, replicas_all(cache))
        kept->carried &= !g_str_equal(kept->run, joiner->run);
    g_ptr_array_remove(cache->jobs->joining, (char *)joiner->run);
    return rc;
}

int cache_join(struct cache *cache, const char *path, const struct cache_watch *watch,
               json_t **result, struct error *error)
{
    struct joiner joiner = {
        .cache = cache,
        .run = path,
        .began = clock_steady(),
        .listener = -1,
        .roll_call = {.store = cache->store,
                      .run = path,
                      .own = {.writer = cache->disk->id,
                              .node = g_utf8_make_valid(cache->config->node, -1),
                              .past_saves = notice_array_new()}},
    };
    command_begin(&joiner.command, cache, watch, "joining");
    int rc = read_options(watch->options, &joiner.roll_call, error);
    if (rc == 0)
        rc = check_run(&joiner, error);
    if (rc == 0)
        rc = join(&joiner, error);
    if (rc == 0)
        *result = json_pack(
            "{ss? sb sb}", "resume", joiner.roll_call.resume, "peers",
            joiner.roll_call.own.peer != NULL, "lost",
            join_warn(&joiner.command, &joiner.roll_call, joiner.takeover.leader, joiner.carried));
    g_clear_pointer(&joiner.carried, g_ptr_array_unref);
    takeover_clear(&joiner.takeover);
    roll_call_clear(&joiner.roll_call);
    peer_key_clear(&joiner.key);
    scope_close(&joiner.listener);
    g_free(joiner.why);
    return rc;
}
