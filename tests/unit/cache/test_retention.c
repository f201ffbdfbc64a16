/* The policy as the scheduler applies it. test_policy.c has its pure functions. */
#include "tests/unit/support/saves.h"

#define NEVER 100

static void test_archived_saves_older_than_those_kept_are_evicted(void **state)
{
    struct node *node = *state;
    save_steps(node, 1, 3);
    assert_string_equal(node_saves(node, "run"), "step-1:archive step-2:both step-3:both");
    assert_string_equal(archive_saves("run"), "step-1 step-2 step-3");
    assert_int_equal(node->view.store.bytes_received, 0);
    save_check(node, "run/step-1", 1);
    assert_int_equal(node->view.store.bytes_received, WEIGHTS_BYTES);
}

static void test_every_nth_is_mirrored_and_the_rest_dropped(void **state)
{
    struct node *node = *state;
    node->config.rules.mirror_every = 3;
    save_steps(node, 1, 7);
    assert_string_equal(node_saves(node, "run"), "step-3:archive step-6:both step-7:local");
    assert_string_equal(archive_saves("run"), "step-3 step-6");
    assert_false(app_exists(node, "run/step-5"));
}

static void test_a_torn_save_does_not_push_a_whole_one_out(void **state)
{
    struct node *node = *state;
    node->config.rules.keep = 1;
    node->config.rules.mirror_every = NEVER;
    save_steps(node, 1, 1);
    save_begin(node, "run/step-2", 2);
    node_run(node, LONG_QUIET + SETTLE);
    assert_string_equal(node_saves(node, "run"), "step-1:local step-2:torn");
}

static void test_a_save_that_is_being_rewritten_is_not_dropped(void **state)
{
    struct node *node = *state;
    node->config.rules.keep = 1;
    node->config.rules.mirror_every = NEVER;
    save_steps(node, 1, 1);
    save_begin(node, "run/step-1", 9);
    save_steps(node, 2, 2);
    assert_string_equal(node_saves(node, "run"), "step-1:changed step-2:local");
}

static void test_a_due_save_stays_local_until_the_archive_has_it(void **state)
{
    struct node *node = *state;
    node->config.rules.keep = 1;
    node_disconnect(node, 0);
    save_steps(node, 1, 2);
    assert_string_equal(node_saves(node, "run"), "step-1:local step-2:local");
    node_reconnect(node);
    node_run(node, 10 * SECOND);
    assert_string_equal(node_saves(node, "run"), "step-1:archive step-2:both");
}

static void test_eviction_sends_a_lost_object_again_first(void **state)
{
    struct node *node = *state;
    save_steps(node, 1, 2);
    archive_lose("run/step-1/" WEIGHTS);
    save_steps(node, 3, 3);
    assert_string_equal(node_saves(node, "run"), "step-1:archive step-2:both step-3:both");
    save_check(node, "run/step-1", 1);
}

static void test_a_pinned_save_is_mirrored_instead_of_dropped(void **state)
{
    struct node *node = *state;
    node->config.rules.mirror_every = NEVER;
    save_steps(node, 1, 2);
    assert_int_equal(node_command(node, cache_pin, "run"), 0);
    assert_int_equal(node_command(node, cache_unpin, "run/step-2"), 0);
    save_steps(node, 3, 4);
    assert_string_equal(node_saves(node, "run"), "step-1:archive step-3:local step-4:local");
    assert_string_equal(archive_saves("run"), "step-1");
}

static void test_the_newest_is_mirrored_after_ten_idle_minutes(void **state)
{
    struct node *node = *state;
    node->config.rules.mirror_every = NEVER;
    save_steps(node, 1, 2);
    fake_clock_advance(10 * MINUTE - 3 * SETTLE);
    node_run(node, SETTLE);
    assert_string_equal(archive_saves("run"), "");
    node_run(node, 2 * SETTLE);
    assert_string_equal(node_saves(node, "run"), "step-1:local step-2:both");
}

static void test_a_slow_series_is_idle_only_after_three_intervals(void **state)
{
    struct node *node = *state;
    node->config.rules.mirror_every = NEVER;
    save_steps(node, 1, 1);
    fake_clock_advance(8 * MINUTE);
    save_steps(node, 2, 2);
    fake_clock_advance(23 * MINUTE);
    node_run(node, SETTLE);
    assert_string_equal(archive_saves("run"), "");
    fake_clock_advance(2 * MINUTE);
    node_run(node, SETTLE);
    assert_string_equal(archive_saves("run"), "step-2");
}

static void test_the_size_limit_evicts_saves_that_would_be_kept(void **state)
{
    struct node *node = *state;
    node->config.rules.mirror_every = NEVER;
    save_steps(node, 1, 2);
    node->config.size_limit = 1;
    node_run(node, SETTLE);
    assert_string_equal(node_saves(node, "run"), "step-1:archive step-2:archive");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        NODE_TEST(test_archived_saves_older_than_those_kept_are_evicted),
        NODE_TEST(test_every_nth_is_mirrored_and_the_rest_dropped),
        NODE_TEST(test_a_torn_save_does_not_push_a_whole_one_out),
        NODE_TEST(test_a_save_that_is_being_rewritten_is_not_dropped),
        NODE_TEST(test_a_due_save_stays_local_until_the_archive_has_it),
        NODE_TEST(test_eviction_sends_a_lost_object_again_first),
        NODE_TEST(test_a_pinned_save_is_mirrored_instead_of_dropped),
        NODE_TEST(test_the_newest_is_mirrored_after_ten_idle_minutes),
        NODE_TEST(test_a_slow_series_is_idle_only_after_three_intervals),
        NODE_TEST(test_the_size_limit_evicts_saves_that_would_be_kept),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
