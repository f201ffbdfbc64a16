/* The job protocol among simulated nodes, with seeded delays and failures. */
#include "tests/unit/unit.h"

#include "tests/unit/job/partners.h"

#define FAILURE_PERCENT 2
/* The sanitized build runs the same code, several times as slowly. */
#ifdef __SANITIZE_ADDRESS__
#define MANY 150
#else
#define MANY 1000
#endif

struct costs {
    double join;
    double save;
    double idle_minute;
};

static double take_requests(struct cluster *cluster)
{
    double each = (double)cluster->memory.requests / cluster->size;
    cluster->memory.requests = 0;
    return each;
}

/* For each node. */
static struct costs count_requests(unsigned size)
{
    struct cluster *cluster = cluster_new(size, 1, 0);
    struct costs costs;
    assert_int_equal(cluster_join(cluster, 0), 0);
    costs.join = take_requests(cluster);
    cluster_save(cluster, 1, true);
    cluster_settle(cluster);
    costs.save = take_requests(cluster);
    assert_int_equal(cluster_visible(cluster), 1);
    assert_int_equal(memory_count(&cluster->memory, JOB_ROUNDS), 0);
    assert_int_equal(memory_count(&cluster->memory, CLUSTER_RUN "/step-1/"), size);

    cluster_run_for(cluster, MINUTE);
    take_requests(cluster);
    cluster_run_for(cluster, 3 * MINUTE);
    costs.idle_minute = take_requests(cluster) / 3;
    print_message(
        "%u nodes, requests for each: %.1f to join, %.1f for a save, %.1f in an idle minute\n",
        size, costs.join, costs.save, costs.idle_minute);
    cluster_free(cluster);
    return costs;
}

static void requests_grow_linearly(void **state G_GNUC_UNUSED)
{
    struct costs few = count_requests(16);
    struct costs many = count_requests(MANY);
    assert_true(many.join < 1.25 * few.join);
    assert_true(many.save < 1.25 * few.save);
    assert_true(many.idle_minute <= 4);
}

static void many_nodes_outlast_failures(void **state G_GNUC_UNUSED)
{
    struct cluster *cluster = cluster_new(MANY, 2, FAILURE_PERCENT);
    assert_int_equal(cluster_join(cluster, 0), 0);
    cluster->nodes[117].cut_off_until = cluster->now + 5 * MINUTE;
    cluster_save(cluster, 1, true);
    cluster_run_for(cluster, 4 * MINUTE);
    const struct notice *notice = cluster->nodes[0].leader->board->notices->pdata[0];
    assert_string_equal(notice->why, "waiting for an answer from rank 117 (node117)");
    assert_true(notice->stalled);
    assert_int_equal(cluster_visible(cluster), 0);
    cluster_settle(cluster);
    assert_int_equal(cluster_visible(cluster), 1);

    cluster_save(cluster, 2, false);
    cluster_run_for(cluster, 30 * SECOND);
    assert_int_equal(cluster_join(cluster, 40), 2);
    cluster_free(cluster);
}

/* Returns the messages between peers, for each node. */
static double replicate_and_lose(unsigned size, unsigned lost)
{
    struct cluster *cluster = cluster_new(size, 3, 0);
    cluster->replicas = 1;
    assert_int_equal(cluster_join(cluster, 0), 0);
    cluster_run_for(cluster, SECOND);
    cluster->messages = 0;
    cluster_save(cluster, 1, false);
    cluster_run_for(cluster, MINUTE);
    assert_int_equal(partners_newest_safe(cluster), 1);
    double messages = (double)cluster->messages / size;
    print_message("%u nodes, messages for each: %.1f to replicate a save\n", size, messages);

    cluster_replace(cluster, lost);
    assert_int_equal(cluster_join(cluster, 7), 1);
    assert_int_equal(cluster_visible(cluster), 0);
    cluster_settle(cluster);
    assert_int_equal(cluster_visible(cluster), 1);
    cluster_free(cluster);
    return messages;
}

static void many_peers_lose_a_node_and_no_save(void **state G_GNUC_UNUSED)
{
    double few = replicate_and_lose(16, 5);
    assert_true(replicate_and_lose(MANY, 0) < 1.25 * few);
}

static void every_part_has_partners_of_its_own(void **state G_GNUC_UNUSED)
{
    for (unsigned nodes = 2; nodes < 40; nodes++)
        for (unsigned replicas = 1; replicas <= MIN(REPLICAS_MAX, nodes - 1); replicas++)
            for (unsigned rank = 0; rank < nodes; rank++) {
                struct placement placement = {nodes, replicas};
                uint64_t seen = UINT64_C(1) << rank;
                for (unsigned nth = 1; nth <= replicas; nth++) {
                    unsigned partner = placement_partner(placement, rank, nth);
                    assert_true(partner < nodes && !(seen >> partner & 1));
                    assert_int_equal(placement_owner(placement, partner, nth), rank);
                    seen |= UINT64_C(1) << partner;
                }
            }
}

/* The job stops at any moment, perhaps with a node lost, and starts again with other ranks. */
static void run_attempts(uint32_t seed, unsigned replicas)
{
    struct cluster *cluster = cluster_new(2 + seed % 5, seed, 5 * FAILURE_PERCENT);
    cluster->replicas = MIN(replicas, cluster->size - 1);
    GRand *dice = cluster->dice;
    int step = cluster_join(cluster, 0);
    for (int attempt = 0; attempt < 4; attempt++) {
        int written = step;
        for (int saves = g_rand_int_range(dice, 1, 4); saves > 0; saves--) {
            struct node *slow = &cluster->nodes[g_rand_int_range(dice, 0, (int)cluster->size)];
            slow->cut_off_until = cluster->now + g_rand_int_range(dice, 0, 40) * SECOND;
            cluster_save(cluster, ++step, g_rand_boolean(dice));
            int64_t interval = g_rand_int_range(dice, saves > 1 ? 10 : 0, 150) * SECOND;
            cluster_run_for(cluster, interval);
            written = interval >= 10 * SECOND ? step : written;
            (void)cluster_visible(cluster);
        }
        bool loses_node = g_rand_boolean(dice);
        int safe = partners_newest_safe(cluster);
        for (unsigned lost = 0; loses_node && lost < MAX(cluster->replicas, 1); lost++)
            cluster_replace(cluster, (unsigned)g_rand_int_range(dice, 0, (int)cluster->size));
        int least = loses_node ? MAX(safe, cluster_visible(cluster)) : written;
        int resumed =
            cluster_join(cluster, (unsigned)g_rand_int_range(dice, 0, (int)cluster->size));
        /* A save that was carried over must be whole enough to commit. */
        if (replicas > 0 && (attempt == 3 || g_rand_boolean(dice)))
            cluster_settle(cluster);
        else if (replicas > 0 && resumed >= least && resumed <= step &&
                 partners_have_whole(cluster, resumed)) {
            step = resumed;
            continue;
        }
        if (resumed < least || resumed > step || resumed != cluster_visible(cluster))
            fail_msg("seed %u resumes from %d, not from %d to %d", seed, resumed, least, step);
        step = resumed;
    }
    cluster_free(cluster);
}

static void restarts_agree_on_a_whole_checkpoint(void **state G_GNUC_UNUSED)
{
    const char *wanted = g_getenv("CKPTFS_SEEDS");
    uint32_t seeds = wanted ? (uint32_t)g_ascii_strtoull(wanted, NULL, 10) : 30;
    for (uint32_t seed = 1; seed <= seeds; seed++)
        for (unsigned replicas = 0; replicas <= 2; replicas++)
            run_attempts(seed, replicas);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(requests_grow_linearly),
        cmocka_unit_test(many_nodes_outlast_failures),
        cmocka_unit_test(many_peers_lose_a_node_and_no_save),
        cmocka_unit_test(every_part_has_partners_of_its_own),
        cmocka_unit_test(restarts_agree_on_a_whole_checkpoint),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
