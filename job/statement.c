#include "job/statement.h"

#include "base/json.h"
#include "base/scope.h"
#include "base/text.h"

static const char *const set_states[] = {"kept", "copying", "safe", "dropped", NULL};

static struct manifest *optional_ref(struct manifest *manifest)
{
    return manifest ? manifest_ref(manifest) : NULL;
}

static json_t *optional_json(const struct manifest *manifest)
{
    return manifest ? manifest_to_json(manifest, FORM_LOCAL) : NULL;
}

static void offer_free(void *item)
{
    g_autofree struct offer *offer = item;
    notice_free(offer->save);
    manifest_unref(offer->part);
}

static void holding_free(void *item)
{
    g_autofree struct holding *holding = item;
    replica_set_unref(holding->set);
    manifest_unref(holding->outline);
}

struct statement *statement_new(void)
{
    struct statement statement = {.offers = g_ptr_array_new_with_free_func(offer_free),
                                  .holdings = g_ptr_array_new_with_free_func(holding_free)};
    return g_memdup2(&statement, sizeof statement);
}

void statement_free(struct statement *statement)
{
    if (!statement)
        return;
    g_ptr_array_unref(statement->offers);
    g_ptr_array_unref(statement->holdings);
    g_free(statement->trouble);
    g_free(statement);
}

void statement_add_offer(struct statement *statement, const struct offer *offer)
{
    struct offer copy = {notice_copy(offer->save), offer->fingerprint, offer->saved_at,
                         offer->writing, optional_ref(offer->part)};
    g_ptr_array_add(statement->offers, g_memdup2(&copy, sizeof copy));
}

void statement_add_holding(struct statement *statement, const struct holding *holding)
{
    struct holding copy = {replica_set_ref(holding->set), holding->part, holding->own,
                           optional_ref(holding->outline), holding->due};
    g_ptr_array_add(statement->holdings, g_memdup2(&copy, sizeof copy));
}

json_t *statement_to_json(const struct statement *statement)
{
    json_t *offers = json_array();
    json_t *holdings = json_array();
    FOR_EACH (struct offer, offer, statement->offers)
        json_array_append_new(
            offers, json_pack("{so sI ss sb so*}", "save", notice_to_json(offer->save), "saved_at",
                              (json_int_t)offer->saved_at, "fingerprint", offer->fingerprint.text,
                              "writing", offer->writing, "part", optional_json(offer->part)));
    FOR_EACH (struct holding, holding, statement->holdings)
        json_array_append_new(
            holdings, json_pack("{so si sb sb so*}", "set", replica_set_to_json(holding->set),
                                "part", (int)holding->part, "own", holding->own, "due",
                                holding->due, "outline", optional_json(holding->outline)));
    g_autofree char *trouble =
        statement->trouble ? g_utf8_make_valid(statement->trouble, -1) : NULL;
    return json_pack("{sI so so ss*}", "seen", (json_int_t)statement->seen, "offers", offers,
                     "holdings", holdings, "trouble", trouble);
}

static void read_offer(struct statement *statement, json_t *json, const char *run)
{
    auto_manifest struct manifest *part = part_from_json(json_object_get(json, "part"));
    struct offer offer = {.save = notice_from_json(json_object_get(json, "save"), run),
                          .saved_at = json_get_count(json, "saved_at"),
                          .writing = json_is_true(json_object_get(json, "writing")),
                          .part = part};
    token_parse(json_get_text(json, "fingerprint"), &offer.fingerprint);
    if (offer.save)
        statement_add_offer(statement, &offer);
    notice_free(offer.save);
}

static void read_holding(struct statement *statement, json_t *json, const char *run)
{
    g_autoptr(replica_set) set = replica_set_from_json(json_object_get(json, "set"), run);
    auto_manifest struct manifest *outline = part_from_json(json_object_get(json, "outline"));
    json_int_t part = json_get_count(json, "part");
    if (set && part < JOB_MAX_NODES)
        statement_add_holding(statement,
                              &(struct holding){set, (unsigned)part,
                                                json_is_true(json_object_get(json, "own")), outline,
                                                json_is_true(json_object_get(json, "due"))});
}

struct statement *statement_from_json(json_t *json, const char *run)
{
    struct statement *statement = statement_new();
    statement->seen = json_get_count(json, "seen");
    statement->trouble = g_strdup(json_get_text(json, "trouble"));
    const json_t *offers = json_object_get(json, "offers");
    const json_t *holdings = json_object_get(json, "holdings");
    for (size_t i = 0; i < json_array_size(offers); i++)
        read_offer(statement, json_array_get(offers, i), run);
    for (size_t i = 0; i < json_array_size(holdings); i++)
        read_holding(statement, json_array_get(holdings, i), run);
    return statement;
}

static void planned_free(void *item)
{
    g_autofree struct planned_set *planned = item;
    replica_set_unref(planned->set);
    manifest_unref(planned->outline);
    g_free(planned->why);
}

struct plan *plan_new(void)
{
    struct plan plan = {0, notice_array_new(), g_ptr_array_new_with_free_func(planned_free)};
    return g_memdup2(&plan, sizeof plan);
}

void plan_free(struct plan *plan)
{
    if (!plan)
        return;
    g_ptr_array_unref(plan->asked);
    g_ptr_array_unref(plan->sets);
    g_free(plan);
}

void plan_add(struct plan *plan, const struct planned_set *planned)
{
    struct planned_set *copy = g_memdup2(planned, sizeof *planned);
    replica_set_ref(copy->set);
    optional_ref(copy->outline);
    copy->why = g_strdup(planned->why);
    g_ptr_array_add(plan->sets, copy);
}

const struct planned_set *plan_find(const struct plan *plan, const struct token *set)
{
    FOR_EACH (struct planned_set, planned, plan->sets)
        if (token_equal(&planned->set->id, set))
            return planned;
    return NULL;
}

json_t *plan_to_json(const struct plan *plan)
{
    json_t *asked = json_array();
    json_t *sets = json_array();
    FOR_EACH (struct notice, save, plan->asked)
        json_array_append_new(asked, notice_to_json(save));
    FOR_EACH (struct planned_set, planned, plan->sets)
        json_array_append_new(
            sets,
            json_pack("{so ss ss so* si ss* sb}", "set", replica_set_to_json(planned->set), "state",
                      set_states[planned->state], "fingerprint", planned->fingerprint.text,
                      "outline", optional_json(planned->outline), "owners", (int)planned->owners,
                      "why", planned->why, "due", planned->due));
    return json_pack("{sI so so}", "serial", (json_int_t)plan->serial, "asked", asked, "sets",
                     sets);
}

static void read_planned(struct plan *plan, json_t *json, const char *run)
{
    g_autoptr(replica_set) set = replica_set_from_json(json_object_get(json, "set"), run);
    auto_manifest struct manifest *outline = part_from_json(json_object_get(json, "outline"));
    int state =
        json_get_text(json, "state") ? text_index(set_states, json_get_text(json, "state")) : -1;
    struct planned_set planned = {.set = set,
                                  .state = (enum set_state)MAX(state, 0),
                                  .outline = outline,
                                  .owners = (unsigned)json_get_count(json, "owners"),
                                  .why = (char *)json_get_text(json, "why"),
                                  .due = json_is_true(json_object_get(json, "due"))};
    token_parse(json_get_text(json, "fingerprint"), &planned.fingerprint);
    if (set)
        plan_add(plan, &planned);
}

struct plan *plan_from_json(json_t *json, const char *run)
{
    struct plan *plan = plan_new();
    plan->serial = json_get_count(json, "serial");
    const json_t *asked = json_object_get(json, "asked");
    const json_t *sets = json_object_get(json, "sets");
    for (size_t i = 0; i < json_array_size(asked); i++) {
        struct notice *save = notice_from_json(json_array_get(asked, i), run);
        if (save)
            g_ptr_array_add(plan->asked, save);
    }
    for (size_t i = 0; i < json_array_size(sets); i++)
        read_planned(plan, json_array_get(sets, i), run);
    return plan;
}
