#include "tests/unit/unit.h"

#include <glib.h>
#include <string.h>

#include "base/clock.h"
#include "cache/policy/policy.h"

/* The states that a checkpoint can be in, a letter each. */
#define STATES "ldabpuxrf"
#define LONGEST 5

static struct policy_checkpoint from_letter(char letter)
{
    return (struct policy_checkpoint){
        .due = letter == 'd',
        .archived = letter == 'a' || letter == 'b', /* a: archive only; b: both tiers */
        .committed = strchr("abrf", letter) != NULL,
        .evicted = letter == 'a',
        .protected = letter == 'p',
        .unsettled = letter == 'u',
        .removed = strchr("xrf", letter) != NULL, /* x: never archived; f: by name */
        .forced = letter == 'f',
    };
}

/* The actions as letters, in the order of enum action. */
static const char *plan(const char *letters, struct policy_series series)
{
    static char result[LONGEST + 1];
    struct policy_checkpoint checkpoints[LONGEST];
    enum action actions[LONGEST];
    series.count = strlen(letters);
    series.checkpoints = checkpoints;
    for (size_t i = 0; i < series.count; i++)
        checkpoints[i] = from_letter(letters[i]);
    policy_plan(&series, actions);
    for (size_t i = 0; i < series.count; i++)
        result[i] = ".NPwEDVR"[actions[i]];
    result[series.count] = '\0';
    return result;
}

static void older_checkpoints_are_evicted_awaited_mirrored_or_dropped(void **state G_GNUC_UNUSED)
{
    assert_string_equal(plan("bdpll", (struct policy_series){.keep = 1}), "EwPD.");
    assert_string_equal(plan("allll", (struct policy_series){.keep = 3}), ".D...");
}

static void torn_and_removed_saves_displace_nothing(void **state G_GNUC_UNUSED)
{
    assert_string_equal(plan("luxu", (struct policy_series){.keep = 1}), "....");
}

static void a_quiet_run_has_its_newest_mirrored(void **state G_GNUC_UNUSED)
{
    assert_string_equal(plan("ll", (struct policy_series){.keep = 3, .idle = 9 * MINUTE}), "..");
    assert_string_equal(plan("llu", (struct policy_series){.keep = 3, .idle = 10 * MINUTE}), ".N.");
    struct policy_series hourly = {.keep = 3, .interval = HOUR, .idle = 3 * HOUR - SECOND};
    assert_string_equal(plan("ll", hourly), "..");
    hourly.idle = 3 * HOUR;
    assert_string_equal(plan("ll", hourly), ".N");
    assert_string_equal(plan("lb", hourly), "..");
}

static void rotation_never_empties_the_archive(void **state G_GNUC_UNUSED)
{
    assert_string_equal(plan("rrd", (struct policy_series){.keep = 3}), "RV.");
    assert_string_equal(plan("rrb", (struct policy_series){.keep = 3}), "RR.");
    assert_string_equal(plan("rf", (struct policy_series){.keep = 3}), "VR");
    assert_string_equal(plan("rr", (struct policy_series){.keep = 3, .run_removed = true}), "RR");
}

static void check_promises(const char *letters, unsigned keep)
{
    const char *actions = plan(letters, (struct policy_series){.keep = keep});
    unsigned whole = 0;
    bool visible = false;
    for (size_t i = strlen(letters); i-- > 0;) {
        if (actions[i] == 'D' || actions[i] == 'E') {
            assert_true(whole >= keep);
            assert_int_equal(letters[i], actions[i] == 'D' ? 'l' : 'b');
        }
        if (whole >= keep && (letters[i] == 'l' || letters[i] == 'b'))
            assert_int_not_equal(actions[i], '.');
        if (actions[i] == 'R')
            assert_true(letters[i] == 'f' || (letters[i] == 'r' && visible));
        whole += strchr("ldabp", letters[i]) != NULL;
        visible |= strchr("abr", letters[i]) && actions[i] != 'R';
    }
}

static void every_series_of_five_keeps_the_promises(void **state G_GNUC_UNUSED)
{
    size_t base = strlen(STATES);
    for (size_t number = 0; number < base * base * base * base * base; number++) {
        char letters[LONGEST + 1] = "";
        for (size_t i = 0, rest = number; i < LONGEST; i++, rest /= base)
            letters[i] = STATES[rest % base];
        for (unsigned keep = 1; keep <= 3; keep++)
            check_promises(letters, keep);
    }
}

static void one_long_pause_barely_moves_the_usual_interval(void **state G_GNUC_UNUSED)
{
    assert_int_equal(policy_usual_interval(0, HOUR), HOUR);
    assert_int_equal(policy_usual_interval(HOUR, 0), HOUR);
    assert_in_range(policy_usual_interval(HOUR, 30 * DAY), HOUR, 3 * HOUR);
}

static const char *make_room(uint64_t shortfall, bool stalled, bool skip)
{
    static char result[6];
    struct room_candidate candidates[] = {
        {.class = ROOM_UNARCHIVED, .bytes = 10, .skippable = skip},
        {.class = ROOM_ARCHIVED, .bytes = 10, .stalled = stalled},
        {.class = ROOM_DISCARDED, .bytes = 10},
        {.class = ROOM_FETCHED, .bytes = 10},
        {.class = ROOM_UNARCHIVED, .bytes = 10},
    };
    policy_make_room(candidates, G_N_ELEMENTS(candidates), &(struct shortage){.bytes = shortfall});
    for (size_t i = 0; i < G_N_ELEMENTS(candidates); i++)
        result[i] = ".ED"[candidates[i].action];
    return result;
}

static void room_is_released_in_order_and_no_more_than_needed(void **state G_GNUC_UNUSED)
{
    assert_string_equal(make_room(1, false, false), "...E.");
    assert_string_equal(make_room(20, false, false), "..DE.");
    assert_string_equal(make_room(30, false, false), ".EDE.");
    assert_string_equal(make_room(31, false, false), "EEDE.");
    assert_string_equal(make_room(999, true, false), "EEDEE");
}

static void what_is_being_read_is_waited_for(void **state G_GNUC_UNUSED)
{
    struct room_candidate candidates[] = {{.class = ROOM_ARCHIVED, .bytes = 10},
                                          {.class = ROOM_FETCHED, .bytes = 10, .in_use = true}};
    policy_make_room(candidates, G_N_ELEMENTS(candidates), &(struct shortage){.bytes = 10});
    assert_true(candidates[0].action == ROOM_LEAVE && candidates[1].action == ROOM_LEAVE);
    policy_make_room(candidates, G_N_ELEMENTS(candidates), &(struct shortage){.bytes = 11});
    assert_true(candidates[0].action == ROOM_EVICT && candidates[1].action == ROOM_LEAVE);
}

static const char *make_room_with_torn(struct shortage shortage)
{
    static char result[5];
    struct room_candidate candidates[] = {
        {.class = ROOM_UNARCHIVED, .bytes = 10},
        {.class = ROOM_FETCHED, .bytes = 10, .in_use = true},
        {.class = ROOM_TORN, .bytes = 10, .inodes = 5},
        {.class = ROOM_ARCHIVED, .bytes = 10},
    };
    policy_make_room(candidates, G_N_ELEMENTS(candidates), &shortage);
    for (size_t i = 0; i < G_N_ELEMENTS(candidates); i++)
        result[i] = ".ED"[candidates[i].action];
    return result;
}

static void only_a_reader_gets_the_space_of_the_newest_torn_save(void **state G_GNUC_UNUSED)
{
    assert_string_equal(make_room_with_torn((struct shortage){.bytes = 999, .inodes = 9}), "E..E");
    assert_string_equal(make_room_with_torn((struct shortage){0, 10, 0, true}), "...E");
    assert_string_equal(make_room_with_torn((struct shortage){0, 11, 0, true}), "..DE");
    assert_string_equal(make_room_with_torn((struct shortage){0, 21, 0, true}), ".EDE");
    assert_string_equal(make_room_with_torn((struct shortage){0, 31, 0, true}), "EEDE");
    assert_string_equal(make_room_with_torn((struct shortage){0, 0, 1, true}), "..D.");
}

static void skipping_drops_only_what_is_superseded_and_only_at_need(void **state G_GNUC_UNUSED)
{
    assert_string_equal(make_room(30, false, true), ".EDE.");
    assert_string_equal(make_room(30, true, true), "DEDE.");
    assert_string_equal(make_room(999, false, true), "DEDEE");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(older_checkpoints_are_evicted_awaited_mirrored_or_dropped),
        cmocka_unit_test(torn_and_removed_saves_displace_nothing),
        cmocka_unit_test(a_quiet_run_has_its_newest_mirrored),
        cmocka_unit_test(rotation_never_empties_the_archive),
        cmocka_unit_test(every_series_of_five_keeps_the_promises),
        cmocka_unit_test(one_long_pause_barely_moves_the_usual_interval),
        cmocka_unit_test(room_is_released_in_order_and_no_more_than_needed),
        cmocka_unit_test(what_is_being_read_is_waited_for),
        cmocka_unit_test(only_a_reader_gets_the_space_of_the_newest_torn_save),
        cmocka_unit_test(skipping_drops_only_what_is_superseded_and_only_at_need),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
