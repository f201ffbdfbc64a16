#include "cache/peers/service.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/path.h"
#include "cache/peers/contact.h"
#include "cache/peers/coordinator.h"
#include "cache/peers/copies.h"
#include "cache/peers/remote.h"
#include "cache/peers/replication.h"
#include "cache/peers/report.h"
#include "cache/peers/swarm.h"
#include "peer/address.h"

#define TICK (20 * MILLISECOND)
#define LOG_PREFIX "peers-"
/* How long a peer's file stays on this disk after it was last opened. */
#define REMOTE_TIME (30 * SECOND)
#define MANY_REMOTES 512
#define PROBE_WIDTH 32

struct service {
    struct shared_run *run;
    int listener; /* negative until the port is free */
    struct peer_server *server;
    GThread *listening;
    GThread *reporting;
    GThread *replicating;
    GThread *fetching;
    int64_t tidied_at;
    bool troubled;
};

struct shared_runs *shared_runs_new(void)
{
    struct shared_runs *runs = g_new0(struct shared_runs, 1);
    pthread_mutex_init(&runs->lock, NULL);
    clock_condition_init(&runs->wake);
    runs->all = g_ptr_array_new();
    runs->swarms = g_ptr_array_new();
    runs->services = g_ptr_array_new();
    runs->commands = g_ptr_array_new_with_free_func(g_free);
    return runs;
}

static json_t *serve(void *context, unsigned rank, json_t *request, struct peer_stream *stream)
{
    struct shared_run *run = context;
    const char *verb = json_string_value(json_object_get(request, "verb"));
    run->requests_served++;
    int rc = g_strcmp0(verb, "ping") == 0 ? 0 : -EPROTO;
    if (g_strcmp0(verb, "read") == 0 && (rc = remote_serve(run, request, stream)) == 0)
        return NULL;
    if (g_strcmp0(verb, "replica") == 0 && (rc = replication_serve(run, request, stream)) == 0)
        return NULL;
    if (g_strcmp0(verb, "part") == 0)
        return replication_serve_part(run, request);
    if (g_strcmp0(verb, "home") == 0 || g_strcmp0(verb, "block") == 0)
        return swarm_serve(run->swarm, rank, request, stream);
    if (rc == -EPROTO && run->rank == 0 && rank > 0)
        return coordinator_answer(run, rank, request);
    return json_pack("{si}", "error", -rc);
}

static char *log_name(const struct token *job)
{
    return g_strconcat(LOG_PREFIX, job->text, NULL);
}

static struct service *service_new(struct shared_run *run, int listener, bool resumed)
{
    if (run->rank == 0)
        coordinator_start(run, resumed);
    (void)swarm_join(run->cache, run->path, "", run->roster, -1, &run->swarm, NULL);
    run->admitted = resumed || run->rank == 0;
    /* The last daemon may have held a lease. */
    run->contact.leased_until = resumed && run->rank > 0 ? clock_steady() + LEASE : 0;
    struct service service = {.run = run_ref(run), .listener = listener};
    return g_memdup2(&service, sizeof service);
}

static void enlist(struct service *service)
{
    struct shared_runs *runs = service->run->cache->shared_runs;
    LOCK_SCOPE(&runs->lock);
    g_ptr_array_add(runs->all, service->run);
    g_ptr_array_add(runs->services, service);
    runs->count++;
    pthread_cond_signal(&runs->wake);
}

static int start_server(struct service *service, struct error *error)
{
    struct shared_run *run = service->run;
    g_autofree char *bound = NULL;
    int listener = service->listener >= 0
                       ? service->listener
                       : address_listen(run->roster->peers[run->rank].address, &bound, error);
    if (listener < 0)
        return listener;
    {
        LOCK_SCOPE(&run->cache->shared_runs->lock);
        service->listener = listener;
    }
    return peer_server_start(listener, run->roster, serve, run, &service->server, error);
}

/* The run is unshared last, so that no call finds it gone while peers are still being served. */
static void service_free(struct service *service, bool over)
{
    g_autoptr(shared_run) run = service->run;
    struct shared_runs *runs = run->cache->shared_runs;
    peer_client_cancel(run->client);
    if (run->replication)
        peer_client_cancel(run->replication->client);
    {
        LOCK_SCOPE(&run->lock);
        run->stopping = true;
        pthread_cond_broadcast(&run->wake);
        if (run->coordinator)
            pthread_cond_broadcast(&run->coordinator->news);
    }
    peer_server_stop(service->server);
    swarm_leave(g_steal_pointer(&run->swarm));
    {
        LOCK_SCOPE(&runs->lock);
        runs->count -= g_ptr_array_remove(runs->all, run);
        g_ptr_array_remove(runs->services, service);
    }
    g_clear_pointer(&service->listening, g_thread_join);
    g_clear_pointer(&service->reporting, g_thread_join);
    g_clear_pointer(&service->replicating, g_thread_join);
    g_clear_pointer(&service->fetching, g_thread_join);
    if (run->coordinator)
        coordinator_stop(run);
    remote_expire(run, 0);
    scope_close(&service->listener);
    g_autofree char *name = log_name(&run->job);
    if (over)
        (void)unlinkat(run->cache->disk->root_fd, name, 0);
    g_free(service);
}

void shared_runs_free(struct cache *cache)
{
    struct shared_runs *runs = cache->shared_runs;
    while (runs->services->len > 0)
        service_free(runs->services->pdata[0], false);
    swarm_leave_readers(cache, "");
    g_ptr_array_unref(runs->swarms);
    g_ptr_array_unref(runs->all);
    g_ptr_array_unref(runs->services);
    g_ptr_array_unref(runs->commands);
    g_free(runs);
}

static void resume(struct cache *cache, const struct membership *membership, const char *name)
{
    g_autoptr(shared_run) run = run_new(cache, membership);
    if (cache->disk->unclean_reboot ||
        change_log_open(cache->disk->root_fd, name, false, &run->log) < 0) {
        (void)unlinkat(cache->disk->root_fd, name, 0);
        return;
    }
    if (run->rank > 0) {
        EDIT_SCOPE(edit, run);
        (void)copies_discard_orphans(&edit);
    }
    enlist(service_new(run, -1, true));
}

void service_resume_all(struct cache *cache)
{
    g_autoptr(GPtrArray) names = NULL;
    if (cache->config->read_only || file_list(cache->disk->root_fd, "", &names) < 0)
        return;
    FOR_EACH (char, name, names) {
        if (!g_str_has_prefix(name, LOG_PREFIX))
            continue;
        const struct membership *found = NULL;
        FOR_EACH (struct membership, membership, cache->memberships)
            if (membership->roster && g_str_equal(name + strlen(LOG_PREFIX), membership->job.text))
                found = membership;
        if (found)
            resume(cache, found, name);
        else
            (void)unlinkat(cache->disk->root_fd, name, 0);
    }
}

/* The sequence of the job's board, or -1 once the job is over. */
static int64_t read_board(const struct shared_run *run, bool *short_of_room)
{
    LOCK_SCOPE(&run->cache->lock);
    *short_of_room = run->cache->room_urgent;
    FOR_EACH (struct membership, membership, run->cache->memberships)
        if (token_equal(&membership->job, &run->job) && !membership->over)
            return membership->board ? membership->board->sequence : 0;
    return -1;
}

static void log_trouble(struct service *service)
{
    g_autofree char *trouble = contact_trouble(service->run);
    if (service->run->cache->shared_runs->joining > 0 || service->troubled == (trouble != NULL))
        return;
    service->troubled = trouble != NULL;
    if (trouble)
        state_report(service->run->cache, "/%s: %s", service->run->path, trouble);
    else
        log_info("/%s: all peers are in touch", service->run->path);
}

static void tidy(struct service *service, bool short_of_room)
{
    struct shared_run *run = service->run;
    struct error error;
    if (!service->server && start_server(service, &error) < 0)
        state_report(run->cache, "/%s: %s", run->path, error.message);
    {
        LOCK_SCOPE(&run->lock);
        short_of_room |= g_hash_table_size(run->remotes) > MANY_REMOTES;
    }
    remote_expire(run, short_of_room ? SECOND : REMOTE_TIME);
    peer_client_tidy(run->client);
    if (service->tidied_at)
        log_trouble(service);
    service->tidied_at = clock_steady();
}

static void tend(struct service *service)
{
    struct shared_run *run = service->run;
    bool short_of_room;
    int64_t board = read_board(run, &short_of_room);
    if (board < 0 || run->cache->cancelled) {
        service_free(service, board < 0);
        return;
    }
    if (!service->reporting)
        service->reporting = g_thread_new("ckptfs-report", report_run, run);
    if (run->rank > 0 && !service->listening)
        service->listening = g_thread_new("ckptfs-listen", contact_listen, run);
    if (run->replication && !service->replicating) {
        service->replicating = g_thread_new("ckptfs-replicas", replication_run, run);
        service->fetching = g_thread_new("ckptfs-pull", replication_fetch, run);
    }
    if (run->rank == 0)
        coordinator_tick(run, board);
    if (clock_steady() - service->tidied_at > SECOND)
        tidy(service, short_of_room);
}

void *service_supervise(void *context)
{
    struct cache *cache = context;
    struct shared_runs *runs = cache->shared_runs;
    for (;;) {
        g_autoptr(GPtrArray) services = NULL;
        {
            LOCK_SCOPE(&runs->lock);
            while (runs->services->len == 0 && !cache->cancelled)
                pthread_cond_wait(&runs->wake, &runs->lock);
            services = g_ptr_array_copy(runs->services, NULL, NULL);
        }
        if (services->len == 0)
            return NULL;
        FOR_EACH (struct service, service, services)
            tend(service);
        clock_sleep(TICK);
    }
}

void service_wake(struct cache *cache)
{
    LOCK_SCOPE(&cache->shared_runs->lock);
    pthread_cond_broadcast(&cache->shared_runs->wake);
}

int service_listen(struct cache *cache, const char *path, const char *address, char **bound,
                   struct error *error)
{
    LOCK_SCOPE(&cache->shared_runs->lock);
    FOR_EACH (struct service, service, cache->shared_runs->services) {
        const struct shared_run *run = service->run;
        if (service->listener >= 0 && path_within(run->path, path) &&
            g_str_equal(run->roster->peers[run->rank].address, address)) {
            *bound = g_strdup(address);
            int fd = or_errno(fcntl(service->listener, F_DUPFD_CLOEXEC, 0));
            return fd < 0 ? error_system(error, fd, "cannot listen on %s", address) : fd;
        }
    }
    return address_listen(address, bound, error);
}

int service_start(struct cache *cache, const char *path, int listener, struct error *error)
{
    auto_close int owned = listener;
    g_autoptr(shared_run) run = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        const struct membership *membership = membership_sharing(cache, path);
        if (!membership)
            return error_set(error, -ECONNABORTED, "another job has joined the run meanwhile");
        run = run_new(cache, membership);
    }
    g_autofree char *name = log_name(&run->job);
    int rc = change_log_open(cache->disk->root_fd, name, true, &run->log);
    if (rc < 0)
        return error_system(error, rc, "cannot make a file in %s", cache->config->directory);
    struct service *service = service_new(run, steal_fd(&owned), false);
    if ((rc = start_server(service, error)) < 0)
        service_free(service, true);
    else
        enlist(service);
    return rc;
}

int service_check_contact(struct cache *cache, const char *path, struct error *error)
{
    g_autoptr(shared_run) run = run_find(cache, path);
    if (!run)
        return error_set(error, -ECONNABORTED, "the job ended as it began");
    json_auto_t *reply = NULL;
    int rc = contact_ask(run, json_pack("{ss}", "verb", run->admitted ? "sync" : "probe"), &reply,
                         error);
    if (rc == PEER_UNREACHABLE)
        return 0;
    if (rc < 0) {
        g_autofree char *why = g_strdup(error->message);
        return error_set(error, rc, "%s; " ADDRESS_ADVICE, why);
    }
    {
        LOCK_SCOPE(&run->lock);
        run->admitted = true;
        pthread_cond_broadcast(&run->wake);
    }
    const char *trouble = json_string_value(json_object_get(reply, "trouble"));
    return trouble ? error_set(error, 0, "rank 0 has had %s", trouble) : 1;
}

json_t *service_describe(struct cache *cache, const struct membership *membership)
{
    if (!membership->roster)
        return NULL;
    const char *address = membership->roster->peers[membership->rank].address;
    g_autoptr(shared_run) run = run_find(cache, membership->run);
    if (!run)
        return json_pack("{ss ss}", "address", address, "trouble",
                         "this node lost its place among the peers; join again");
    g_autofree char *trouble = contact_trouble(run);
    json_t *replicas = replication_describe(run);
    LOCK_SCOPE(&run->lock);
    return json_pack("{so ss ss? si sI sI sI}", "replicas", replicas, "address", address, "trouble",
                     trouble, "unreported", g_tree_nnodes(run->written), "requests_sent",
                     (json_int_t)run->requests_sent, "requests_served",
                     (json_int_t)run->requests_served, "received_bytes",
                     (json_int_t)peer_client_received(run->client));
}

struct probe {
    struct shared_run *run;
    json_t **results; /* by rank */
};

static int probe_one(void *context, size_t rank, struct error *unused G_GNUC_UNUSED)
{
    const struct probe *probe = context;
    struct shared_run *run = probe->run;
    if (rank == run->rank)
        return 0;
    const struct peer *peer = &run->roster->peers[rank];
    json_auto_t *ping = json_pack("{ss}", "verb", "ping");
    json_auto_t *reply = NULL;
    struct error error;
    int rc = peer_client_send(
        run->client, &(struct peer_exchange){rank, ping, .patience = 2 * SECOND}, &reply, &error);
    probe->results[rank] =
        json_pack("{ss si ss ss ss?}", "run", run->path, "rank", (int)rank, "node", peer->node,
                  "address", peer->address, "why", rc < 0 ? error.message : NULL);
    return 0;
}

json_t *service_probe(struct cache *cache, const char *path)
{
    json_t *all = json_array();
    g_autoptr(GPtrArray) runs = run_select(cache, "");
    FOR_EACH (struct shared_run, run, runs) {
        unsigned nodes = path_overlaps(run->path, path) ? run->roster->nodes : 0;
        g_autofree json_t **results = g_new0(json_t *, nodes);
        (void)parallel_run(nodes, PROBE_WIDTH, probe_one, &(struct probe){run, results}, NULL);
        for (unsigned rank = 0; rank < nodes; rank++)
            json_array_append_new(all, results[rank]);
    }
    return all;
}
