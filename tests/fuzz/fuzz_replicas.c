#include "base/clock.h"
#include "job/carry.h"
#include "job/ledger.h"
#include "tests/fuzz/fuzz.h"

#define NODES 3

static int judge(void *context G_GNUC_UNUSED, const struct notice *save G_GNUC_UNUSED,
                 struct manifest *const *by_rank, int64_t age G_GNUC_UNUSED,
                 struct manifest **merged, struct error *error)
{
    *merged = by_rank[0] ? manifest_ref(by_rank[0]) : NULL;
    return *merged ? 0 : error_set(error, -EINVAL, "rank 0 has no part");
}

static bool is_archived(void *context G_GNUC_UNUSED, const struct notice *save G_GNUC_UNUSED,
                        int64_t saved_at G_GNUC_UNUSED, bool due G_GNUC_UNUSED)
{
    return false;
}

static bool was_removed(void *context G_GNUC_UNUSED, const struct replica_set *set G_GNUC_UNUSED)
{
    return false;
}

/* Whatever the nodes state, they must be able to read the plan that rank 0 makes of it. */
static void check_statement(json_t *json)
{
    g_autoptr(GPtrArray) names = g_ptr_array_new();
    struct ledger *ledger = ledger_new(
        &(struct token){"0123456789abcdef0123456789abcdef"}, (struct placement){NODES, 1}, names,
        &(struct ledger_host){NULL, judge, is_archived, was_removed}, 1);
    for (int64_t round = 0; round < 3; round++) {
        for (unsigned rank = 0; rank < NODES; rank++) {
            struct statement *statement = statement_from_json(json, "run");
            statement->seen = ledger_serial(ledger);
            ledger_hear(ledger, rank, statement);
        }
        ledger_step(ledger, round * MINUTE);
        (void)ledger_check(ledger, "run", 0, &(struct error){""});
        g_autoptr(replica_plan) plan = ledger_plan(ledger, 0);
        json_auto_t *written = plan_to_json(plan);
        g_autoptr(replica_plan) again = plan_from_json(written, "run");
        g_assert(again->sets->len == plan->sets->len && again->asked->len == plan->asked->len);
    }
    ledger_free(ledger);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    json_auto_t *json = json_loadb((const char *)data, size, 0, NULL);
    if (!json)
        return 0;
    check_statement(json);
    plan_free(plan_from_json(json, "run"));
    g_ptr_array_unref(carry_from_json(json_object_get(json, "carried"), "run", 0));
    return 0;
}
