/* When a save counts as finished, and what happens to one that is not. */
#include <fcntl.h>
#include <sys/resource.h>

#include "tests/unit/support/saves.h"

#define STEP "run/step-1"

static void seal_after(struct node *node, int64_t duration)
{
    node_seal(node);
    fake_clock_advance(duration);
    node_seal(node);
}

static void test_a_marked_save_is_sealed_after_the_short_quiet_time(void **state)
{
    struct node *node = *state;
    save_write(node, STEP, 1);
    seal_after(node, SETTLE - 1);
    assert_string_equal(node_saves(node, "run"), "step-1:changed");
    seal_after(node, 1);
    assert_string_equal(node_saves(node, "run"), "step-1:local");
    assert_string_equal(node_unit(node, STEP)->sealed->layout, "trainer");
    assert_int_equal(node_unit(node, STEP)->sealed->step, 1);
}

static void test_a_write_starts_the_quiet_time_again(void **state)
{
    struct node *node = *state;
    save_write(node, STEP, 1);
    seal_after(node, SETTLE / 2);
    save_finish(node, STEP);
    seal_after(node, SETTLE - 1);
    assert_string_equal(node_saves(node, "run"), "step-1:changed");
    seal_after(node, 1);
    assert_string_equal(node_saves(node, "run"), "step-1:local");
}

static void test_only_the_first_unmarked_save_needs_the_long_quiet_time(void **state)
{
    struct node *node = *state;
    g_autoptr(GBytes) weights = save_weights(1);
    app_write(node, STEP "/state.safetensors", g_bytes_get_data(weights, NULL), WEIGHTS_BYTES);
    seal_after(node, LONG_QUIET - 1);
    assert_string_equal(node_saves(node, "run"), "step-1:changed");
    seal_after(node, 1);
    assert_string_equal(node_saves(node, "run"), "step-1:local");

    app_write(node, "run/step-2/state.safetensors", g_bytes_get_data(weights, NULL), WEIGHTS_BYTES);
    seal_after(node, SETTLE);
    assert_string_equal(node_saves(node, "run"), "step-1:local step-2:local");
}

static void test_an_open_writer_delays_sealing_and_a_reader_does_not(void **state)
{
    struct node *node = *state;
    save_write(node, STEP, 1);
    struct cache_file *writer = app_open(node, STEP "/" WEIGHTS, O_WRONLY);
    struct cache_file *reader = app_open(node, STEP "/" WEIGHTS, O_RDONLY);
    seal_after(node, HOUR);
    assert_string_equal(node_saves(node, "run"), "step-1:open");
    cache_file_close(writer);
    seal_after(node, SETTLE);
    assert_string_equal(node_saves(node, "run"), "step-1:local");
    cache_file_close(reader);
}

static void test_a_save_without_its_marker_is_torn_until_it_gets_one(void **state)
{
    struct node *node = *state;
    save_begin(node, STEP, 1);
    seal_after(node, LONG_QUIET - 1);
    assert_string_equal(node_saves(node, "run"), "step-1:changed");
    node_run(node, SETTLE);
    assert_string_equal(node_saves(node, "run"), "step-1:torn");
    assert_string_equal(archive_saves("run"), "");

    save_finish(node, STEP);
    node_run(node, 2 * SETTLE);
    assert_string_equal(node_saves(node, "run"), "step-1:both");
}

static void test_truncated_weights_tear_a_marked_save(void **state)
{
    struct node *node = *state;
    g_autoptr(GBytes) weights = save_weights(1);
    save_begin(node, STEP, 1);
    app_write(node, STEP "/" WEIGHTS, g_bytes_get_data(weights, NULL), WEIGHTS_BYTES - 1);
    save_finish(node, STEP);
    node_run(node, LONG_QUIET);
    assert_string_equal(node_saves(node, "run"), "step-1:torn");
    assert_string_equal(archive_saves("run"), "");
}

static void test_a_temporary_name_is_sealed_only_once_renamed(void **state)
{
    struct node *node = *state;
    save_write(node, "run/tmp-checkpoint-1", 1);
    node_run(node, 2 * SETTLE);
    assert_string_equal(node_saves(node, "run"), "tmp-checkpoint-1:changed");
    app_rename(node, "run/tmp-checkpoint-1", "run/checkpoint-1");
    node_run(node, 2 * SETTLE);
    assert_string_equal(archive_saves("run"), "checkpoint-1");
}

static void test_an_overwrite_makes_a_new_generation(void **state)
{
    struct node *node = *state;
    save_steps(node, 1, 1);
    const struct unit *unit = node_unit(node, STEP);
    struct token first = unit->sealed->id;
    struct cache_file *reader = app_open(node, STEP "/" WEIGHTS, O_RDONLY);

    save_write(node, STEP, 2);
    seal_after(node, SETTLE - 1);
    assert_true(token_equal(&unit->sealed->id, &first));
    seal_after(node, 1);
    assert_false(token_equal(&unit->sealed->id, &first));
    assert_string_equal(node_saves(node, "run"), "step-1:local");

    static char bytes[WEIGHTS_BYTES];
    g_autoptr(GBytes) old = save_weights(1);
    assert_int_equal(pread(cache_file_fd(reader), bytes, sizeof bytes, 0), sizeof bytes);
    assert_memory_equal(bytes, g_bytes_get_data(old, NULL), sizeof bytes);
    cache_file_close(reader);

    node_run(node, SETTLE);
    assert_string_equal(archive_saves("run"), "step-1");
    save_check(node_add(), STEP, 2);
}

static void test_a_torn_overwrite_gives_way_to_the_previous_generation(void **state)
{
    struct node *node = *state;
    node->config.rules.mirror_every = 100;
    save_steps(node, 1, 1);
    save_begin(node, STEP, 2);
    node_run(node, LONG_QUIET);
    assert_string_equal(node_saves(node, "run"), "step-1:torn");

    assert_int_equal(node_command(node, cache_latest, "run"), 0);
    assert_string_equal(node_saves(node, "run"), "step-1:aside step-1:local");
    save_check(node, STEP, 1);
}

static void test_a_log_that_stays_open_is_mirrored_as_it_stands(void **state)
{
    struct node *node = *state;
    app_write(node, "train.log", "loss", 4);
    struct cache_file *log = app_open(node, "train.log", O_WRONLY | O_APPEND);
    node_run(node, LONG_QUIET - SETTLE);
    assert_int_equal(archive_count("train.log"), 0);
    node_run(node, 2 * SETTLE);
    assert_int_equal(archive_count("train.log"), 1);
    assert_int_equal(node_unit(node, "train.log")->state.tree, TREE_OPEN);
    cache_file_close(log);
}

/* In the last of three days, after a steady growth to 13.5 MiB. */
static void test_a_growing_log_costs_a_few_times_its_size_a_day(void **state)
{
    struct node *node = *state;
    static const char lines[48 << 10];
    app_write(node, "train.log", "", 0);
    struct cache_file *log = app_open(node, "train.log", O_WRONLY | O_APPEND);
    uint64_t size = 0;
    uint64_t archived = 0;
    uint64_t sent = 0;
    for (int64_t time = 0; time < 3 * DAY; time += 15 * MINUTE) {
        assert_int_equal(write(cache_file_fd(log), lines, sizeof lines), sizeof lines);
        size += sizeof lines;
        fake_clock_advance(15 * MINUTE);
        node_run(node, 2 * ROUND);
        const struct unit *unit = node_unit(node, "train.log");
        const struct manifest *current = unit ? unit_current(unit) : NULL;
        uint64_t before = archived;
        archived = current ? manifest_bytes(current) : 0;
        sent += time >= 2 * DAY && archived != before ? archived : 0;
        assert_true(size - archived <= 49 * sizeof lines); /* half a day's */
    }
    assert_in_range(sent, size, 4 * size);
    cache_file_close(log);
    assert_int_equal(node_command(node, cache_wait, ""), 0);
    assert_int_equal(manifest_bytes(unit_current(node_unit(node, "train.log"))), size);
}

static void test_a_change_that_could_not_be_looked_at_keeps_its_time(void **state)
{
    struct node *node = *state;
    app_write(node, "train.log", "loss", 4);
    int64_t written_at = clock_steady();
    struct rlimit files;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &files), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, files.rlim_max}), 0);
    fake_clock_advance(ROUND);
    node_seal(node);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &files), 0);
    assert_null(node_unit(node, "train.log"));
    node_seal(node);
    assert_int_equal(node_unit(node, "train.log")->sealing.dirty_since, written_at);
}

static void test_a_pointer_that_is_ahead_of_the_sealer_stays_with_its_save(void **state)
{
    struct node *node = *state;
    app_write(node, STEP "/args.yaml", "{}", 2);
    node_seal(node);
    assert_int_equal(node_unit(node, STEP)->kind, KIND_DIRECTORY);
    save_write(node, STEP, 1);
    app_write(node, "run/latest", "step-1", 6);
    node_schedule(node);
    node_run(node, 2 * SETTLE);
    assert_int_equal(unit_current(node_unit(node, STEP))->pointers->len, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        NODE_TEST(test_a_marked_save_is_sealed_after_the_short_quiet_time),
        NODE_TEST(test_a_write_starts_the_quiet_time_again),
        NODE_TEST(test_only_the_first_unmarked_save_needs_the_long_quiet_time),
        NODE_TEST(test_an_open_writer_delays_sealing_and_a_reader_does_not),
        NODE_TEST(test_a_save_without_its_marker_is_torn_until_it_gets_one),
        NODE_TEST(test_truncated_weights_tear_a_marked_save),
        NODE_TEST(test_a_temporary_name_is_sealed_only_once_renamed),
        NODE_TEST(test_an_overwrite_makes_a_new_generation),
        NODE_TEST(test_a_torn_overwrite_gives_way_to_the_previous_generation),
        NODE_TEST(test_a_log_that_stays_open_is_mirrored_as_it_stands),
        NODE_TEST(test_a_growing_log_costs_a_few_times_its_size_a_day),
        NODE_TEST(test_a_change_that_could_not_be_looked_at_keeps_its_time),
        NODE_TEST(test_a_pointer_that_is_ahead_of_the_sealer_stays_with_its_save),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
