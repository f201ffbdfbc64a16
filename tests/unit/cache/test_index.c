#include "tests/unit/unit.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/scope.h"
#include "cache/disk/index.h"

struct fixture {
    char *directory;
    struct index *index;
};

static int set_up(void **state)
{
    struct fixture *fixture = *state = g_new0(struct fixture, 1);
    fixture->directory = g_dir_make_tmp("ckptfs-XXXXXX", NULL);
    return index_open(fixture->directory, &fixture->index, NULL);
}

static int tear_down(void **state)
{
    g_autofree struct fixture *fixture = *state;
    g_autofree char *directory = fixture->directory;
    index_close(fixture->index);
    auto_close int root = open("/", O_RDONLY | O_DIRECTORY);
    return file_remove_tree(root, directory + 1);
}

static void reopen(struct fixture *fixture)
{
    index_close(fixture->index);
    assert_int_equal(index_open(fixture->directory, &fixture->index, NULL), 0);
}

static void assert_value(struct fixture *fixture, const char *key, const char *expected)
{
    g_autofree char *value = index_get(fixture->index, key);
    assert_true(g_strcmp0(value, expected) == 0);
}

static void changes_show_at_once_and_last_once_flushed(void **state)
{
    struct fixture *fixture = *state;
    index_put(fixture->index, "flushed", "1");
    assert_int_equal(index_flush(fixture->index, NULL), 0);
    index_put(fixture->index, "flushed", NULL);
    index_put(fixture->index, "queued", "2");
    assert_value(fixture, "flushed", NULL);
    assert_value(fixture, "queued", "2");
    reopen(fixture);
    assert_value(fixture, "flushed", "1");
    assert_value(fixture, "flush", NULL);
    assert_value(fixture, "queued", NULL);
}

static void a_prefix_is_deleted_from_disk_and_queue(void **state)
{
    struct fixture *fixture = *state;
    index_put(fixture->index, "a/1", "x");
    index_put(fixture->index, "b/1", "x");
    assert_int_equal(index_flush(fixture->index, NULL), 0);
    index_put(fixture->index, "a/2", "x");
    index_delete_prefix(fixture->index, "a/");
    assert_int_equal(index_flush(fixture->index, NULL), 0);
    assert_value(fixture, "a/1", NULL);
    assert_value(fixture, "a/2", NULL);
    assert_value(fixture, "b/1", "x");
}

static void a_full_map_grows(void **state)
{
    struct fixture *fixture = *state;
    g_autofree char *large = g_strnfill((size_t)20 << 20, 'x');
    index_put(fixture->index, "large", large);
    assert_int_equal(index_flush(fixture->index, NULL), 0);
    reopen(fixture);
    assert_value(fixture, "large", large);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(changes_show_at_once_and_last_once_flushed, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_prefix_is_deleted_from_disk_and_queue, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_full_map_grows, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
