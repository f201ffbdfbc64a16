/* The states of cache/model/unit_state.h, and the checks that guard them. */
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "cache/disk/tree.h"
#include "tests/unit/support/saves.h"

#define STEP "run/step-1"
#define BIT(state) (1U << (state))

static void assert_state(const struct unit *unit, enum tree_state tree, enum bytes_state bytes,
                         enum presence presence, bool due)
{
    assert_int_equal(unit->state.tree, tree);
    assert_int_equal(unit->state.bytes, bytes);
    assert_int_equal(unit->state.presence, presence);
    assert_int_equal(unit->state.due, due);
}

static void test_the_states_of_a_save_from_writing_to_expiry(void **state)
{
    struct node *node = *state;
    save_write(node, STEP, 1);
    node_seal(node);
    auto_unit struct unit *unit = unit_ref(node_unit(node, STEP));
    assert_state(unit, TREE_CHANGED, BYTES_LOCAL, PRESENT, false);
    fake_clock_advance(SETTLE);
    node_seal(node);
    assert_state(unit, TREE_SETTLED, BYTES_LOCAL, PRESENT, true);
    node_run(node, SETTLE);
    assert_state(unit, TREE_SETTLED, BYTES_LOCAL, PRESENT, false);
    assert_int_equal(node_command(node, cache_evict, STEP), 0);
    assert_state(unit, TREE_SETTLED, BYTES_EVICTED, PRESENT, false);
    save_check(node, STEP, 1);
    assert_state(unit, TREE_SETTLED, BYTES_FETCHED, PRESENT, false);
    app_remove(node, STEP);
    assert_int_equal(unit->state.presence, REMOVED);
    assert_int_equal(node_command(node, cache_remove, STEP), 0);
    assert_int_equal(unit->state.presence, REMOVED_BY_NAME);
    fake_clock_advance(TRASH_TIME);
    node_run(node, SETTLE);
    assert_int_equal(unit->state.presence, FORGOTTEN);
}

static void test_saving_a_removed_name_again_makes_it_present_and_local(void **state)
{
    struct node *node = *state;
    save_steps(node, 1, 1);
    auto_unit struct unit *unit = unit_ref(node_unit(node, STEP));
    assert_int_equal(node_command(node, cache_evict, STEP), 0);
    app_remove(node, STEP);
    save_write(node, STEP, 2);
    node_seal(node);
    assert_state(unit, TREE_CHANGED, BYTES_EVICTED, REMOVED, false);
    fake_clock_advance(SETTLE);
    node_seal(node);
    assert_state(unit, TREE_SETTLED, BYTES_LOCAL, PRESENT, true);
}

static void test_a_save_that_is_too_deep_is_blocked_until_that_changes(void **state)
{
    struct node *node = *state;
    g_autoptr(GString) path = g_string_new(STEP);
    for (int i = 0; i <= TREE_MAX_DEPTH; i++)
        g_string_append(path, "/d");
    save_write(node, STEP, 1);
    node_seal(node);
    app_write(node, g_string_append(path, "/file")->str, "x", 1);
    node_run(node, SETTLE);
    assert_string_equal(node_saves(node, "run"), "step-1:blocked");
    app_remove(node, STEP "/d");
    node_run(node, 2 * SETTLE);
    assert_string_equal(node_saves(node, "run"), "step-1:both");
}

typedef void unit_change(struct cache *cache, struct unit *unit, int from, int to);

/* Makes the change in a child process. That must abort with `assertion` in its message, or if that
 * is NULL, end normally. */
static void expect(struct node *node, unit_change *change, int from, int to, const char *assertion)
{
#ifndef CKPTFS_CHECKS
    print_message("skipped: configure with -DCKPTFS_CHECKS=ON\n");
    skip();
#endif
    int fds[2];
    assert_int_equal(pipe(fds), 0);
    (void)fflush(NULL);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        (void)prctl(PR_SET_DUMPABLE, 0);
        (void)signal(SIGABRT, SIG_DFL);
        (void)dup2(fds[1], STDOUT_FILENO);
        (void)dup2(fds[1], STDERR_FILENO);
        change(node->cache, node_unit(node, STEP), from, to);
        _exit(0);
    }
    close(fds[1]);
    auto_close int output = fds[0];
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    char message[4096] = "";
    assert_true(read(output, message, sizeof message - 1) >= 0);
    bool aborted = WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
    if (assertion ? !aborted || !strstr(message, assertion) : status != 0)
        fail_msg("%d to %d: expected %s, but got status %d: %s", from, to,
                 assertion ? assertion : "no abort", status, message);
}

static void move_tree(struct cache *cache, struct unit *unit, int from, int to)
{
    LOCK_SCOPE(&cache->lock);
    unit_set_tree(cache, unit, TREE_CHANGED);
    unit_set_tree(cache, unit, from);
    unit_set_tree(cache, unit, to);
    unit_check(cache, unit);
}

static void test_only_forbidden_tree_transitions_abort(void **state)
{
    static const unsigned forbidden[TREE_STATE_COUNT] = {
        [TREE_SETTLED] = BIT(TREE_OPEN) | BIT(TREE_BLOCKED) | BIT(TREE_ORPHAN),
        [TREE_TORN] = BIT(TREE_OPEN) | BIT(TREE_BLOCKED) | BIT(TREE_ORPHAN),
        [TREE_ORPHAN] = BIT(TREE_OPEN) | BIT(TREE_BLOCKED) | BIT(TREE_TORN),
    };
    save_steps(*state, 1, 1);
    for (int from = 0; from < TREE_STATE_COUNT; from++)
        for (int to = 0; to < TREE_STATE_COUNT; to++)
            expect(*state, move_tree, from, to,
                   forbidden[from] & BIT(to) ? "tree_transitions" : NULL);
}

static void move_presence(struct cache *cache, struct unit *unit, int from, int to)
{
    LOCK_SCOPE(&cache->lock);
    unit_set_presence(cache, unit, REMOVED);
    unit_set_presence(cache, unit, from);
    unit_set_presence(cache, unit, to);
}

static void test_only_forbidden_presence_transitions_abort(void **state)
{
    static const unsigned forbidden[PRESENCE_COUNT] = {
        [PRESENT] = BIT(REMOVED_BY_NAME),
        [REMOVED_BY_NAME] = BIT(REMOVED),
        [FORGOTTEN] = ~BIT(FORGOTTEN),
    };
    save_steps(*state, 1, 1);
    for (int from = 0; from < PRESENCE_COUNT; from++)
        for (int to = 0; to < PRESENCE_COUNT; to++)
            expect(*state, move_presence, from, to,
                   forbidden[from] & BIT(to) ? "presence_transitions" : NULL);
}

static void touch_unlocked(struct cache *cache, struct unit *unit, int from G_GNUC_UNUSED, int to)
{
    unit_set_tree(cache, unit, to);
}

static void test_a_change_without_the_lock_aborts(void **state)
{
    save_steps(*state, 1, 1);
    expect(*state, touch_unlocked, TREE_SETTLED, TREE_CHANGED, "lock_is_held");
}

static void set_due_and_check(struct cache *cache, struct unit *unit, int from G_GNUC_UNUSED,
                              int to)
{
    LOCK_SCOPE(&cache->lock);
    unit_set_due(cache, unit, to);
    unit_check(cache, unit);
}

static void test_a_unit_that_is_due_with_nothing_sealed_aborts(void **state)
{
    save_write(*state, STEP, 1);
    node_seal(*state);
    expect(*state, set_due_and_check, false, false, NULL);
    expect(*state, set_due_and_check, false, true, "state.due");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        NODE_TEST(test_the_states_of_a_save_from_writing_to_expiry),
        NODE_TEST(test_saving_a_removed_name_again_makes_it_present_and_local),
        NODE_TEST(test_a_save_that_is_too_deep_is_blocked_until_that_changes),
        NODE_TEST(test_only_forbidden_tree_transitions_abort),
        NODE_TEST(test_only_forbidden_presence_transitions_abort),
        NODE_TEST(test_a_change_without_the_lock_aborts),
        NODE_TEST(test_a_unit_that_is_due_with_nothing_sealed_aborts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
