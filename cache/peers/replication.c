#include "cache/peers/replication.h"

#include "base/json.h"
#include "base/log.h"
#include "cache/mirror/room.h"
#include "cache/model/links.h"
#include "cache/model/part.h"
#include "cache/model/persist.h"
#include "cache/model/replicas.h"
#include "cache/model/series.h"
#include "cache/peers/contact.h"
#include "cache/peers/coordinator.h"
#include "cache/seal/assign.h"

#define TICK (20 * MILLISECOND)
/* Statements of many nodes are counted together. */
#define STEP_GAP (2 * MILLISECOND)

/* The state of replication_run(). */
struct teller {
    struct shared_run *run;
    GHashTable *fingerprints; /* by the id of a manifest, since they are slow to make */
    json_t *last;             /* the last statement, without parts */
    struct token epoch;       /* of the daemon that got it */
};

struct replication *replication_new(struct shared_run *run, const struct membership *membership)
{
    if (membership->replicas == 0)
        return NULL;
    struct replication *replication = g_new(struct replication, 1);
    *replication = (struct replication){
        .placement = {membership->nodes, MIN(membership->replicas, membership->nodes - 1)},
        .bandwidth = membership->peer_bandwidth,
        .client = peer_client_new(membership->roster),
        .unions = replica_judge_new_unions(),
        .plan = plan_new(),
    };
    pthread_mutex_init(&replication->ledger_lock, NULL);
    clock_condition_init(&replication->wake);
    struct ledger_host host = replica_judge_host(run);
    if (run->rank == 0)
        replication->ledger =
            ledger_new(&run->job, replication->placement, membership->names, &host, clock_wall());
    return replication;
}

void replication_free(struct replication *replication)
{
    if (!replication)
        return;
    peer_client_free(replication->client);
    ledger_free(replication->ledger);
    g_ptr_array_unref(replication->unions);
    plan_free(replication->arrived);
    plan_free(replication->plan);
    g_free(replication->trouble);
    g_free(replication);
}

/* Takes `plan`. */
static void deliver(struct shared_run *run, struct plan *plan)
{
    struct replication *replication = run->replication;
    LOCK_SCOPE(&run->cache->lock);
    plan_free(replication->arrived);
    replication->arrived = plan;
    replication->serial = plan->serial;
    pthread_cond_broadcast(&replication->wake);
}

void replication_hear(struct shared_run *run, json_t *plan)
{
    if (run->replication && plan)
        deliver(run, plan_from_json(plan, run->path));
}

int64_t replication_serial(struct shared_run *run)
{
    LOCK_SCOPE(&run->cache->lock);
    return run->replication ? run->replication->serial : 0;
}

json_t *replication_plan(struct shared_run *run, unsigned rank)
{
    LOCK_SCOPE(&run->replication->ledger_lock);
    g_autoptr(replica_plan) plan = ledger_plan(run->replication->ledger, rank);
    return plan_to_json(plan);
}

int answer_statement(struct question *question)
{
    struct shared_run *run = question->run;
    if (!run->replication)
        return -EPROTO;
    struct statement *statement = statement_from_json(question->request, run->path);
    LOCK_SCOPE(&run->replication->ledger_lock);
    ledger_hear(run->replication->ledger, question->rank, statement);
    pthread_cond_broadcast(&run->replication->wake);
    return 0;
}

void replication_note_old_node(struct shared_run *run, unsigned rank)
{
    if (!run->replication)
        return;
    struct statement *nothing = statement_new();
    nothing->trouble = g_strdup("its ckptfs is too old for replicas");
    LOCK_SCOPE(&run->replication->ledger_lock);
    nothing->seen = ledger_serial(run->replication->ledger);
    ledger_hear(run->replication->ledger, rank, nothing);
}

int answer_safety(struct question *question)
{
    struct shared_run *run = question->run;
    const char *path = peer_path(question->request, "path", run->path);
    int64_t refresh = json_get_count(question->request, "refresh");
    if (!run->replication || !path)
        return -EPROTO;
    g_autofree char *trouble = coordinator_trouble(run);
    LOCK_SCOPE(&run->replication->ledger_lock);
    struct ledger *ledger = run->replication->ledger;
    refresh = refresh ? refresh : ledger_refresh(ledger);
    int rc = trouble ? error_set(&question->error, -EAGAIN, "%s", trouble)
                     : ledger_check(ledger, path, refresh, &question->error);
    json_object_update_new(question->reply, json_pack("{sI sb sb}", "refresh", (json_int_t)refresh,
                                                      "safe", rc > 0, "stuck", rc < 0));
    return 0;
}

int replication_check(struct shared_run *run, const char *path, int64_t *refresh,
                      struct error *error)
{
    json_auto_t *reply = NULL;
    if (contact_ask(run,
                    json_pack("{ss ss sI}", "verb", "safety", "path", path, "refresh",
                              (json_int_t)*refresh),
                    &reply, error) < 0)
        return -EAGAIN;
    *refresh = json_get_count(reply, "refresh");
    const char *why = json_string_value(json_object_get(reply, "why"));
    return json_is_true(json_object_get(reply, "safe"))
               ? 1
               : error_set(error, json_is_true(json_object_get(reply, "stuck")) ? -EAGAIN : 0, "%s",
                           why ? why : "");
}

static void step_ledger(struct shared_run *run)
{
    struct replication *replication = run->replication;
    LOCK_SCOPE(&replication->ledger_lock);
    ledger_step(replication->ledger, clock_steady());
    int64_t serial = ledger_serial(replication->ledger);
    if (serial == replication_serial(run))
        return;
    deliver(run, ledger_plan(replication->ledger, 0));
    LOCK_SCOPE(&run->lock);
    run->coordinator->plan = serial;
    pthread_cond_broadcast(&run->coordinator->news);
}

/* The rest are called locked, up to act(). */

static struct token fingerprint_of(struct teller *teller, const struct unit *unit)
{
    if (!unit || !unit_is_whole(unit) || !unit_is_part(unit))
        return (struct token){""};
    struct token *known = g_hash_table_lookup(teller->fingerprints, unit->sealed->id.text);
    if (known)
        return *known;
    if (g_hash_table_size(teller->fingerprints) > 256)
        g_hash_table_remove_all(teller->fingerprints);
    struct token made = part_fingerprint(unit->sealed);
    g_hash_table_insert(teller->fingerprints, g_strdup(unit->sealed->id.text),
                        g_memdup2(&made, sizeof made));
    return made;
}

static bool has_all_bytes(struct cache *cache, const struct manifest *part)
{
    FOR_EACH (struct entry, entry, part->entries)
        if (entry->type == ENTRY_FILE && !replicas_have_bytes(cache, entry))
            return false;
    return true;
}

static void add_offer(struct teller *teller, const struct unit *unit, bool with_part,
                      struct statement *statement)
{
    const struct shared_run *run = teller->run;
    bool due = unit_is_due(unit) || unit_is_submitted(unit);
    bool owed = (unit_is_part(unit) || unit_is_submitted(unit)) && (due || !unit->series_name);
    if (!unit_needs_watching(unit) || (unit->members->len == 0 && !owed) ||
        (unit_is_temporary(unit) && !unit_is_dirty(unit)))
        return;
    /* The best checkpoint, for example. The policy archives it only once it is no longer kept. */
    due |=
        unit->series && unit->plan.protection != REASON_NONE && series_newest(unit->series) != unit;
    struct offer offer = {part_notice(unit, due ? NOTICE_DUE : NOTICE_HELD),
                          fingerprint_of(teller, unit), 0,
                          unit_is_dirty(unit) && !unit_is_blocked(unit), NULL};
    /* It changes with every write, and rank 0 need not hear of that. */
    if (!offer.fingerprint.text[0])
        offer.save->order = 0;
    else
        offer.saved_at = part_written_at(unit->sealed);
    G_GNUC_UNUSED auto_manifest struct manifest *own = offer.part =
        with_part && offer.fingerprint.text[0] &&
                notice_find(run->replication->plan->asked, unit->directory, unit->name)
            ? replicas_own_files(run->cache, unit)
            : NULL;
    statement_add_offer(statement, &offer);
    notice_free(offer.save);
}

static json_t *make_statement(struct teller *teller, const struct membership *membership,
                              bool with_parts)
{
    const struct shared_run *run = teller->run;
    g_autoptr(node_statement) statement = statement_new();
    statement->seen = run->replication->plan->serial;
    statement->trouble = g_strdup(run->replication->trouble);
    FOR_EACH_VALUE (struct unit, unit, membership->watched)
        add_offer(teller, unit, with_parts, statement);
    replicas_state(run->cache, run->path, false, statement);
    return statement_to_json(statement);
}

static void keep_own(struct teller *teller, const struct planned_set *planned)
{
    struct shared_run *run = teller->run;
    struct cache *cache = run->cache;
    const struct notice *save = planned->set->save;
    if ((!planned->fingerprint.text[0] && !planned->outline) ||
        replicas_find(cache, &planned->set->id, run->rank))
        return;
    const struct unit *unit = unit_find(cache, save->directory, save->name, notice_kind(save));
    struct token fingerprint = fingerprint_of(teller, unit);
    auto_manifest struct manifest *files =
        fingerprint.text[0] ? replicas_own_files(cache, unit) : NULL;
    if (!token_equal(&fingerprint, &planned->fingerprint) ||
        (files && !has_all_bytes(cache, files)))
        return;
    replicas_note_whole(
        cache, replicas_add(cache, &(struct kept_part){run->path, planned->set, run->rank, true,
                                                       files, .outline = planned->outline}));
}

static void follow_plan(struct teller *teller)
{
    struct cache *cache = teller->run->cache;
    struct replication *replication = teller->run->replication;
    g_autoptr(replica_plan) before = replication->plan;
    replication->plan = g_steal_pointer(&replication->arrived);
    links_attach(cache);
    FOR_EACH (struct planned_set, planned, replication->plan->sets) {
        const struct planned_set *earlier = plan_find(before, &planned->set->id);
        g_autofree char *path = replica_set_path(planned->set);
        if (planned->state == SET_SAFE && earlier && earlier->state != SET_SAFE &&
            teller->run->rank == 0)
            log_info("replicated %s: it would survive the loss of a node", path);
        if (planned->state != SET_DROPPED)
            keep_own(teller, planned);
    }
    FOR_EACH (struct kept_part, kept, replicas_all(cache)) {
        const struct planned_set *planned = plan_find(replication->plan, &kept->set->id);
        if (g_str_equal(kept->run, teller->run->path) &&
            (planned ? planned->state == SET_DROPPED : !kept->whole))
            replicas_release(cache, kept);
    }
    pthread_cond_broadcast(&replication->wake);
}

static void act(struct teller *teller)
{
    struct cache *cache = teller->run->cache;
    struct replication *replication = teller->run->replication;
    {
        LOCK_SCOPE(&cache->lock);
        if (!replication->arrived || replication->frozen)
            return;
    }
    /* The next statement must have every save that was closed before this plan was made. */
    assign_changes(cache);
    LOCK_SCOPE(&cache->lock);
    if (!replication->frozen)
        follow_plan(teller);
}

static void tell(struct teller *teller)
{
    struct shared_run *run = teller->run;
    struct cache *cache = run->cache;
    struct contact contact;
    {
        LOCK_SCOPE(&run->lock);
        contact = run->contact;
    }
    json_auto_t *brief = NULL;
    json_t *request;
    {
        LOCK_SCOPE(&cache->lock);
        const struct membership *membership = membership_sharing(cache, run->path);
        if (!membership || run->replication->frozen || contact.lost_at || contact.behind)
            return;
        brief = make_statement(teller, membership, false);
        if (json_equal(brief, teller->last) && token_equal(&contact.epoch, &teller->epoch))
            return;
        request = make_statement(teller, membership, true);
    }
    json_object_set_new(request, "verb", json_string("state"));
    /* A part counts only once a restart would find it. */
    if (!json_equal(json_object_get(brief, "holdings"),
                    json_object_get(teller->last, "holdings")) &&
        persist_flush(cache, NULL) < 0) {
        json_object_set_new(request, "holdings", json_array());
        json_object_set_new(request, "trouble", json_string("it cannot write its index"));
        json_object_clear(brief);
        clock_sleep(LISTEN_TIME);
    }
    json_auto_t *reply = NULL;
    g_clear_pointer(&teller->last, json_decref);
    if (contact_ask(run, request, &reply, NULL) == 0)
        teller->last = g_steal_pointer(&brief);
    teller->epoch = contact.epoch;
}

static void note_safety(struct shared_run *run, bool in_touch)
{
    LOCK_SCOPE(&run->cache->lock);
    run->replication->in_touch = in_touch;
    FOR_EACH (struct kept_part, kept, replicas_all(run->cache)) {
        const struct planned_set *planned = plan_find(run->replication->plan, &kept->set->id);
        if (!g_str_equal(kept->run, run->path))
            continue;
        kept->safe = in_touch && planned && planned->state == SET_SAFE;
        kept->due = planned ? planned->due : kept->due;
    }
}

void *replication_run(void *context)
{
    struct shared_run *run = context;
    g_autoptr(GHashTable) fingerprints =
        g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    struct teller teller = {run, fingerprints, NULL, {""}};
    while (!run->stopping) {
        if (run->rank == 0)
            step_ledger(run);
        act(&teller);
        if (run->admitted)
            tell(&teller);
        g_autofree char *trouble = contact_trouble(run);
        /* A rank 0 that refuses statements no longer stands behind its plan. */
        note_safety(run, !trouble && teller.last);
        room_watch_replicas(run->cache);
        clock_sleep(STEP_GAP);
        LOCK_SCOPE(&run->cache->lock);
        if (!run->replication->arrived || run->replication->frozen)
            clock_wait(&run->replication->wake, &run->cache->lock, TICK);
    }
    json_decref(teller.last);
    note_safety(run, false);
    return NULL;
}

bool replication_is_behind(struct shared_run *run)
{
    const struct membership *membership = membership_sharing(run->cache, run->path);
    if (!run->replication || !membership)
        return false;
    FOR_EACH_VALUE (struct unit, unit, membership->watched)
        if (unit_is_whole(unit) && unit_is_part(unit) &&
            (!unit->series || series_newest(unit->series) == unit) &&
            !replicas_of_unit(run->cache, unit, KEPT_ANYHOW))
            return true;
    return run->replication->plan->asked->len > 0;
}

void replication_freeze(struct shared_run *run, bool frozen)
{
    CHECK_LOCKED(run->cache);
    if (run->replication)
        run->replication->frozen = frozen;
}

json_t *replication_describe(struct shared_run *run)
{
    CHECK_LOCKED(run->cache);
    const struct replication *replication = run->replication;
    json_t *saves = json_array();
    if (replication)
        FOR_EACH (struct planned_set, planned, replication->plan->sets) {
            g_autofree char *path = replica_set_path(planned->set);
            if (planned->state != SET_DROPPED && token_equal(&planned->set->job, &run->job))
                json_array_append_new(
                    saves,
                    json_pack("{ss sb ss?}", "path", path, "safe",
                              replication->in_touch && planned->state == SET_SAFE, "why",
                              replication->in_touch ? planned->why : "a node is out of touch"));
        }
    return json_pack("{si sI so}", "count", replication ? (int)replication->placement.replicas : 0,
                     "received_bytes", replication ? (json_int_t)replication->received : 0, "saves",
                     saves);
}
