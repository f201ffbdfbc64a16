#include "unit.h"

#include "plan.h"

#define CAPACITY (32 * ALIGNMENT)
#define MOST 40
/* Range N goes to (N + 1) * SPACING. The planner never touches a destination. */
#define SPACING ((uintptr_t)1 << 40)

static struct plan plan_for(struct ckptfs_gpu_rows *ranges, size_t count, size_t capacity)
{
    for (size_t i = 0; i < count; i++)
        ranges[i].destination = (void *)((i + 1) * SPACING);
    struct plan plan;
    assert_int_equal(plan_make(&plan, ranges, count, capacity), 0);

    uint64_t copied[MOST] = {0};
    for (size_t p = 0; p < plan.piece_count; p++) {
        const struct piece *piece = &plan.pieces[p];
        assert_int_equal(piece->offset % ALIGNMENT, 0);
        assert_in_range(piece->needed, 1, capacity);
        uint64_t bytes = 0, end = 0;
        for (size_t c = 0; c < piece->copy_count; c++) {
            const struct copy *copy = &plan.copies[piece->first_copy + c];
            size_t i = (uintptr_t)copy->destination / SPACING - 1;
            assert_int_equal((uintptr_t)copy->destination % SPACING, copied[i]);
            assert_int_equal(piece->fd, ranges[i].fd);
            assert_int_equal(piece->offset + copy->at, ranges[i].offset + copied[i]);
            copied[i] += copy->length;
            bytes += copy->length;
            end = MAX(end, copy->at + copy->length);
        }
        assert_int_equal(piece->bytes, bytes);
        assert_int_equal(piece->needed, end);
    }
    for (size_t i = 0; i < count; i++)
        assert_int_equal(copied[i], ranges[i].length);
    return plan;
}

static void expect(struct ckptfs_gpu_rows *ranges, size_t count, size_t pieces, size_t files)
{
    struct plan plan = plan_for(ranges, count, CAPACITY);
    assert_int_equal(plan.piece_count, pieces);
    assert_int_equal(plan.file_count, files);
    plan_clear(&plan);
}

#define RANGE(file, at, bytes)                                      \
    {                                                               \
        .fd = (file), .offset = (at), .length = (bytes), .count = 1 \
    }
#define EXPECT(pieces, files, ...)                                                           \
    expect((struct ckptfs_gpu_rows[]){__VA_ARGS__},                                          \
           sizeof((struct ckptfs_gpu_rows[]){__VA_ARGS__}) / sizeof(struct ckptfs_gpu_rows), \
           pieces, files)

static void neighbours_share_a_read(void **state)
{
    (void)state;
    EXPECT(1, 1, RANGE(3, 900, 50), RANGE(3, 100, 800), RANGE(3, 120, 7));
    EXPECT(1, 1, RANGE(3, 0, 10), RANGE(3, 10 + PLAN_MAX_GAP, 10));
    EXPECT(2, 1, RANGE(3, 0, 10), RANGE(3, 11 + PLAN_MAX_GAP, 10));
    EXPECT(2, 2, RANGE(3, 0, 10), RANGE(4, 10, 10), RANGE(3, 10, 10));
}

static void long_ranges_are_cut_and_empty_ones_dropped(void **state)
{
    (void)state;
    EXPECT(3, 1, RANGE(3, 0, 3 * CAPACITY));
    EXPECT(4, 1, RANGE(3, 1, 3 * CAPACITY));
    EXPECT(2, 1, RANGE(3, ((uint64_t)5 << 40) - 1, CAPACITY));
    EXPECT(0, 0, RANGE(3, 77, 0));
    expect(NULL, 0, 0, 0);
}

static void any_ranges_are_copied_exactly_once(void **state)
{
    (void)state;
    for (int round = 0; round < 2000; round++) {
        struct ckptfs_gpu_rows ranges[MOST];
        size_t count = roll(MOST), capacity = (1 + roll(32)) * ALIGNMENT;
        for (size_t i = 0; i < count; i++)
            ranges[i] = (struct ckptfs_gpu_rows)RANGE((int)roll(3), roll(1 << 20),
                                                      roll((size_t)2 << roll(18)));
        struct plan plan = plan_for(ranges, count, capacity);
        plan_clear(&plan);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(neighbours_share_a_read),
        cmocka_unit_test(long_ranges_are_cut_and_empty_ones_dropped),
        cmocka_unit_test(any_ranges_are_copied_exactly_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
