#include "tests/unit/unit.h"

#include "base/clock.h"
#include "cli/command.h"

static struct arguments arguments;
static struct invocation invocation;
static struct error error;
static const struct cache_config *const cache = &arguments.mount.cache;

static int reset(G_GNUC_UNUSED void **state)
{
    command_line_clear(&invocation.line);
    arguments_clear(&arguments);
    arguments = (struct arguments){0};
    invocation = (struct invocation){0};
    return 0;
}

static int parse(char *const *words)
{
    reset(NULL);
    return options_parse(command_mount.options, words, &arguments, &invocation.line, &error);
}
#define PARSE(...) parse((char *[]){__VA_ARGS__, NULL})

static void defaults_apply(G_GNUC_UNUSED void **state)
{
    assert_int_equal(PARSE("a", "b"), 0);
    assert_int_equal(cache->rules.keep, 3);
    assert_int_equal(cache->rules.mirror_every, 1);
    assert_int_equal(cache->rules.trash, DAY);
    assert_int_equal(cache->settle, 2 * SECOND);
    assert_int_equal(cache->store.timeout, MINUTE);
    assert_int_equal(cache->size_limit, 0);
    assert_false(cache->rules.when_full == WHEN_FULL_SKIP || cache->read_only);
}

static void options_and_operands_mix(G_GNUC_UNUSED void **state)
{
    assert_int_equal(PARSE("--keep", "5", "a", "--read-only", "b", "--cache-size=1.5G", "--tag=k=v",
                           "--tag", "x=", "--max-bandwidth", "20MB/s", "--when-full", "SKIP", "--",
                           "--keep"),
                     0);
    assert_int_equal(cache->rules.keep, 5);
    assert_true(cache->read_only && cache->rules.when_full == WHEN_FULL_SKIP);
    assert_int_equal(cache->size_limit, UINT64_C(3) << 29);
    assert_int_equal(cache->store.max_bandwidth, 20 << 20);
    assert_true(
        g_strv_equal((const char **)cache->store.tags, (const char *[]){"k=v", "x=", NULL}));
    assert_int_equal(invocation.line.operands->len, 3);
    assert_string_equal(operand(&invocation, 1), "b");
    assert_string_equal(operand(&invocation, 2), "--keep");
}

static void the_last_value_counts(G_GNUC_UNUSED void **state)
{
    assert_int_equal(PARSE("--node", "a", "--node", "b", "--read-only", "--read-only=no"), 0);
    assert_string_equal(cache->node, "b");
    assert_false(cache->read_only);
}

static void help_ends_parsing(G_GNUC_UNUSED void **state)
{
    assert_int_equal(PARSE("-h", "--nonsense"), 0);
    assert_true(invocation.line.wants_help);
}

static void mistakes_are_named(G_GNUC_UNUSED void **state)
{
    static const struct {
        char *words[3];
        const char *message;
    } cases[] = {
        {{"--kep", "3"}, "unknown option '--kep' (did you mean --keep?)"},
        {{"--mirror_every=2"}, "unknown option '--mirror_every' (did you mean --mirror-every?)"},
        {{"--endpoint-url"}, "unknown option '--endpoint-url' (did you mean --endpoint?)"},
        {{"--bandwidth"}, "unknown option '--bandwidth' (did you mean --max-bandwidth?)"},
        {{"--zzzzzzzz"}, "unknown option '--zzzzzzzz'"},
        {{"-f"}, "unknown option '-f' (options start with two dashes)"},
        {{"--keep"}, "--keep needs a value: --keep N"},
        {{"--cache", "--foreground"}, "--cache needs a value: --cache DIR"},
        {{"--cache="}, "--cache: the value is empty"},
        {{"--keep", "0"}, "--keep: '0' is not a whole number from 1 to 1000000"},
        {{"--keep", "-1"}, "--keep: '-1' is not a whole number from 1 to 1000000"},
        {{"--keep", "2.5"}, "--keep: '2.5' is not a whole number from 1 to 1000000"},
        {{"--when-full", "drop"}, "--when-full: 'drop' is neither fail nor skip"},
        {{"--tag", "team"}, "--tag: 'team' is not KEY=VALUE, of up to 128 and 256 characters"},
        {{"--max-bandwidth", "10Gb/s"},
         "--max-bandwidth: '10Gb/s' may mean bits; give bytes a second, such as 200M or 1.25GiB/s"},
        {{"--max-bandwidth", "800mbps"},
         "--max-bandwidth: '800mbps' may mean bits; give bytes a second, such as 200M or "
         "1.25GiB/s"},
        {{"--read-only=maybe"}, "--read-only: 'maybe' is neither true nor false"},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        assert_true(parse(cases[i].words) < 0);
        assert_string_equal(error.message, cases[i].message);
    }
    assert_true(PARSE("--pattern", "save-(") < 0);
    assert_true(PARSE("--archive-timeout", "0") < 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults_apply),        cmocka_unit_test(options_and_operands_mix),
        cmocka_unit_test(the_last_value_counts), cmocka_unit_test(help_ends_parsing),
        cmocka_unit_test(mistakes_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, reset);
}
