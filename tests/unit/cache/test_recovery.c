/* What a cache makes of its directory and the archive when it is opened. */
#include "tests/unit/support/saves.h"

#define STEP "run/step-1"

static void test_a_restart_keeps_tiers_pins_and_the_count_to_the_nth(void **state)
{
    struct node *node = *state;
    node->config.rules.mirror_every = 2;
    save_steps(node, 1, 5);
    assert_int_equal(node_command(node, cache_pin, "run/step-5"), 0);
    uint64_t sent = node->view.store.bytes_sent;
    node_close(node);
    node_open(node);
    node_run(node, SETTLE);
    assert_string_equal(node_saves(node, "run"), "step-2:archive step-4:both step-5:local");
    assert_true(node_unit(node, "run/step-5")->sealed->pinned);
    assert_true(node->view.store.bytes_sent - sent < WEIGHTS_BYTES);
    save_steps(node, 6, 6);
    assert_string_equal(archive_saves("run"), "step-2 step-4 step-6");
}

static void test_a_crash_seals_whole_saves_and_sets_torn_ones_aside(void **state)
{
    struct node *node = *state;
    save_write(node, STEP, 1);
    save_begin(node, "run/step-2", 2);
    node_crash(node);
    node_open(node);
    assert_string_equal(node_saves(node, "run"), "step-1:local step-2:aside");
    assert_false(app_exists(node, "run/step-2"));
    save_check(node, STEP, 1);
}

static void test_a_power_cut_leaves_only_sealed_saves(void **state)
{
    struct node *node = *state;
    node->config.rules.mirror_every = 100;
    save_steps(node, 1, 1);
    save_write(node, "run/step-2", 2);
    node_cut_power(node);
    node_open(node);
    assert_string_equal(node_saves(node, "run"), "step-1:local step-2:aside");
}

static void test_a_crash_in_an_overwrite_restores_the_previous_generation(void **state)
{
    struct node *node = *state;
    node->config.rules.mirror_every = 100;
    save_steps(node, 1, 1);
    save_begin(node, STEP, 2);
    node_crash(node);
    node_open(node);
    assert_string_equal(node_saves(node, "run"), "step-1:aside step-1:local");
    save_check(node, STEP, 1);
}

/* Takes the first `count` steps that node_run() would. Returns false if the node ran out of work
 * first, which is when two rounds in a row have had no task. */
static bool take_steps(struct node *node, unsigned count)
{
    enum {
        SEAL,
        SCHEDULE,
        WORK
    } next = SEAL;
    unsigned idle_rounds = 0;
    for (unsigned taken = 0; taken < count && idle_rounds < 2;) {
        if (next == WORK && !node_work(node)) {
            fake_clock_advance(SETTLE);
            idle_rounds++;
            next = SEAL;
            continue;
        }
        taken++;
        if (next == WORK)
            idle_rounds = 0;
        else
            (next++ == SEAL ? node_seal : node_schedule)(node);
    }
    return idle_rounds < 2;
}

/* `begin` leaves work for the node. The rest say how that work must end. */
struct scenario {
    void (*begin)(struct node *node);
    const char *on_node;
    const char *in_archive;
    void (*check)(struct node *node);
};

static void begin_next_save(struct node *node)
{
    node->config.rules.keep = 1;
    save_steps(node, 1, 1);
    save_write(node, "run/step-2", 2);
}

static void check_next_save(struct node *node)
{
    assert_int_equal(archive_count("run/step-"), 2 * SAVE_FILES);
    save_check(node, STEP, 1);
    save_check(node_add(), "run/step-2", 2);
}

static void begin_overwrite(struct node *node)
{
    save_steps(node, 1, 1);
    save_write(node, STEP, 2);
}

static void check_overwrite(struct node *node)
{
    save_check(node, STEP, 2);
    save_check(node_add(), STEP, 2);
}

static void begin_rename_of_stubs(struct node *node)
{
    save_steps(node, 1, 1);
    assert_int_equal(node_command(node, cache_evict, STEP), 0);
    app_rename(node, STEP, "run/step-9");
}

static void check_rename_of_stubs(struct node *node)
{
    assert_int_equal(archive_count("run/step-"), SAVE_FILES);
    save_check(node, "run/step-9", 1);
}

static const struct scenario next_save = {begin_next_save, "step-1:archive step-2:both",
                                          "step-1 step-2", check_next_save};
static const struct scenario overwrite = {begin_overwrite, "step-1:both", "step-1",
                                          check_overwrite};
static const struct scenario rename_of_stubs = {begin_rename_of_stubs, "step-9:archive", "step-9",
                                                check_rename_of_stubs};

static void check_finished(struct node *node, const struct scenario *scenario)
{
    assert_string_equal(node_saves(node, "run"), scenario->on_node);
    assert_string_equal(archive_saves("run"), scenario->in_archive);
    assert_int_equal(archive_count(SPARE_OBJECTS), 0);
}

/* `advance` does the first `count` parts of the work, and returns false if there were fewer. */
static void sweep(void **state, const struct scenario *scenario,
                  bool (*advance)(struct node *node, unsigned count))
{
    unsigned count = 0;
    for (bool more = true; more; count++) {
        print_message("crash point %u\n", count);
        assert_int_equal(node_teardown(state), 0);
        assert_int_equal(node_setup(state), 0);
        struct node *node = *state;
        scenario->begin(node);
        more = advance(node, count);
        /* Otherwise the sweep would have stopped before the last crash point. */
        if (!more)
            check_finished(node, scenario);
        node_crash(node);
        node_reconnect(node);
        node_open(node);
        node_run(node, 2 * SETTLE);
        check_finished(node, scenario);
        scenario->check(node);
    }
    assert_true(count > 3);
}

/* The archive takes `count` requests, and the node stops with the task that made the next. */
static bool make_requests(struct node *node, unsigned count)
{
    node_disconnect(node, count);
    for (int round = 0; round < 8; round++) {
        node_seal(node);
        node_schedule(node);
        while (node_work(node))
            if (node->view.store.requests > node->view.cut_off_after)
                return true;
        fake_clock_advance(SETTLE);
    }
    return false;
}

static void test_a_crash_after_any_step_of_a_save_and_an_eviction(void **state)
{
    sweep(state, &next_save, take_steps);
}

static void test_a_crash_after_any_step_of_an_overwrite(void **state)
{
    sweep(state, &overwrite, take_steps);
}

static void test_a_crash_after_any_step_of_a_rename_of_stubs(void **state)
{
    sweep(state, &rename_of_stubs, take_steps);
}

static void test_a_crash_after_any_request_of_an_overwrite(void **state)
{
    sweep(state, &overwrite, make_requests);
}

static void test_a_lost_index_is_rebuilt_from_the_tree_and_the_archive(void **state)
{
    struct node *node = *state;
    save_steps(node, 1, 2);
    node->config.rules.mirror_every = 100;
    save_steps(node, 3, 3);
    uint64_t sent = node->view.store.bytes_sent;
    node_crash(node);
    node_lose(node, "index");
    node_open(node);
    node_run(node, SETTLE);
    assert_string_equal(node_saves(node, "run"), "step-1:archive step-2:both step-3:local");
    assert_string_equal(archive_saves("run"), "step-1 step-2");
    assert_true(node->view.store.bytes_sent - sent < WEIGHTS_BYTES);
    save_check(node, "run/step-1", 1);
    save_check(node, "run/step-3", 3);
}

static void test_a_lost_tree_removes_nothing_from_the_archive(void **state)
{
    struct node *node = *state;
    save_steps(node, 1, 2);
    node_crash(node);
    node_lose(node, "tree");
    node_open(node);
    node_run(node, LONG_QUIET);
    assert_string_equal(archive_saves("run"), "step-1 step-2");
    save_check(node, STEP, 1);
}

static void test_a_used_cache_opens_without_its_archive(void **state)
{
    struct node *node = *state;
    save_steps(node, 1, 3);
    node_crash(node);
    node_disconnect(node, 0);
    node_open(node);
    save_check(node, "run/step-3", 3);
    assert_null(app_read(node, STEP "/" WEIGHTS));
    node_reconnect(node);
    node_run(node, 2 * SECOND);
    save_check(node, STEP, 1);
}

static void test_a_new_node_sees_only_committed_saves(void **state)
{
    struct node *old = *state;
    old->config.rules.keep = 3;
    save_steps(old, 1, 2);
    save_write(old, "run/step-3", 3);
    /* Each attempt gets one request further, until the upload has begun. */
    for (unsigned requests = 0; !strstr(archive_saves("run"), "step-3"); requests++) {
        assert_true(requests < 100);
        node_disconnect(old, requests);
        fake_clock_advance(MINUTE);
        node_run(old, 0);
    }
    node_crash(old);
    assert_string_equal(archive_saves("run"), "step-1 step-2 step-3:intent");

    struct node *node = node_add();
    assert_int_equal(node_command(node, cache_latest, "run"), 0);
    assert_string_equal(node_saves(node, "run"), "step-1:archive step-2:archive");
    save_check(node, "run/step-2", 2);
    save_write(node, "run/step-3", 9);
    node_run(node, 2 * SETTLE);
    save_check(node_add(), "run/step-3", 9);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        NODE_TEST(test_a_restart_keeps_tiers_pins_and_the_count_to_the_nth),
        NODE_TEST(test_a_crash_seals_whole_saves_and_sets_torn_ones_aside),
        NODE_TEST(test_a_power_cut_leaves_only_sealed_saves),
        NODE_TEST(test_a_crash_in_an_overwrite_restores_the_previous_generation),
        NODE_TEST(test_a_crash_after_any_step_of_a_save_and_an_eviction),
        NODE_TEST(test_a_crash_after_any_step_of_an_overwrite),
        NODE_TEST(test_a_crash_after_any_step_of_a_rename_of_stubs),
        NODE_TEST(test_a_crash_after_any_request_of_an_overwrite),
        NODE_TEST(test_a_lost_index_is_rebuilt_from_the_tree_and_the_archive),
        NODE_TEST(test_a_lost_tree_removes_nothing_from_the_archive),
        NODE_TEST(test_a_used_cache_opens_without_its_archive),
        NODE_TEST(test_a_new_node_sees_only_committed_saves),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
