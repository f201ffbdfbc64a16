/* How the archive follows the tree. */
#include "tests/unit/support/saves.h"

#define STEP "run/step-1"

static void test_a_save_is_committed_by_a_queued_task(void **state)
{
    struct node *node = *state;
    save_write(node, STEP, 1);
    node_seal(node);
    fake_clock_advance(SETTLE);
    node_seal(node);
    assert_false(node_work(node));
    node_schedule(node);
    assert_string_equal(archive_saves("run"), "");
    while (node_work(node))
        continue;
    assert_string_equal(archive_saves("run"), "step-1");
    assert_int_equal(archive_count(STEP "/"), SAVE_FILES);
}

static void test_a_failed_upload_is_retried_ever_more_slowly(void **state)
{
    struct node *node = *state;
    node_disconnect(node, 0);
    save_steps(node, 1, 1);
    const struct unit *unit = node_unit(node, STEP);
    assert_int_equal(unit->task.failure, -ETIMEDOUT);
    unsigned failures = unit->task.failures;
    int64_t delay = unit->task.retry_at - unit->task.failed_at;
    node_run(node, unit->task.retry_at - clock_steady() - 1);
    assert_int_equal(unit->task.failures, failures);
    node_run(node, 1);
    assert_int_equal(unit->task.failures, failures + 1);
    assert_int_equal(unit->task.retry_at - unit->task.failed_at, 2 * delay);

    node_reconnect(node);
    node_run(node, 2 * delay);
    assert_string_equal(node_saves(node, "run"), "step-1:both");
    assert_int_equal(unit->task.failures, 0);
}

static void test_waiting_for_an_archive_that_is_down_fails(void **state)
{
    struct node *node = *state;
    node_disconnect(node, 0);
    save_steps(node, 1, 1);
    assert_int_equal(node_command(node, cache_wait_archived, "run"), -EIO);
    node_reconnect(node);
    assert_int_equal(node_command(node, cache_wait_archived, "run"), 0);
    assert_string_equal(archive_saves("run"), "step-1");
}

static void test_lost_requests_and_replies_only_delay_mirroring(void **state)
{
    struct node *node = *state;
    node->view.memory->failure_percent = 40;
    save_steps(node, 1, 3);
    assert_true(node->cache->errors > 0);
    node->view.memory->failure_percent = 0;
    fake_clock_advance(MINUTE);
    node_run(node, SETTLE);
    assert_string_equal(archive_saves("run"), "step-1 step-2 step-3");
    assert_int_equal(archive_count(SPARE_OBJECTS), 0);
    struct node *other = node_add();
    save_check(other, "run/step-1", 1);
    save_check(other, "run/step-2", 2);
    save_check(other, "run/step-3", 3);
}

static void check_rename_is_a_copy(struct node *node)
{
    uint64_t sent = node->view.store.bytes_sent;
    app_rename(node, STEP, "run/step-9");
    node_run(node, LONG_QUIET + 2 * SETTLE);
    assert_string_equal(archive_saves("run"), "step-9");
    assert_int_equal(archive_count(STEP "/"), 0);
    assert_true(node->view.store.bytes_sent - sent < WEIGHTS_BYTES);
    assert_int_equal(node->view.store.bytes_received, 0);
    save_check(node, "run/step-9", 1);
    save_check(node_add(), "run/step-9", 1);
}

static void test_a_rename_is_a_copy_inside_the_archive(void **state)
{
    save_steps(*state, 1, 1);
    check_rename_is_a_copy(*state);
}

static void test_renaming_an_evicted_save_fetches_nothing(void **state)
{
    save_steps(*state, 1, 1);
    assert_int_equal(node_command(*state, cache_evict, STEP), 0);
    check_rename_is_a_copy(*state);
}

static void test_a_removed_save_stays_in_the_trash_until_it_expires(void **state)
{
    struct node *node = *state;
    save_steps(node, 1, 2);
    app_remove(node, STEP);
    node_run(node, SETTLE);
    assert_string_equal(archive_saves("run"), "step-1:trash step-2");
    assert_int_equal(archive_count(STEP "/"), 0);
    assert_int_equal(archive_count(SPARE_OBJECTS), SAVE_FILES);

    fake_clock_advance(TRASH_TIME - MINUTE);
    node_run(node, SETTLE);
    assert_string_equal(archive_saves("run"), "step-1:trash step-2");
    fake_clock_advance(MINUTE);
    node_run(node, SETTLE);
    assert_string_equal(archive_saves("run"), "step-2");
    assert_int_equal(archive_count(SPARE_OBJECTS), 0);
}

static void test_a_removed_newest_stays_current_until_a_newer_is_committed(void **state)
{
    struct node *node = *state;
    save_steps(node, 1, 1);
    app_remove(node, STEP);
    node_run(node, LONG_QUIET);
    assert_string_equal(archive_saves("run"), "step-1");
    save_steps(node, 2, 2);
    assert_string_equal(archive_saves("run"), "step-1:trash step-2");
}

static void test_a_due_save_that_is_removed_is_still_mirrored(void **state)
{
    struct node *node = *state;
    node_disconnect(node, 0);
    save_steps(node, 1, 1);
    app_remove(node, STEP);
    node_reconnect(node);
    node_run(node, 5 * SECOND);
    save_check(node_add(), STEP, 1);
}

static void test_undelete_brings_a_save_back_from_the_trash(void **state)
{
    struct node *node = *state;
    save_steps(node, 1, 1);
    assert_int_equal(node_command(node, cache_remove, STEP), 0);
    assert_string_equal(archive_saves("run"), "step-1:trash");
    assert_false(app_exists(node, STEP));
    assert_int_equal(node_command(node, cache_undelete, STEP), 0);
    assert_string_equal(archive_saves("run"), "step-1");
    save_check(node, STEP, 1);
}

static void test_a_listing_shows_what_another_node_saved_and_removed(void **state)
{
    struct node *writer = *state;
    save_steps(writer, 1, 1);
    struct node *reader = node_add();
    assert_true(app_exists(reader, STEP));
    save_steps(writer, 2, 2);
    app_remove(writer, STEP);
    node_run(writer, SETTLE);
    assert_string_equal(node_saves(reader, "run"), "step-1:archive");
    node_list(reader, "run");
    assert_string_equal(node_saves(reader, "run"), "step-2:archive");
}

static void test_the_later_of_two_nodes_keeps_its_save_as_a_conflict(void **state)
{
    struct node *first = *state;
    struct node *second = node_add();
    save_write(first, STEP, 1);
    save_write(second, STEP, 2);
    node_run(first, 2 * SETTLE);
    node_run(second, 2 * SETTLE);
    assert_string_equal(archive_saves("run"), "step-1 step-1:conflict");
    assert_string_equal(node_saves(second, "run"), "step-1:conflict");
    save_check(second, STEP, 2);
    save_check(node_add(), STEP, 1);

    assert_int_equal(node_command(second, cache_mirror, STEP), 0);
    assert_string_equal(archive_saves("run"), "step-1 step-1:trash");
    node_list(first, "run");
    save_check(first, STEP, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        NODE_TEST(test_a_save_is_committed_by_a_queued_task),
        NODE_TEST(test_a_failed_upload_is_retried_ever_more_slowly),
        NODE_TEST(test_waiting_for_an_archive_that_is_down_fails),
        NODE_TEST(test_lost_requests_and_replies_only_delay_mirroring),
        NODE_TEST(test_a_rename_is_a_copy_inside_the_archive),
        NODE_TEST(test_renaming_an_evicted_save_fetches_nothing),
        NODE_TEST(test_a_removed_save_stays_in_the_trash_until_it_expires),
        NODE_TEST(test_a_removed_newest_stays_current_until_a_newer_is_committed),
        NODE_TEST(test_a_due_save_that_is_removed_is_still_mirrored),
        NODE_TEST(test_undelete_brings_a_save_back_from_the_trash),
        NODE_TEST(test_a_listing_shows_what_another_node_saved_and_removed),
        NODE_TEST(test_the_later_of_two_nodes_keeps_its_save_as_a_conflict),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
