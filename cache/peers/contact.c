#include "cache/peers/contact.h"

#include "base/json.h"
#include "base/path.h"
#include "cache/peers/coordinator.h"
#include "cache/peers/remote.h"
#include "cache/peers/replication.h"

#define FIRST_PAUSE (2 * MILLISECOND)
#define LONGEST_PAUSE (200 * MILLISECOND)
/* For two clocks that do not run at quite the same rate. */
#define LEASE_MARGIN (LEASE / 100)
#define MAX_ERRNO 200

static void introduce(struct shared_run *run, json_t *request)
{
    LOCK_SCOPE(&run->cache->lock);
    const struct membership *membership = membership_sharing(run->cache, run->path);
    bool busy = membership && membership_is_busy(run->cache, membership);
    bool running = run_has_command(run);
    LOCK_SCOPE(&run->lock);
    json_object_update_new(request, json_pack("{sb sb sI}", "busy", busy, "running", running,
                                              "sent", (json_int_t)clock_wall()));
    struct contact *contact = &run->contact;
    contact->busy = busy;
    if (!contact->behind)
        contact->leased_until =
            MAX(contact->leased_until, contact->heard_at + LEASE + LEASE_MARGIN);
    json_object_update_missing_new(request,
                                   json_pack("{ss sI sb sI}", "epoch", contact->epoch.text, "heard",
                                             (json_int_t)contact->heard, "behind", contact->behind,
                                             "position", (json_int_t)run->log.position));
}

/* With the run's lock. */
static void note_trouble(struct shared_run *run, const char *trouble)
{
    g_free(run->contact.trouble);
    run->contact.trouble = g_strdup(trouble);
}

/* A new daemon on rank 0 has an empty registry, so this node must report all its files again. */
static void note_reply(struct shared_run *run, const json_t *reply)
{
    struct contact *contact = &run->contact;
    struct token epoch;
    token_parse(json_string_value(json_object_get(reply, "epoch")), &epoch);
    LOCK_SCOPE(&run->lock);
    if (!token_equal(&epoch, &contact->epoch)) {
        contact->epoch = epoch;
        contact->heard = 0;
        contact->behind = true;
        g_tree_replace(run->replaced, g_strdup(run->path), NULL);
    }
    if (json_get_count(reply, "now") >= contact->heard) {
        contact->heard = json_get_count(reply, "now");
        contact->heard_at = clock_steady();
    }
    contact->lost_at = 0;
    note_trouble(run, json_string_value(json_object_get(reply, "trouble")));
}

static int follow(struct shared_run *run, json_t *item, struct error *error)
{
    json_int_t number;
    json_t *json;
    struct peer_change change;
    if (json_unpack(item, "[Io]", &number, &json) < 0 ||
        !peer_change_from_json(json, run->path, &change) || cache_is_view(change.path))
        return error_set(error, -EIO, "rank 0 sent a malformed change");
    if (number <= run_position(run))
        return 0;
    EDIT_SCOPE(edit, run);
    if (number <= run_position(run))
        return 0;
    edit.number = number;
    int rc = edit_follow(&edit, &change);
    if (rc < 0)
        return error_set(error, -EIO, "cannot follow a peer's change to %s: %s", change.path,
                         g_strerror(-rc));
    if (change.to)
        remote_note_renamed(run, change.path, change.to);
    LOCK_SCOPE(&run->lock);
    change_log_set_position(&run->log, number);
    if (change.type != PEER_SET_ATTRIBUTES)
        path_tree_remove(run->known, change.path);
    if (change.to)
        path_tree_remove(run->known, change.to);
    if (change.origin == run->rank)
        g_hash_table_remove(run->awaited, change.id.text);
    return 0;
}

static int exchange(struct shared_run *run, json_t *request, json_t **reply, struct error *error)
{
    introduce(run, request);
    run->requests_sent++;
    bool listens = g_strcmp0(json_string_value(json_object_get(request, "verb")), "listen") == 0;
    struct peer_exchange exchange = {0, request,
                                     .patience = listens ? 2 * LISTEN_TIME : PEER_PATIENCE};
    int rc = peer_client_send(run->client, &exchange, reply, error);
    if (rc == PEER_UNREACHABLE) {
        LOCK_SCOPE(&run->lock);
        run->contact.lost_at = run->contact.lost_at ? run->contact.lost_at : clock_steady();
        note_trouble(run, error->message);
    }
    if (rc < 0)
        return rc;
    note_reply(run, *reply);
    const json_t *changes = json_object_get(*reply, "changes");
    for (size_t i = 0; rc == 0 && i < json_array_size(changes); i++)
        rc = follow(run, json_array_get(changes, i), error);
    if (rc < 0)
        state_report(run->cache, "%s", error->message);
    return rc;
}

static int catch_up(struct shared_run *run, int64_t position, struct error *error)
{
    int rc = 0;
    for (int64_t before; rc == 0 && (before = run_position(run)) < position;) {
        json_auto_t *request = json_pack("{ss}", "verb", "sync");
        json_auto_t *reply = NULL;
        rc = exchange(run, request, &reply, error);
        if (rc == 0 && run_position(run) == before)
            rc = error_set(error, -EIO, "rank 0 no longer has the changes that this node missed");
    }
    return rc;
}

int contact_ask(struct shared_run *run, json_t *request, json_t **reply, struct error *error)
{
    G_GNUC_UNUSED json_auto_t *owned = request;
    struct error ignored;
    error = error ? error : &ignored;
    g_clear_pointer(reply, json_decref);
    if (!request)
        return error_set(error, -EILSEQ, "a name is not UTF-8");
    int rc = 0;
    if (run->rank == 0)
        *reply = coordinator_answer(run, 0, request);
    else if ((rc = exchange(run, request, reply, error)) == 0)
        rc = catch_up(run, json_get_count(*reply, "position"), error);
    int64_t code = rc < 0 ? 0 : json_get_count(*reply, "error");
    if (code == 0)
        return rc;
    const char *why = json_string_value(json_object_get(*reply, "why"));
    rc = code > MAX_ERRNO || code == EHOSTUNREACH ? -EIO : -(int)code;
    return error_set(error, rc, "%s", why ? why : g_strerror(-rc));
}

bool contact_should_try(struct shared_run *run, struct attempts *attempts, int *rc)
{
    int64_t now = clock_steady();
    if (attempts->count == 0)
        attempts->began = now;
    else if (*rc != -EAGAIN && *rc != PEER_UNREACHABLE)
        return false;
    bool given_up;
    {
        LOCK_SCOPE(&run->lock);
        given_up = run->contact.lost_at && now - run->contact.lost_at > PEER_PATIENCE;
    }
    int64_t limit = *rc == -EAGAIN ? PEER_PATIENCE + LEASE : PEER_PATIENCE;
    if (given_up || run->stopping || now - attempts->began > limit) {
        *rc = PEER_UNREACHABLE;
        return false;
    }
    if (attempts->count > 1)
        clock_sleep(MIN(FIRST_PAUSE << MIN(attempts->count, 10U), LONGEST_PAUSE));
    attempts->count++;
    return true;
}

int contact_insist(struct shared_run *run, const json_t *request, json_t **reply)
{
    struct attempts attempts = {0};
    bool again = false;
    int rc = 0;
    while (contact_should_try(run, &attempts, &rc)) {
        again |= rc == PEER_UNREACHABLE;
        json_t *copy = json_copy((json_t *)request);
        if (again)
            json_object_set_new(copy, "again", json_true());
        rc = contact_ask(run, copy, reply, NULL);
    }
    return rc;
}

char *contact_trouble(struct shared_run *run)
{
    if (run->rank == 0)
        return coordinator_trouble(run);
    LOCK_SCOPE(&run->lock);
    return g_strdup(run->contact.trouble);
}

void contact_fall_behind(struct shared_run *run)
{
    LOCK_SCOPE(&run->lock);
    run->contact.behind = true;
    for (int64_t left; (left = run->contact.leased_until - clock_steady()) > 0 && !run->stopping;)
        clock_wait(&run->wake, &run->lock, left);
}

/* Rank 0 is waiting for the saves that it does not know of. */
static void hurry(struct shared_run *run)
{
    LOCK_SCOPE(&run->cache->lock);
    struct membership *membership = membership_sharing(run->cache, run->path);
    if (!membership || !membership_is_busy(run->cache, membership))
        return;
    membership->wanted_at = membership->flushing_at = clock_steady();
    FOR_EACH_VALUE (struct unit, unit, membership->watched)
        if (unit_is_dirty(unit))
            unit_hurry(unit, membership->board && membership->board->closing);
}

void *contact_listen(void *context)
{
    struct shared_run *run = context;
    int64_t board = 0;
    for (unsigned failures = 0; !run->stopping;) {
        json_auto_t *reply = NULL;
        int rc =
            !run->admitted
                ? -EBUSY
                : contact_ask(run,
                              json_pack("{ss sI sI}", "verb", "listen", "board", (json_int_t)board,
                                        "plan", (json_int_t)replication_serial(run)),
                              &reply, NULL);
        /* Rank 0 stops listening when the job ends. */
        if ((rc == PEER_UNREACHABLE && failures == 0) ||
            (rc == 0 && json_get_count(reply, "board") != board))
            run_look_at_board(run);
        if (rc == 0 && json_is_true(json_object_get(reply, "flushing")))
            hurry(run);
        if (rc == 0)
            replication_hear(run, json_object_get(reply, "plan"));
        board = rc == 0 ? json_get_count(reply, "board") : board;
        failures = rc < 0 ? failures + 1 : 0;
        LOCK_SCOPE(&run->lock);
        if (failures > 1 && !run->stopping)
            clock_wait(&run->wake, &run->lock, MIN(FIRST_PAUSE * failures * failures, LISTEN_TIME));
    }
    return NULL;
}
