#include "tests/unit/unit.h"

#include <glib.h>
#include <stdbool.h>

#include "cache/fetch/readahead.h"

#define BLOCKS 1024
#define WIDEST 64

struct file {
    struct ahead ahead;
    struct ahead_credit credit;
    bool fetched[BLOCKS];
    unsigned misses; /* blocks that were read before they were asked for */
};

static void open_file(struct file *file, struct ahead_credit credit)
{
    *file = (struct file){.credit = credit};
    ahead_init(&file->ahead, BLOCKS, WIDEST);
}

static void read_blocks(struct file *file, uint64_t start, uint64_t count)
{
    for (uint64_t block = start; block < start + count; block++) {
        uint64_t first;
        uint64_t end;
        ahead_note_read(&file->ahead, &file->credit, block, &first, &end);
        assert_true(end <= BLOCKS);
        file->misses += !file->fetched[block];
        file->fetched[block] = true;
        for (uint64_t at = first; at < end; at++)
            file->fetched[at] |= ahead_wants(&file->ahead, at);
    }
}

static uint64_t count_fetched(const struct file *file)
{
    uint64_t count = 0;
    for (size_t block = 0; block < BLOCKS; block++)
        count += file->fetched[block];
    return count;
}

static void test_a_long_run_earns_the_widest_window(G_GNUC_UNUSED void **state)
{
    struct file file;
    open_file(&file, (struct ahead_credit){0});
    read_blocks(&file, 0, 2);
    assert_int_equal(count_fetched(&file), 2);
    read_blocks(&file, 2, 498);
    assert_int_equal(count_fetched(&file), 500 + WIDEST);
    read_blocks(&file, 500, BLOCKS - 500);
    assert_int_equal(file.misses, 3);
    ahead_clear(&file.ahead);
}

static void test_a_wide_window_moves_a_span_at_a_time(G_GNUC_UNUSED void **state)
{
    struct file file;
    open_file(&file, (struct ahead_credit){0});
    file.ahead.span = 4;
    read_blocks(&file, 0, 32);
    for (uint64_t block = 32; block < BLOCKS; block++) {
        read_blocks(&file, block, 1);
        assert_int_equal(count_fetched(&file) % 4, 0);
    }
    assert_int_equal(file.misses, 3);
    ahead_clear(&file.ahead);
}

static void test_interleaved_runs_are_each_read_ahead(G_GNUC_UNUSED void **state)
{
    struct file file;
    open_file(&file, (struct ahead_credit){0});
    for (uint64_t step = 0; step < BLOCKS / 16; step++)
        for (uint64_t run = 0; run < 16; run++)
            read_blocks(&file, run * (BLOCKS / 16) + step, 1);
    assert_in_range(file.misses, 16 * 3, 16 * 5);
    ahead_clear(&file.ahead);
}

static void test_waste_stays_within_a_quarter(G_GNUC_UNUSED void **state)
{
    for (guint32 seed = 0; seed < 200; seed++) {
        g_autoptr(GRand) dice = g_rand_new_with_seed(seed);
        struct file file;
        open_file(&file, (struct ahead_credit){0});
        for (int i = 0; i < 30; i++) {
            uint64_t count = (uint64_t)g_rand_int_range(dice, 1, 2 + (int)seed / 4);
            read_blocks(&file, (uint64_t)g_rand_int_range(dice, 0, BLOCKS - (int)count), count);
            assert_true(count_fetched(&file) <= file.ahead.read * 5 / 4 + AHEAD_FREE);
        }
        ahead_clear(&file.ahead);
    }
}

static void test_one_tensor_is_not_read_far_past(G_GNUC_UNUSED void **state)
{
    struct file file;
    open_file(&file, (struct ahead_credit){0});
    ahead_note_end(&file.ahead, 100);
    ahead_note_end(&file.ahead, 399);
    read_blocks(&file, 100, 302);
    assert_int_equal(count_fetched(&file), 300 + AHEAD_FREE);
    read_blocks(&file, 402, 1);
    assert_int_equal(count_fetched(&file), 303 + WIDEST);
    assert_int_equal(file.misses, 3);
    ahead_clear(&file.ahead);
}

static void test_a_file_read_whole_speeds_up_the_next(G_GNUC_UNUSED void **state)
{
    struct file file;
    open_file(&file, (struct ahead_credit){0});
    read_blocks(&file, 0, BLOCKS);
    ahead_clear(&file.ahead);

    open_file(&file, file.credit);
    read_blocks(&file, 0, 1);
    read_blocks(&file, 500, 2);
    assert_int_equal(count_fetched(&file), 3);
    read_blocks(&file, 1, 1);
    assert_int_equal(count_fetched(&file), 4 + WIDEST);
    assert_int_equal(file.credit.blocks, 0);
    ahead_clear(&file.ahead);
}

static void
test_a_tour_of_the_tensors_is_read_ahead_at_their_starts_only(G_GNUC_UNUSED void **state)
{
    struct file file;
    open_file(&file, (struct ahead_credit){0});
    for (uint64_t block = 16; block < BLOCKS; block += 16) {
        ahead_note_end(&file.ahead, block);
        ahead_note_edge(&file.ahead, block);
    }
    for (uint64_t block = 0; block < BLOCKS; block += 16)
        read_blocks(&file, block, 1);
    assert_int_equal(count_fetched(&file), BLOCKS / 16);
    assert_int_equal(file.misses, 4);
    ahead_clear(&file.ahead);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_long_run_earns_the_widest_window),
        cmocka_unit_test(test_a_wide_window_moves_a_span_at_a_time),
        cmocka_unit_test(test_interleaved_runs_are_each_read_ahead),
        cmocka_unit_test(test_waste_stays_within_a_quarter),
        cmocka_unit_test(test_one_tensor_is_not_read_far_past),
        cmocka_unit_test(test_a_file_read_whole_speeds_up_the_next),
        cmocka_unit_test(test_a_tour_of_the_tensors_is_read_ahead_at_their_starts_only),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
