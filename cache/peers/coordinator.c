/* Leases, the spreading of changes, and the part that all of rank 0's replies have in common. */
#include "cache/peers/coordinator.h"

#include "base/json.h"
#include "base/path.h"
#include "cache/peers/commits.h"
#include "cache/peers/replication.h"
#include "peer/registry.h"

/* Changes are announced once they pause, so that removing a tree takes few messages. */
#define PAUSE (20 * MILLISECOND)
#define ANNOUNCE_PERIOD (5 * SECOND)
#define SWEEP_PERIOD (500 * MILLISECOND)
#define NODES_NAMED 4

void coordinator_start(struct shared_run *run, bool resumed)
{
    unsigned nodes = run->roster->nodes;
    struct coordinator *coordinator = run->coordinator =
        g_malloc0(sizeof *coordinator + nodes * sizeof(struct standing));
    coordinator->epoch = token_new();
    coordinator->registry = registry_new();
    clock_condition_init(&coordinator->news);
    /* The others may have given up on the last daemon, and need a moment to find this one. */
    for (unsigned rank = 1; rank < nodes; rank++)
        coordinator->standings[rank] = (struct standing){clock_steady(), .busy = resumed};
    if (resumed && run->log.unfinished)
        coordinator_redo(run, run->log.unfinished);
}

void coordinator_stop(struct shared_run *run)
{
    EXCLUSIVE_SCOPE(run->cache->disk);
    LOCK_SCOPE(&run->lock);
    g_clear_pointer(&run->coordinator->refusal, g_free);
    g_clear_pointer(&run->coordinator->registry, g_tree_unref);
}

/* Locked, and with the run's lock. Returns whether rank 0 has just begun to wait for a busy node.
 */
static bool exchange_with_job(struct shared_run *run, int64_t now)
{
    struct coordinator *coordinator = run->coordinator;
    struct membership *membership = membership_sharing(run->cache, run->path);
    if (!membership)
        return false;
    membership->peers_busy = false;
    for (unsigned rank = 1; rank < run->roster->nodes; rank++)
        membership->peers_busy |= coordinator->standings[rank].busy;
    bool before = coordinator->flushing;
    coordinator->flushing = membership->peers_busy && now - membership->flushing_at < SECOND;
    return coordinator->flushing && !before;
}

void coordinator_tick(struct shared_run *run, int64_t board)
{
    struct coordinator *coordinator = run->coordinator;
    int64_t now = clock_steady();
    if (now - coordinator->swept_at > SWEEP_PERIOD) {
        coordinator->swept_at = now;
        commits_sweep(run);
    }
    LOCK_SCOPE(&run->cache->lock);
    LOCK_SCOPE(&run->lock);
    bool began_flushing = exchange_with_job(run, now);
    bool paused = now - coordinator->changed_at >= PAUSE;
    bool news = coordinator->board != board || began_flushing || run->stopping;
    if (paused || now - coordinator->announced_at > ANNOUNCE_PERIOD) {
        news |= coordinator->announced != run->log.position;
        coordinator->announced = run->log.position;
        coordinator->announced_at = now;
    }
    coordinator->board = board;
    if (news)
        pthread_cond_broadcast(&coordinator->news);
    int64_t made_by_all = run->log.position;
    for (unsigned rank = 1; run->log.changes.length > 0 && rank < run->roster->nodes; rank++)
        made_by_all = MIN(made_by_all, coordinator->standings[rank].position);
    change_log_trim(&run->log, made_by_all);
}

/* With the run's lock. */
static int64_t sure_until(struct shared_run *run, int64_t now)
{
    struct coordinator *coordinator = run->coordinator;
    if (coordinator->sure_until <= now) {
        coordinator->sure_until = INT64_MAX;
        for (unsigned rank = 1; rank < run->roster->nodes; rank++)
            coordinator->sure_until =
                MIN(coordinator->sure_until, coordinator->standings[rank].leased_until);
    }
    return coordinator->sure_until;
}

char *coordinator_trouble(struct shared_run *run)
{
    g_autoptr(GString) text = g_string_new("no word from ");
    int64_t now = clock_steady();
    unsigned count = 0;
    LOCK_SCOPE(&run->lock);
    if (sure_until(run, now) > now)
        return NULL;
    for (unsigned rank = 1; rank < run->roster->nodes; rank++) {
        if (run->coordinator->standings[rank].leased_until > now || ++count > NODES_NAMED)
            continue;
        g_autofree char *name = roster_describe(run->roster, rank);
        g_string_append_printf(text, "%s%s", count > 1 ? ", " : "", name);
    }
    if (count > NODES_NAMED)
        g_string_append_printf(text, " and %u more", count - NODES_NAMED);
    return g_strdup(text->str);
}

/* It tells the job at once, since a `wait` may follow the close that this request reports. */
static void note_busy(const struct question *question, struct standing *standing)
{
    struct shared_run *run = question->run;
    int64_t sent = json_get_count(question->request, "sent");
    bool busy = json_is_true(json_object_get(question->request, "busy"));
    LOCK_SCOPE(&run->cache->lock);
    struct membership *membership = membership_sharing(run->cache, run->path);
    if (membership)
        membership->peers_busy |= busy;
    LOCK_SCOPE(&run->lock);
    /* A step back of its clock, which would be larger than any delay, must not hide its word. */
    if (sent > standing->sent || standing->sent - sent > LEASE) {
        standing->sent = sent;
        standing->busy = busy;
        standing->running = json_is_true(json_object_get(question->request, "running"));
    }
}

/* A lease runs from the reply that the node had last received, and not from its request. So a
 * request that was long on its way extends nothing. Returns whether it was sent recently. */
static bool hear(const struct question *question, int64_t now)
{
    struct shared_run *run = question->run;
    struct standing *standing = &run->coordinator->standings[question->rank];
    const char *epoch = json_string_value(json_object_get(question->request, "epoch"));
    int64_t heard = MIN(json_get_count(question->request, "heard"), now);
    if (question->rank == 0 || g_strcmp0(epoch, run->coordinator->epoch.text) != 0)
        return question->rank == 0;
    note_busy(question, standing);
    if (!json_is_true(json_object_get(question->request, "behind"))) {
        LOCK_SCOPE(&run->lock);
        standing->leased_until = MAX(standing->leased_until, heard + LEASE);
        standing->position = MAX(standing->position, MIN(question->position, run->log.position));
    }
    return now - heard < LEASE;
}

/* Also has rank 0 look at the archive, if the node has put something there. */
static int answer_sync(struct question *question)
{
    struct shared_run *run = question->run;
    {
        LOCK_SCOPE(&run->lock);
        if (run->coordinator->refusal)
            return error_set(&question->error, -ECONNREFUSED, "%s", run->coordinator->refusal);
    }
    if (json_is_true(json_object_get(question->request, "answered")))
        run_look_at_board(run);
    return 0;
}

/* A node that has been out of touch for long counts as finished. */
static int answer_commands(struct question *question)
{
    struct shared_run *run = question->run;
    bool running = question->rank > 0 && run_has_command(run);
    int64_t recently = clock_steady() - PEER_PATIENCE;
    LOCK_SCOPE(&run->lock);
    for (unsigned rank = 1; !running && rank < run->roster->nodes; rank++) {
        const struct standing *standing = &run->coordinator->standings[rank];
        running = rank != question->rank && standing->running && standing->leased_until > recently;
    }
    json_object_set_new(question->reply, "running", json_boolean(running));
    return 0;
}

/* With the run's lock. A node that predates replicas names no plan, and is never sent one. */
static bool lacks_plan(const struct question *question)
{
    int64_t plan = question->run->coordinator->plan;
    return plan && json_object_get(question->request, "plan") &&
           json_get_count(question->request, "plan") != plan;
}

/* Returns whether the plan for replicas is among the news. */
static bool await_news(struct question *question)
{
    struct shared_run *run = question->run;
    struct coordinator *coordinator = run->coordinator;
    int64_t board = json_get_count(question->request, "board");
    int64_t until = clock_steady() + LISTEN_TIME;
    LOCK_SCOPE(&run->lock);
    bool flushing = coordinator->flushing;
    for (int64_t left; (flushing || !coordinator->flushing) &&
                       question->position >= coordinator->announced &&
                       board == coordinator->board && !lacks_plan(question) && !run->stopping &&
                       (left = until - clock_steady()) > 0;)
        clock_wait(&coordinator->news, &run->lock, left);
    json_object_set_new(question->reply, "board", json_integer(coordinator->board));
    json_object_set_new(question->reply, "flushing", json_boolean(coordinator->flushing));
    return lacks_plan(question);
}

static int answer_listen(struct question *question)
{
    if (!json_object_get(question->request, "plan"))
        replication_note_old_node(question->run, question->rank);
    if (await_news(question))
        json_object_set_new(question->reply, "plan",
                            replication_plan(question->run, question->rank));
    return 0;
}

/* The node has reached rank 0, which now tries the other way. */
static int answer_probe(struct question *question)
{
    struct shared_run *run = question->run;
    json_auto_t *ping = json_pack("{ss}", "verb", "ping");
    json_auto_t *reply = NULL;
    struct peer_exchange exchange = {question->rank, ping, .patience = LEASE};
    if (peer_client_send(run->client, &exchange, &reply, &question->error) == 0)
        return 0;
    LOCK_SCOPE(&run->lock);
    g_free(run->coordinator->refusal);
    run->coordinator->refusal = g_strconcat("rank 0 ", question->error.message, NULL);
    return error_set(&question->error, -ECONNREFUSED, "%s", run->coordinator->refusal);
}

/* Whether `change` removes something inside the directory that `later` removes. */
static bool is_covered(const json_t *change, const json_t *later)
{
    const char *type = json_string_value(json_object_get(change, "type"));
    return later && (g_str_equal(type, "unlink") || g_str_equal(type, "rmdir")) &&
           path_within(json_string_value(json_object_get(change, "path")),
                       json_string_value(json_object_get(later, "path")));
}

/* With the run's lock. Adds the changes that the node lacks, up to `position`. A run of removals
 * that ends with their directory's is sent as that one. */
static void add_changes(const struct question *question, int64_t position)
{
    const struct change_log *log = &question->run->log;
    GQueue wanted = G_QUEUE_INIT;
    const json_t *cover = NULL;
    int64_t number = log->position;
    bool has_all = question->position >= change_log_trimmed(log);
    for (GList *at = log->changes.tail; has_all && at && number > question->position;
         at = at->prev, number--) {
        bool own = json_get_count(at->data, "origin") == question->rank;
        if (number > position || (!own && is_covered(at->data, cover)))
            continue;
        const char *type = json_string_value(json_object_get(at->data, "type"));
        cover = g_str_equal(type, "rmdir") ? at->data : NULL;
        g_queue_push_head(&wanted, json_pack("[Io]", (json_int_t)number, json_deep_copy(at->data)));
    }
    json_t *changes = json_array();
    while (wanted.length > 0 && json_array_size(changes) < PEER_MAX_ITEMS)
        json_array_append_new(changes, g_queue_pop_head(&wanted));
    g_queue_clear_full(&wanted, (GDestroyNotify)json_decref);
    json_object_set_new(question->reply, "changes", changes);
    json_object_set_new(question->reply, "position", json_integer(position));
}

static const struct verb {
    const char *name;
    int (*answer)(struct question *question);
    bool needs_contact; /* it is refused if the node's last contact was long ago */
} verbs[] = {
    {"look", answer_look, false},         {"list", answer_list, false},
    {"make", answer_make, true},          {"change", answer_change, true},
    {"report", answer_report, true},      {"sync", answer_sync, false},
    {"listen", answer_listen, true},      {"probe", answer_probe, false},
    {"state", answer_statement, true},    {"safety", answer_safety, false},
    {"commands", answer_commands, false},
};

static const struct verb *find_verb(const json_t *request)
{
    const char *name = json_string_value(json_object_get(request, "verb"));
    for (size_t i = 0; i < G_N_ELEMENTS(verbs); i++)
        if (g_strcmp0(name, verbs[i].name) == 0)
            return &verbs[i];
    return NULL;
}

json_t *coordinator_answer(struct shared_run *run, unsigned rank, json_t *request)
{
    struct coordinator *coordinator = run->coordinator;
    struct question question = {
        run, rank, request, json_object(), json_get_count(request, "position"), .error = {""}};
    const struct verb *verb = find_verb(request);
    int64_t now = clock_steady();
    bool recent = hear(&question, now);
    int64_t doubt;
    {
        LOCK_SCOPE(&run->lock);
        doubt = now - sure_until(run, now);
        question.position = rank == 0 ? run->log.position : question.position;
        /* Every node had made the changes that were trimmed, so it sent this before it made them.
         */
        recent &= question.position >= change_log_trimmed(&run->log);
    }
    question.sure = doubt < 0;
    int rc = !verb ? -EPROTO : verb->needs_contact && !recent ? -EAGAIN : verb->answer(&question);
    /* A node that is only restarting will be back soon. */
    if (json_is_true(json_object_get(question.reply, "unsure")) && doubt < PEER_PATIENCE)
        rc = -EAGAIN;

    g_autofree char *trouble = coordinator_trouble(run);
    g_autofree char *why = g_utf8_make_valid(question.error.message, -1);
    json_object_update_new(question.reply,
                           json_pack("{si ss* ss sI ss*}", "error", -rc, "why", *why ? why : NULL,
                                     "epoch", coordinator->epoch.text, "now",
                                     (json_int_t)clock_steady(), "trouble", trouble));
    LOCK_SCOPE(&run->lock);
    if (rank > 0)
        add_changes(&question, verb && verb->answer == answer_listen ? coordinator->announced
                                                                     : run->log.position);
    return question.reply;
}
