/* Locations, variables and profile files. Opening a store makes no request. */
#include "tests/unit/store/fixture.h"

#include <stdlib.h>
#include <string.h>

#include "backends/s3/internal.h"

#define KEYS "aws_access_key_id = ID\naws_secret_access_key = se/cr+et=\n"
#define S3 ((struct s3_store *)store)

static struct store_config config;

static int setup(void **state)
{
    config = (struct store_config){"s3://bucket/prefix", .timeout = SECOND};
    return scratch_setup(state) ?: isolate_environment();
}

static int reopen(void)
{
    close_store();
    return store_open(&config, &store, &error);
}

static void export_keys(void)
{
    setenv("AWS_ACCESS_KEY_ID", "ENV", 1);
    setenv("AWS_SECRET_ACCESS_KEY", "secret\n", 1);
}

static void assert_address(const char *expected)
{
    assert_ok(reopen());
    g_autofree char *host = s3_settings_host(&S3->settings, S3->region);
    g_autofree char *path = s3_settings_path(&S3->settings, "a b");
    g_autofree char *url = g_strconcat(S3->settings.tls ? "https://" : "http://", host, path, NULL);
    assert_string_equal(url, expected);
}

static void test_addressing(void **state G_GNUC_UNUSED)
{
    export_keys();
    assert_address("https://bucket.s3.us-east-1.amazonaws.com/a%20b");
    config.location = "s3://my.bucket";
    config.region = "CN-North-1";
    assert_address("https://s3.cn-north-1.amazonaws.com.cn/my.bucket/a%20b");
    config.endpoint = " HTTPS://Store.Example:443/ ";
    assert_address("https://store.example/my.bucket/a%20b");
    config.endpoint = "http://[::1]:9000/s3/";
    assert_address("http://[::1]:9000/s3/my.bucket/a%20b");
}

static void test_addressing_style(void **state G_GNUC_UNUSED)
{
    export_keys();
    write_file(".aws/config", "[default]\ns3 =\n  addressing_style = path\n");
    assert_address("https://s3.us-east-1.amazonaws.com/bucket/a%20b");
    write_file(".aws/config", "[default]\ns3 =\n  addressing_style = Virtual\n");
    config.endpoint = "http://127.0.0.1:9000";
    assert_address("http://127.0.0.1:9000/bucket/a%20b");
    config.endpoint = "https://store.example:9000";
    assert_address("https://bucket.store.example:9000/a%20b");
    config.location = "s3://my.bucket";
    assert_address("https://store.example:9000/my.bucket/a%20b");
    write_file(".aws/config", "[default]\ns3 =\n  addressing_style = host\n");
    assert_result(reopen(), -EINVAL);
    assert_message("addressing_style");

    config.location = "s3://bucket";
    setenv("CKPTFS_ADDRESSING_STYLE", "virtual", 1);
    assert_address("https://bucket.store.example:9000/a%20b");
    config.addressing = "path";
    assert_address("https://store.example:9000/bucket/a%20b");
    unsetenv("CKPTFS_ADDRESSING_STYLE");
}

static void test_partitions_and_variants(void **state G_GNUC_UNUSED)
{
    export_keys();
    config.region = "eusc-de-east-1";
    assert_address("https://bucket.s3.eusc-de-east-1.amazonaws.eu/a%20b");
    config.region = "us-isob-east-1";
    assert_address("https://bucket.s3.us-isob-east-1.sc2s.sgov.gov/a%20b");
    config.region = "us-west-2";
    setenv("AWS_USE_FIPS_ENDPOINT", "TRUE", 1);
    assert_address("https://bucket.s3-fips.us-west-2.amazonaws.com/a%20b");
    write_file(".aws/config", "[default]\nuse_dualstack_endpoint = true\n");
    assert_address("https://bucket.s3-fips.dualstack.us-west-2.amazonaws.com/a%20b");
    setenv("AWS_USE_FIPS_ENDPOINT", "1", 1);
    assert_result(reopen(), -EINVAL);
    assert_message("true or false");
}

static void test_locations(void **state G_GNUC_UNUSED)
{
    export_keys();
    config.location = "S3://bucket//a b//c/";
    assert_ok(reopen());
    assert_string_equal(store->location, "s3://bucket/a b/c");
    g_autofree char *key = g_strnfill(1020, 'k');
    assert_result(head_result(key), -ENAMETOOLONG);

    g_autofree char *longest = g_strdup_printf("s3://bucket/%.200s", key);
    g_autofree char *too_long = g_strconcat(longest, "k", NULL);
    config.location = longest;
    assert_ok(reopen());
    const char *bad[] = {"s3://",
                         "s3:///a",
                         "s3://../a",
                         "s3://host:9000/b",
                         "s3://id:hush@bucket",
                         "s3://bucket/a/../b",
                         too_long};
    for (size_t i = 0; i < G_N_ELEMENTS(bad); i++) {
        config.location = bad[i];
        assert_result(reopen(), -EINVAL);
        assert_null(strstr(error.message, "hush"));
    }
}

static void test_bad_settings(void **state G_GNUC_UNUSED)
{
    export_keys();
    const char *endpoints[] = {
        "",           "localhost:9000",    "store.example", "ftp://host",         "http://",
        "http://a b", "http://host:99999", "http://host?a", "http://id:hush@host"};
    for (size_t i = 0; i < G_N_ELEMENTS(endpoints); i++) {
        config.endpoint = endpoints[i];
        assert_result(reopen(), -EINVAL);
        assert_message("the endpoint");
        assert_null(strstr(error.message, "hush"));
    }
    config.endpoint = NULL;
    config.region = "eu west\n1";
    assert_result(reopen(), -EINVAL);
    assert_message("not a region");
    config.region = NULL;
    config.tags = (char *[]){"team", NULL};
    assert_result(reopen(), -EINVAL);
    assert_message("KEY=VALUE");
    config.tags = NULL;
    setenv("AWS_CA_BUNDLE", scratch_path("missing.pem"), 1);
    assert_result(reopen(), -EINVAL);
    assert_message("AWS_CA_BUNDLE");
}

static void test_files_as_people_save_them(void **state G_GNUC_UNUSED)
{
    const char *files[] = {
        "[default]\n" KEYS,
        "\xEF\xBB\xBF[default]\r\naws_access_key_id=ID\r\n\r\naws_secret_access_key=se/cr+et=\r\n",
        "# keys\n\n[ default ] ; mine\nAWS_ACCESS_KEY_ID: ID  "
        "\nAws_Secret_Access_Key\t=\tse/cr+et=",
        "  [default]\n    aws_session_token =\n    aws_access_key_id = ID\n    "
        "aws_secret_access_key = se/cr+et=\n",
        "[a]\naws_session_token = x\n[default]\n" KEYS "[default2]\naws_access_key_id = OTHER\n",
    };
    for (size_t i = 0; i < G_N_ELEMENTS(files); i++) {
        write_file(".aws/credentials", files[i]);
        assert_ok(reopen());
        assert_string_equal(S3->keyring.current->key_id, "ID");
        assert_string_equal(S3->keyring.current->secret, "se/cr+et=");
        assert_null(S3->keyring.current->token);
    }
}

static void test_long_lines(void **state G_GNUC_UNUSED)
{
    g_autofree char *text = g_strnfill(40000, 't');
    g_autofree char *name = g_strnfill(80, 't');
    g_autofree char *file = g_strdup_printf(
        "[%s]\n" KEYS "aws_session_token = %.8000s\n[%s2]\naws_access_key_id = OTHER\n", name, text,
        name);
    write_file(".aws/credentials", file);
    config.profile = name;
    assert_ok(reopen());
    assert_string_equal(S3->keyring.current->key_id, "ID");
    assert_int_equal(strlen(S3->keyring.current->token), 8000);

    g_autofree char *too_long =
        g_strdup_printf("[%s]\n" KEYS "aws_session_token = %s\n", name, text);
    write_file(".aws/credentials", too_long);
    assert_result(reopen(), -EINVAL);
    assert_message("line 4");
}

static void test_credential_order(void **state G_GNUC_UNUSED)
{
    write_file(".aws/config",
               "[profile \"my work\"]\naws_access_key_id = CONFIG\naws_secret_access_key = s\n");
    setenv("AWS_PROFILE", "my work", 1);
    assert_ok(reopen());
    assert_string_equal(S3->keyring.current->key_id, "CONFIG");
    write_file("elsewhere", "[my work]\n" KEYS);
    setenv("AWS_SHARED_CREDENTIALS_FILE", "~/elsewhere", 1);
    assert_ok(reopen());
    assert_string_equal(S3->keyring.current->key_id, "ID");
    export_keys();
    assert_ok(reopen());
    assert_string_equal(S3->keyring.current->key_id, "ENV");
    assert_string_equal(S3->keyring.current->secret, "secret");
    config.profile = "my work";
    assert_ok(reopen());
    assert_string_equal(S3->keyring.current->key_id, "ID");
}

static void test_endpoint_and_region_order(void **state G_GNUC_UNUSED)
{
    export_keys();
    write_file(".aws/config",
               "[default]\nendpoint_url = http://top\nsts =\n  endpoint_url = http://sts\n");
    assert_address("http://top/bucket/a%20b");
    write_file(".aws/config", "[default]\nendpoint_url = http://top\ns3 =\n  a = 1\n\n  "
                              "endpoint_url = http://nested\nregion = file\n");
    assert_address("http://nested/bucket/a%20b");
    assert_string_equal(S3->region, "file");
    write_file(".aws/config",
               "[default]\nservices = own\n[services own]\ns3 =\n\tendpoint_url = http://own\n");
    assert_address("http://own/bucket/a%20b");

    setenv("AWS_ENDPOINT_URL", "http://all", 1);
    setenv("AWS_DEFAULT_REGION", "second", 1);
    assert_address("http://all/bucket/a%20b");
    assert_string_equal(S3->region, "second");
    setenv("AWS_ENDPOINT_URL_S3", "http://s3", 1);
    setenv("AWS_REGION", "first", 1);
    assert_address("http://s3/bucket/a%20b");
    assert_string_equal(S3->region, "first");
}

static void test_unusable_credentials(void **state G_GNUC_UNUSED)
{
    const struct {
        const char *file;
        int result;
        const char *message;
    } cases[] = {
        {"", -EACCES, "no S3 credentials: set AWS_ACCESS_KEY_ID"},
        {"[default]\naws_access_key_id = ID\n", -EACCES, "has no AWS_SECRET_ACCESS_KEY"},
        {"[default]\naws_access_key_id = \"ID\"\naws_secret_access_key = s\n", -EACCES, "quotes"},
        {"[default]\nsso_session = work\n", -EACCES, "SSO profiles are not"},
        {"[default]\n" KEYS "hush\n", -EINVAL, "line 4"},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        write_file(".aws/config", cases[i].file);
        assert_result(reopen(), cases[i].result);
        assert_message(cases[i].message);
        assert_null(strstr(error.message, "hush"));
    }
    write_file(".aws/config", "[work]\n" KEYS);
    config.profile = "work";
    assert_result(reopen(), -EINVAL);
    assert_message("no [profile work]");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, setup, scratch_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_addressing),
        TEST(test_addressing_style),
        TEST(test_partitions_and_variants),
        TEST(test_locations),
        TEST(test_bad_settings),
        TEST(test_files_as_people_save_them),
        TEST(test_long_lines),
        TEST(test_credential_order),
        TEST(test_endpoint_and_region_order),
        TEST(test_unusable_credentials),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
