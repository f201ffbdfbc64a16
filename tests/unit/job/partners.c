#include "tests/unit/job/partners.h"

#include "tests/unit/unit.h"

#include "base/scope.h"

struct kept {
    struct holding holding;
    struct manifest *files;
    int64_t whole_at;
};

static void kept_free(void *item)
{
    g_autofree struct kept *kept = item;
    replica_set_unref(kept->holding.set);
    manifest_unref(kept->holding.outline);
    manifest_unref(kept->files);
}

GPtrArray *partners_new_kept(void)
{
    return g_ptr_array_new_with_free_func(kept_free);
}

static struct kept *find_kept(const struct node *node, const struct replica_set *set, unsigned part)
{
    FOR_EACH (struct kept, kept, node->kept)
        if (kept->holding.part == part && token_equal(&kept->holding.set->id, &set->id))
            return kept;
    return NULL;
}

static void keep(struct node *node, struct kept model)
{
    replica_set_ref(model.holding.set);
    manifest_ref(model.files);
    if (model.holding.outline)
        manifest_ref(model.holding.outline);
    g_ptr_array_add(node->kept, g_memdup2(&model, sizeof model));
}

/* It accepts any union, so that only the protocol keeps a partial one from being called safe. */
static int judge(void *context, const struct notice *save, struct manifest *const *by_rank,
                 int64_t age G_GNUC_UNUSED, struct manifest **merged, struct error *error)
{
    const struct cluster *cluster = context;
    g_autoptr(GPtrArray) none = g_ptr_array_new();
    auto_record struct record *record = record_new(save->directory, save->name);
    struct board board = {.nodes = cluster->size};
    return union_make(&(struct parts){&board, save, by_rank, none, record, NULL, NULL}, merged,
                      none, error);
}

static bool is_archived(void *context, const struct notice *save, int64_t saved_at G_GNUC_UNUSED,
                        bool due)
{
    const struct cluster *cluster = context;
    const struct leader *leader = cluster->nodes[cluster->rank_0].leader;
    if (!leader || !leader->board)
        return false;
    const struct notice *posted = notice_find(leader->board->notices, save->directory, save->name);
    return (posted && posted->state == NOTICE_COMMITTED) ||
           (!due && board_supersedes(leader->board, save, true));
}

static bool was_removed(void *context G_GNUC_UNUSED, const struct replica_set *set G_GNUC_UNUSED)
{
    return false;
}

static void follow(struct cluster *cluster, struct node *node, const struct planned_set *planned)
{
    unsigned rank = node->member.rank;
    FOR_EACH (struct save, save, node->saves) {
        if (!planned->fingerprint.text[0] || save->step != planned->set->save->step ||
            find_kept(node, planned->set, rank))
            continue;
        auto_manifest struct manifest *part = cluster_make_part(node, save);
        assert_string_equal(part_fingerprint(part).text, planned->fingerprint.text);
        keep(node, (struct kept){{planned->set, rank, true, planned->outline, false}, part, 0});
    }
    for (unsigned nth = 1; planned->state == SET_COPYING && nth <= cluster->replicas; nth++) {
        unsigned owner =
            placement_owner((struct placement){cluster->size, cluster->replicas}, rank, nth);
        const struct kept *source = find_kept(
            &cluster->nodes[(cluster->rank_0 + owner) % cluster->size], planned->set, owner);
        assert_int_equal(source != NULL, planned->owners >> nth & 1);
        if (source && !find_kept(node, planned->set, owner))
            keep(node,
                 (struct kept){{planned->set, owner, false, source->holding.outline, false},
                               source->files,
                               cluster->now + g_rand_int_range(cluster->dice, 0, 20) * SECOND});
    }
    for (guint i = node->kept->len; planned->state == SET_DROPPED && i-- > 0;)
        if (token_equal(&((struct kept *)node->kept->pdata[i])->holding.set->id, &planned->set->id))
            g_ptr_array_remove_index(node->kept, i);
}

static struct statement *state_holdings(const struct cluster *cluster, const struct node *node)
{
    struct statement *statement = statement_new();
    FOR_EACH (struct kept, kept, node->kept)
        if (kept->whole_at <= cluster->now)
            statement_add_holding(statement, &kept->holding);
    return statement;
}

static void tell(struct cluster *cluster, const struct node *node, struct ledger *ledger)
{
    g_autoptr(node_statement) statement = state_holdings(cluster, node);
    statement->seen = node->plan->serial;
    FOR_EACH (struct save, save, node->saves) {
        auto_manifest struct manifest *part = cluster_make_part(node, save);
        struct offer offer = {cluster_describe(save), .writing = save->written_at > cluster->now};
        if (!offer.writing)
            offer.fingerprint = part_fingerprint(part);
        offer.part =
            !offer.writing && notice_find(node->plan->asked, CLUSTER_RUN, save->name) ? part : NULL;
        statement_add_offer(statement, &offer);
        notice_free(offer.save);
    }
    json_auto_t *json = statement_to_json(statement);
    ledger_hear(ledger, node->member.rank, statement_from_json(json, CLUSTER_RUN));
    cluster->messages++;
}

/* It changes whenever the node's statement would. */
static uint64_t summarise(const struct cluster *cluster, const struct node *node)
{
    uint64_t summary = (uint64_t)node->plan->serial + 1;
    FOR_EACH (struct save, save, node->saves)
        summary = summary * 1009 + 2 * (uint64_t)save->step + (save->written_at > cluster->now);
    FOR_EACH (struct kept, kept, node->kept)
        summary = summary * 1009 + (kept->whole_at > cluster->now);
    return summary;
}

void partners_serve(struct cluster *cluster, struct node *node)
{
    const struct node *leader = &cluster->nodes[cluster->rank_0];
    if (!leader->ledger || leader->cut_off_until > cluster->now || leader->roll_call ||
        !token_equal(&leader->member.job, &node->member.job))
        return;
    if (node == leader)
        ledger_step(node->ledger, cluster->now);
    if (node->plan->serial != ledger_serial(leader->ledger)) {
        g_autoptr(replica_plan) plan = ledger_plan(leader->ledger, node->member.rank);
        json_auto_t *json = plan_to_json(plan);
        plan_free(node->plan);
        node->plan = plan_from_json(json, CLUSTER_RUN);
        cluster->messages++;
        FOR_EACH (struct planned_set, planned, node->plan->sets)
            follow(cluster, node, planned);
    }
    if (node->told != summarise(cluster, node))
        tell(cluster, node, leader->ledger);
    node->told = summarise(cluster, node);
}

void partners_enrol(const struct cluster *cluster, const struct node *node,
                    struct roll_call *roll_call)
{
    if (cluster->replicas == 0)
        return;
    roll_call->own.peer = json_object();
    roll_call->own.replicas = state_holdings(cluster, node);
    FOR_EACH (struct notice, save, roll_call->own.past_saves)
        FOR_EACH (struct holding, holding, roll_call->own.replicas->holdings)
            if (holding->own && holding->set->save->step == save->step)
                save->token = holding->set->id;
}

int partners_choose(struct node *node, int archived)
{
    GPtrArray *carried = node->takeover.carried;
    int newest = archived;
    for (guint i = carried->len; i-- > 0;) {
        int step = (int)((struct carried *)carried->pdata[i])->set->save->step;
        newest = MAX(newest, step);
        if (step <= archived)
            g_ptr_array_remove_index(carried, i);
    }
    json_decref(node->roll_call->carried);
    node->roll_call->carried = carry_to_json(carried);
    return newest;
}

static void take_over(struct node *node, const struct carried *carried)
{
    struct save *save =
        cluster_add_save(node, (int)carried->set->save->step, (unsigned)carried->set->saved_at);
    save->due = node->member.rank == 0;
    for (guint i = 0; i < carried->parts->len; i++) {
        const struct kept *kept =
            find_kept(node, carried->set, g_array_index(carried->parts, unsigned, i));
        assert_non_null(kept);
        FOR_EACH (struct entry, entry, kept->files->entries)
            if (entry->type == ENTRY_FILE) {
                assert_int_equal(entry->mtime, save->attempt);
                g_array_append_val(save->shards, entry->uid);
            }
    }
}

void partners_join(struct cluster *cluster, struct node *node)
{
    if (cluster->replicas == 0)
        return;
    g_autoptr(GPtrArray) carried =
        carry_from_json(node->roll_call->carried, CLUSTER_RUN, node->member.rank);
    FOR_EACH (struct carried, one, carried)
        take_over(node, one);
    for (guint i = node->kept->len; i-- > 0;) {
        bool wanted = false;
        FOR_EACH (struct carried, one, carried)
            wanted |=
                token_equal(&one->set->id, &((struct kept *)node->kept->pdata[i])->holding.set->id);
        if (!wanted)
            g_ptr_array_remove_index(node->kept, i);
    }
    node->plan = plan_new();
    g_autoptr(GPtrArray) names = g_ptr_array_new();
    if (node->member.rank == 0)
        node->ledger = ledger_new(
            &node->member.job, (struct placement){cluster->size, cluster->replicas}, names,
            &(struct ledger_host){cluster, judge, is_archived, was_removed}, cluster->now);
}

void partners_leave(struct node *node)
{
    g_clear_pointer(&node->ledger, ledger_free);
    g_clear_pointer(&node->plan, plan_free);
    node->told = 0;
}

int partners_newest_safe(const struct cluster *cluster)
{
    const struct plan *plan = cluster->nodes[cluster->rank_0].plan;
    int newest = 0;
    if (plan)
        FOR_EACH (struct planned_set, planned, plan->sets)
            if (planned->state == SET_SAFE)
                newest = MAX(newest, (int)planned->set->save->step);
    return newest;
}

bool partners_have_whole(const struct cluster *cluster, int step)
{
    g_autoptr(GHashTable) shards = g_hash_table_new(NULL, NULL);
    unsigned attempt = 0;
    for (const struct node *node = cluster->nodes; node < cluster->nodes + cluster->size; node++)
        FOR_EACH (struct save, save, node->saves)
            for (guint i = 0; save->step == step && i < save->shards->len; i++) {
                attempt = attempt ? attempt : save->attempt;
                assert_int_equal(save->attempt, attempt);
                assert_true(g_hash_table_add(
                    shards, GUINT_TO_POINTER(g_array_index(save->shards, unsigned, i))));
            }
    return g_hash_table_size(shards) == cluster->size;
}
