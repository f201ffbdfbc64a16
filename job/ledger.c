#include "job/ledger.h"

#include "base/clock.h"
#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"

/* How often the host is asked again about what no statement has changed. */
#define REVIEW_PERIOD (250 * MILLISECOND)
#define OWNER_BIT 1U

/* A save of which some node offers a part. */
struct candidate {
    struct notice *save; /* from the lowest rank that offers it */
    uint64_t signature;  /* of all its parts */
    int64_t changed_at;
    int64_t asked; /* the serial of the plan that asked for these parts, or 0 */
    bool declared; /* it has a set of these parts */
    bool archived;
    int64_t judge_at;
    char *why; /* it was judged, and is not whole */

    /* Counted at each step. */
    unsigned offers;
    uint64_t next_signature;
    int64_t saved_at;
    bool unsealed;
    bool writing;
    bool due;
};

struct tracked {
    struct replica_set *set;
    enum set_state state;
    bool was_safe;
    int64_t serial;             /* of the first plan that had it */
    uint64_t signature;         /* these three are only known to the ledger that made the set */
    struct token *fingerprints; /* by rank */
    struct manifest *outline;
    char *why;
    bool troubled;
    bool due;

    /* Counted at each step. */
    uint8_t *held; /* by part: OWNER_BIT, and bit N for its Nth replica */
    unsigned holdings;
    unsigned owners;
};

struct ledger {
    struct token job;
    struct placement placement;
    GPtrArray *names;
    struct ledger_host host;
    struct statement **statements; /* by rank; NULL until it has made one */
    GHashTable *candidates;        /* by path */
    GPtrArray *sets;               /* struct tracked */
    int64_t serial;
    int64_t seen_by_all; /* as of the last step; negative until all have made a statement */
    int64_t made_at;
    bool heard;
    bool changed; /* the plan has, in this step */
    int64_t review_at;
};

static void candidate_free(void *item)
{
    g_autofree struct candidate *candidate = item;
    notice_free(candidate->save);
    g_free(candidate->why);
}

static void tracked_free(void *item)
{
    g_autofree struct tracked *tracked = item;
    replica_set_unref(tracked->set);
    g_free(tracked->fingerprints);
    manifest_unref(tracked->outline);
    g_free(tracked->why);
    g_free(tracked->held);
}

struct ledger *ledger_new(const struct token *job, struct placement placement,
                          const GPtrArray *names, const struct ledger_host *host, int64_t wall)
{
    struct ledger ledger = {
        .job = *job,
        .placement = placement,
        .names = text_array_copy(names),
        .host = *host,
        .statements = g_new0(struct statement *, placement.nodes),
        .candidates = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, candidate_free),
        .sets = g_ptr_array_new_with_free_func(tracked_free),
        .serial = wall,
        .seen_by_all = -1,
        .made_at = wall,
    };
    return g_memdup2(&ledger, sizeof ledger);
}

void ledger_free(struct ledger *ledger)
{
    if (!ledger)
        return;
    for (unsigned rank = 0; rank < ledger->placement.nodes; rank++)
        statement_free(ledger->statements[rank]);
    g_free(ledger->statements);
    g_hash_table_unref(ledger->candidates);
    g_ptr_array_unref(ledger->sets);
    g_ptr_array_unref(ledger->names);
    g_free(ledger);
}

void ledger_hear(struct ledger *ledger, unsigned rank, struct statement *statement)
{
    /* It is a serial of the last ledger, whose clock was ahead. */
    if (statement->seen > ledger->serial)
        statement->seen = 0;
    statement_free(ledger->statements[rank]);
    ledger->statements[rank] = statement;
    ledger->heard = true;
}

static char *key_of(const struct notice *save)
{
    return g_strconcat(save->directory, "//", save->name, NULL);
}

static struct candidate *find_candidate(const struct ledger *ledger, const struct notice *save)
{
    g_autofree char *key = key_of(save);
    return g_hash_table_lookup(ledger->candidates, key);
}

static void count_offer(struct ledger *ledger, unsigned rank, const struct offer *offer)
{
    struct candidate *candidate = find_candidate(ledger, offer->save);
    if (!candidate)
        g_hash_table_insert(ledger->candidates, key_of(offer->save),
                            candidate = g_new0(struct candidate, 1));
    if (candidate->offers++ == 0) {
        notice_free(candidate->save);
        candidate->save = notice_copy(offer->save);
    }
    candidate->unsealed |= !offer->fingerprint.text[0];
    candidate->saved_at = MAX(candidate->saved_at, offer->saved_at);
    candidate->writing |= offer->writing;
    candidate->due |= offer->save->state == NOTICE_DUE;
    if (offer->fingerprint.text[0])
        candidate->next_signature +=
            g_ascii_strtoull(offer->fingerprint.text + TOKEN_LENGTH / 2, NULL, 16) * (2 * rank + 1);
}

static struct tracked *track(struct ledger *ledger, struct replica_set *set)
{
    FOR_EACH (struct tracked, tracked, ledger->sets)
        if (token_equal(&tracked->set->id, &set->id))
            return tracked;
    struct tracked *tracked = g_new(struct tracked, 1);
    *tracked = (struct tracked){.set = replica_set_ref(set),
                                .serial = ledger->serial + 1,
                                .held = g_new0(uint8_t, ledger->placement.nodes)};
    g_ptr_array_add(ledger->sets, tracked);
    ledger->made_at = MAX(ledger->made_at, set->made_at);
    ledger->changed = true;
    return tracked;
}

static bool is_current(const struct ledger *ledger, const struct tracked *tracked)
{
    return token_equal(&tracked->set->job, &ledger->job);
}

static void count_holding(struct ledger *ledger, unsigned rank, const struct holding *holding)
{
    struct tracked *tracked = track(ledger, holding->set);
    tracked->holdings++;
    /* A set that an earlier ledger made may have been safe, and so stays until a later one is. */
    tracked->was_safe |= !tracked->fingerprints;
    if (!is_current(ledger, tracked) || holding->part >= ledger->placement.nodes)
        return;
    if (holding->part == rank && !(tracked->held[rank] & OWNER_BIT)) {
        tracked->held[rank] |= OWNER_BIT;
        tracked->owners++;
    }
    for (unsigned nth = 1; nth <= ledger->placement.replicas; nth++)
        if (placement_partner(ledger->placement, holding->part, nth) == rank)
            tracked->held[holding->part] |= 1U << nth;
}

static void count(struct ledger *ledger)
{
    FOR_EACH_VALUE (struct candidate, candidate, ledger->candidates) {
        candidate->offers = 0;
        candidate->next_signature = 0;
        candidate->saved_at = 0;
        candidate->unsealed = candidate->writing = candidate->due = false;
    }
    FOR_EACH (struct tracked, tracked, ledger->sets) {
        memset(tracked->held, 0, ledger->placement.nodes);
        tracked->holdings = tracked->owners = 0;
    }
    ledger->seen_by_all = INT64_MAX;
    for (unsigned rank = 0; rank < ledger->placement.nodes; rank++) {
        const struct statement *statement = ledger->statements[rank];
        ledger->seen_by_all = MIN(ledger->seen_by_all, statement ? statement->seen : -1);
        if (!statement)
            continue;
        FOR_EACH (struct offer, offer, statement->offers)
            count_offer(ledger, rank, offer);
        FOR_EACH (struct holding, holding, statement->holdings)
            count_holding(ledger, rank, holding);
    }
}

static const struct offer *find_offer(const struct statement *statement, const struct notice *save)
{
    FOR_EACH (struct offer, offer, statement->offers)
        if (notice_is_of(offer->save, save->directory, save->name))
            return offer;
    return NULL;
}

/* Takes `why`. */
static void put_off(struct candidate *candidate, char *why, int64_t now)
{
    g_free(candidate->why);
    candidate->why = why;
    candidate->judge_at = now + (why ? 4 * REVIEW_PERIOD : 0);
}

static void declare(struct ledger *ledger, struct candidate *candidate, int64_t now)
{
    unsigned nodes = ledger->placement.nodes;
    g_autofree struct manifest **by_rank = g_new0(struct manifest *, nodes);
    g_autofree struct token *fingerprints = g_new0(struct token, nodes);
    struct replica_set model = {token_new(), ledger->job, .save = candidate->save};
    for (unsigned rank = 0; rank < nodes; rank++) {
        const struct offer *offer = find_offer(ledger->statements[rank], candidate->save);
        model.parts += offer || rank == 0;
        if (offer && !offer->part) {
            put_off(candidate, g_strdup_printf("rank %u has sent no list of its files", rank), now);
            return;
        }
        by_rank[rank] = offer ? offer->part : NULL;
        fingerprints[rank] = offer ? offer->fingerprint : fingerprints[rank];
    }
    auto_manifest struct manifest *merged = NULL;
    struct error error;
    int rc = ledger->host.judge(ledger->host.context, candidate->save, by_rank,
                                now - candidate->changed_at, &merged, &error);
    put_off(candidate, rc < 0 && rc != -EAGAIN ? g_utf8_make_valid(error.message, -1) : NULL, now);
    if (rc < 0)
        return;
    model.saved_at = part_written_at(merged);
    model.made_at = ledger->made_at + 1;
    g_autoptr(replica_set) set = replica_set_new(&model);
    struct tracked *tracked = track(ledger, set);
    tracked->signature = candidate->signature;
    tracked->fingerprints = g_steal_pointer(&fingerprints);
    tracked->outline = outline_of(merged);
    candidate->declared = true;
    candidate->asked = 0;
}

static bool is_passed(const struct ledger *ledger, const struct notice *save)
{
    FOR_EACH (struct tracked, tracked, ledger->sets)
        if (tracked->state != SET_DROPPED && notice_precedes(save, tracked->set->save))
            return true;
    return false;
}

static gboolean consider(void *key G_GNUC_UNUSED, void *value, void *context)
{
    struct ledger *ledger = context;
    struct candidate *candidate = value;
    int64_t now = ledger->review_at - REVIEW_PERIOD;
    if (candidate->signature != candidate->next_signature) {
        candidate->signature = candidate->next_signature;
        candidate->changed_at = now;
        candidate->declared = false;
        candidate->asked = 0;
        put_off(candidate, NULL, now);
    }
    candidate->archived = ledger->host.is_archived(ledger->host.context, candidate->save,
                                                   candidate->saved_at, candidate->due);
    bool wanted = candidate->offers > 0 && !candidate->archived && !candidate->unsealed &&
                  !candidate->declared && (candidate->due || !is_passed(ledger, candidate->save));
    if (!wanted) {
        candidate->asked = 0;
    } else if (!candidate->asked) {
        candidate->asked = ledger->serial + 1;
        ledger->changed = true;
    } else if (ledger->seen_by_all >= candidate->asked && now >= candidate->judge_at) {
        declare(ledger, candidate, now);
    }
    return candidate->offers == 0;
}

static bool is_kept_by_owners(const struct tracked *tracked)
{
    return tracked->owners == tracked->set->parts;
}

/* Sets `why` to what the first of the nodes that lack a replica has said. */
static bool is_safe(const struct ledger *ledger, struct tracked *tracked)
{
    g_autoptr(GArray) late = g_array_new(false, false, sizeof(unsigned));
    const char *trouble = NULL;
    for (unsigned part = 0; part < ledger->placement.nodes; part++)
        for (unsigned nth = 1; nth <= ledger->placement.replicas; nth++) {
            unsigned partner = placement_partner(ledger->placement, part, nth);
            if (!(tracked->held[part] & OWNER_BIT) || tracked->held[part] & 1U << nth)
                continue;
            if (ledger->statements[partner]->trouble && !trouble) {
                trouble = ledger->statements[partner]->trouble;
                g_array_set_size(late, 0);
                g_array_append_val(late, partner);
            } else if (!trouble) {
                g_array_append_val(late, partner);
            }
        }
    g_autofree char *ranks = message_name_ranks(late, ledger->names);
    g_free(tracked->why);
    tracked->why = trouble         ? g_strdup_printf("%s: %s", ranks, trouble)
                   : late->len > 0 ? g_strdup_printf("waiting for the replica on %s", ranks)
                   : is_kept_by_owners(tracked)
                       ? NULL
                       : g_strdup("waiting for the nodes to keep their parts");
    tracked->troubled = trouble != NULL;
    return !tracked->why;
}

static bool is_due(const struct ledger *ledger, const struct tracked *tracked)
{
    const struct candidate *candidate = find_candidate(ledger, tracked->set->save);
    return candidate && candidate->due;
}

/* Whether a later set makes this one needless. */
static bool is_displaced(const struct ledger *ledger, const struct tracked *tracked)
{
    bool begun = tracked->was_safe || tracked->state == SET_COPYING;
    FOR_EACH (struct tracked, later, ledger->sets)
        if (later->state != SET_DROPPED && replica_sets_are_related(later->set, tracked->set) &&
            replica_set_is_newer(later->set, tracked->set) &&
            (begun ? later->state == SET_SAFE : is_kept_by_owners(later)) &&
            (!is_due(ledger, tracked) ||
             g_str_equal(later->set->save->name, tracked->set->save->name)))
            return true;
    return false;
}

static bool is_needless(const struct ledger *ledger, const struct tracked *tracked)
{
    const struct ledger_host *host = &ledger->host;
    const struct replica_set *set = tracked->set;
    const struct candidate *candidate = find_candidate(ledger, set->save);
    bool answered = ledger->seen_by_all >= tracked->serial;
    /* An owner's part changed before it could keep it. */
    if (answered && !tracked->was_safe && !is_kept_by_owners(tracked))
        return true;
    /* An unnumbered save is offered until it has committed, even if it was removed. */
    if (answered && !(candidate && candidate->signature) &&
        (set->save->series ? host->was_removed(host->context, set) : !candidate))
        return true;
    return is_displaced(ledger, tracked) ||
           host->is_archived(host->context, set->save, set->saved_at, is_due(ledger, tracked));
}

/* Whether it is the set of its series that partners should fetch. One that they have begun on keeps
 * its turn, unless it is only kept because it is due. */
static bool has_turn(const struct ledger *ledger, const struct tracked *tracked)
{
    bool overtaken = false;
    bool waiting = false;
    bool taken = false;
    FOR_EACH (struct tracked, other, ledger->sets) {
        if (other == tracked || !replica_sets_are_related(other->set, tracked->set))
            continue;
        bool newer = replica_set_is_newer(other->set, tracked->set);
        overtaken |= newer && other->state == SET_SAFE;
        waiting |= newer && other->state == SET_KEPT && is_kept_by_owners(other);
        taken |= other->state == SET_COPYING;
    }
    return is_kept_by_owners(tracked) && !taken &&
           (!waiting || (tracked->state == SET_COPYING && !overtaken && !tracked->was_safe));
}

static void review(struct ledger *ledger, struct tracked *tracked)
{
    bool troubled = tracked->troubled;
    enum set_state state = tracked->state == SET_DROPPED || is_needless(ledger, tracked)
                               ? SET_DROPPED
                           : !is_current(ledger, tracked) ? SET_KEPT
                           : is_safe(ledger, tracked)     ? SET_SAFE
                           : has_turn(ledger, tracked)    ? SET_COPYING
                                                          : SET_KEPT;
    struct candidate *candidate = find_candidate(ledger, tracked->set->save);
    /* Its save gets another set if it turns out to need one. */
    if (state == SET_DROPPED && tracked->state != state && candidate &&
        candidate->signature == tracked->signature) {
        candidate->declared = false;
        candidate->judge_at = ledger->review_at;
    }
    /* One change of state can lead to another. */
    ledger->heard |= state != tracked->state;
    bool due = is_due(ledger, tracked);
    ledger->changed |=
        state != tracked->state || troubled != tracked->troubled || due != tracked->due;
    tracked->due = due;
    tracked->state = state;
    tracked->was_safe |= state == SET_SAFE;
}

void ledger_step(struct ledger *ledger, int64_t now)
{
    if (!ledger->heard && now < ledger->review_at)
        return;
    ledger->review_at = now + REVIEW_PERIOD;
    count(ledger);
    ledger->heard = false;
    if (ledger->seen_by_all >= 0)
        g_hash_table_foreach_remove(ledger->candidates, consider, ledger);
    for (ledger->heard = ledger->seen_by_all >= 0; ledger->heard;) {
        ledger->heard = false;
        FOR_EACH (struct tracked, tracked, ledger->sets)
            review(ledger, tracked);
    }
    for (guint i = ledger->sets->len; i-- > 0;) {
        const struct tracked *tracked = ledger->sets->pdata[i];
        if (tracked->holdings == 0 && ledger->seen_by_all >= tracked->serial &&
            (tracked->state == SET_DROPPED || tracked->was_safe))
            g_ptr_array_remove_index(ledger->sets, i);
    }
    ledger->serial += ledger->changed;
    ledger->changed = false;
}

int64_t ledger_serial(const struct ledger *ledger)
{
    return ledger->serial;
}

struct plan *ledger_plan(const struct ledger *ledger, unsigned rank)
{
    struct plan *plan = plan_new();
    plan->serial = ledger->serial;
    FOR_EACH_VALUE (struct candidate, candidate, ledger->candidates)
        if (candidate->asked)
            g_ptr_array_add(plan->asked, notice_copy(candidate->save));
    FOR_EACH (struct tracked, tracked, ledger->sets) {
        struct planned_set planned = {tracked->set, tracked->state, .why = tracked->why,
                                      .due = tracked->due};
        if (tracked->fingerprints && !tracked->was_safe && !(tracked->held[rank] & OWNER_BIT)) {
            planned.fingerprint = tracked->fingerprints[rank];
            planned.outline = rank == 0 ? tracked->outline : NULL;
        }
        for (unsigned nth = 1; nth <= ledger->placement.replicas; nth++)
            planned.owners |=
                (tracked->held[placement_owner(ledger->placement, rank, nth)] & OWNER_BIT) << nth;
        plan_add(plan, &planned);
    }
    return plan;
}

int64_t ledger_refresh(struct ledger *ledger)
{
    ledger->changed = ledger->heard = true;
    return ledger->serial + 1;
}

static bool is_newest(const struct ledger *ledger, const struct candidate *candidate)
{
    FOR_EACH_VALUE (struct candidate, later, ledger->candidates)
        if (later->signature && notice_precedes(candidate->save, later->save))
            return false;
    return true;
}

static int check_candidate(const struct ledger *ledger, const struct candidate *candidate,
                           struct error *error)
{
    g_autofree char *path = notice_path(candidate->save);
    if (candidate->writing)
        return error_set(error, 0, "%s is being written", path);
    if (!candidate->signature || candidate->archived || !is_newest(ledger, candidate))
        return 1;
    FOR_EACH (struct tracked, tracked, ledger->sets) {
        if (tracked->signature != candidate->signature ||
            !notice_is_of(tracked->set->save, candidate->save->directory, candidate->save->name))
            continue;
        if (tracked->state == SET_SAFE)
            return 1;
        if (tracked->state != SET_DROPPED)
            return error_set(error, tracked->troubled ? -EAGAIN : 0, "%s: %s", path, tracked->why);
    }
    return error_set(error,
                     candidate->due || !(candidate->why || candidate->unsealed) ? 0 : -EAGAIN,
                     "%s: %s", path,
                     candidate->unsealed ? "some node's part of it is torn or removed"
                     : candidate->why    ? candidate->why
                                         : "waiting for the nodes' parts");
}

int ledger_check(const struct ledger *ledger, const char *path, int64_t refresh,
                 struct error *error)
{
    if (ledger->seen_by_all < refresh)
        return error_set(error, 0, "waiting for news of the other nodes");
    FOR_EACH_VALUE (struct candidate, candidate, ledger->candidates) {
        g_autofree char *own = notice_path(candidate->save);
        int rc = path_overlaps(own, path) ? check_candidate(ledger, candidate, error) : 1;
        if (rc <= 0)
            return rc;
    }
    return 1;
}
