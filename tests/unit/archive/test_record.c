#include "tests/unit/unit.h"

#include <errno.h>

#include "backends/archive/record.h"

/* Version 1 as it is stored. Every later version must read this. */
static const char stored[] =
    "{'version':1,'directory':'run','name':'step-5','sequence':2,'manifests':[{"
    "'id':'0123456789abcdef0123456789abcdef','kind':'checkpoint','state':'current','expires':0,"
    "'parts':[{'node':'n0','writer':'ffffffffffffffffffffffffffffffff'}],'series':'step-#','step':"
    "5,"
    "'order':7,'layout':'dcp','marker':'step-5/w','pinned':true,'entries':["
    "{'path':'step-5','type':'directory','mode':493,'uid':1,'gid':2,'mtime':3},"
    "{'path':'step-5/w','type':'file','mode':420,'uid':1,'gid':2,'mtime':1700000000123456789,"
    "'xattrs':{'user.a':'Yg=='},'size':9,'id':'00000000000000000000000000000001','part':0,"
    "'key':'run/step-5/w','etag':'e','block_size':4194304,'crc32c':'4waSgw=='}],"
    "'pointers':[{'path':'latest','type':'file','mode':420,'uid':1,'gid':2,'mtime':4,'text':'"
    "c3RlcC01'}],"
    "'best':['step-2']}],'garbage':[]}";

#define IDS "'id':'00000000000000000000000000000001','referrer':'00000000000000000000000000000002'"

static json_t *edited(const char *from, const char *to)
{
    g_autoptr(GString) text = g_string_new(stored);
    assert_int_equal(g_string_replace(text, from, to, 1), 1);
    json_t *json = json_loads(g_strdelimit(text->str, "'", '"'), 0, NULL);
    assert_non_null(json);
    return json;
}

static int parse(const char *from, const char *to, struct record **record)
{
    json_auto_t *json = edited(from, to);
    return record_from_json(json, FORM_ARCHIVE, record, NULL);
}

static void version_one_is_read_and_written_alike(void **state G_GNUC_UNUSED)
{
    json_auto_t *json = edited("run", "run");
    auto_record struct record *record = NULL;
    assert_int_equal(record_from_json(json, FORM_ARCHIVE, &record, NULL), 0);
    json_auto_t *written = record_to_json(record, FORM_ARCHIVE);
    assert_true(json_equal(json, written));
    g_autofree char *key = record_key("run", "step-5");
    assert_string_equal(
        key,
        ".ckptfs/records/acba25512100f80b56fc3ccd14c65be5/c30cdb6ec03a535024913844815c248f.json");
}

/* An old daemon would delete the object, or move it. */
static void only_a_record_with_a_reference_has_version_two(void **state G_GNUC_UNUSED)
{
    static const char *const edits[][2] = {
        {"'key':'run/step-5/w'", "'key':'other/w','owner':'.ckptfs/records/a/b.json'"},
        {"'garbage':[]", "'garbage':[],'references':[{'key':'run/w','etag':'e'," IDS "}]"},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(edits); i++) {
        auto_record struct record *record = NULL;
        assert_int_equal(parse(edits[i][0], edits[i][1], &record), 0);
        json_auto_t *expected = edited(edits[i][0], edits[i][1]);
        json_object_set_new(expected, "version", json_integer(2));
        json_auto_t *written = record_to_json(record, FORM_ARCHIVE);
        assert_true(json_equal(written, expected));
    }
}

static void a_newer_version_is_refused(void **state G_GNUC_UNUSED)
{
    struct record *record;
    assert_int_equal(parse("'version':1", "'version':3", &record), -EPROTONOSUPPORT);
}

static void what_could_reach_outside_or_misread_is_refused(void **state G_GNUC_UNUSED)
{
    static const char *const edits[][2] = {
        {"'path':'step-5/w'", "'path':'step-5/../../w'"},
        {"'path':'step-5/w'", "'path':'/etc/w'"},
        {"'path':'step-5/w'", "'path':'step-5'"},
        {"'type':'directory'", "'type':'symlink','target':'/etc'"},
        {"'path':'latest'", "'path':'step-5/latest'"},
        {"'key':'run/step-5/w'", "'key':'other/w'"},
        {"'key':'run/step-5/w'", "'key':'.ckptfs/format.json'"},
        {"'key':'run/step-5/w',", ""},
        {"'garbage':[]", "'garbage':[{'key':'other/w','id':'00000000000000000000000000000001'}]"},
        {"'key':'run/step-5/w'", "'key':'other/w','owner':'run/record'"},
        {"'garbage':[]", "'garbage':[],'references':[{'key':'other/w','etag':'e'," IDS "}]"},
        {"'size':9", "'size':4194305"},
        {"'size':9", "'size':-1"},
        {"'block_size':4194304", "'block_size':0"},
        {"'state':'current'", "'state':'unheard of'"},
        {"'version':1,", ""},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(edits); i++) {
        struct record *record;
        assert_int_equal(parse(edits[i][0], edits[i][1], &record), -EBADMSG);
    }
}

static void setuid_does_not_come_back(void **state G_GNUC_UNUSED)
{
    auto_record struct record *record = NULL;
    assert_int_equal(parse("'mode':420", "'mode':3565", &record), 0);
    const struct entry *file = record_find(record, MANIFEST_CURRENT)->entries->pdata[1];
    assert_int_equal(file->mode, 0755);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(version_one_is_read_and_written_alike),
        cmocka_unit_test(only_a_record_with_a_reference_has_version_two),
        cmocka_unit_test(a_newer_version_is_refused),
        cmocka_unit_test(what_could_reach_outside_or_misread_is_refused),
        cmocka_unit_test(setuid_does_not_come_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
