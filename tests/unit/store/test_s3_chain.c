/* Which source of credentials is picked. Finding one makes no request, and none is made here. */
#include "tests/unit/store/fixture.h"

#include <stdlib.h>
#include <string.h>

#include "backends/s3/auth/keyring.h"

#define KEYS "aws_access_key_id = ID\naws_secret_access_key = secret\n"
#define ROLE "role_arn = arn\n"

static struct s3_source *source;

static int setup(void **state)
{
    return scratch_setup(state) ?: isolate_environment();
}

static int teardown(void **state)
{
    g_clear_pointer(&source, s3_source_free);
    return scratch_teardown(state);
}

static int find(const char *config)
{
    write_file(".aws/config", config);
    g_clear_pointer(&source, s3_source_free);
    struct s3_profile_source where;
    s3_profile_source_init(&where, NULL);
    int rc = s3_source_find(&where, "eu-west-1", &source, &error);
    s3_profile_source_clear(&where);
    return rc;
}

static void assert_kind(const char *config, enum s3_source_kind kind)
{
    assert_ok(find(config));
    assert_int_equal(source->kind, kind);
}

static void assert_url(const char *config, const char *expected)
{
    assert_ok(find(config));
    g_autofree char *url = g_uri_to_string(source->url);
    assert_string_equal(url, expected);
}

static void test_each_source_outranks_those_after_it(void **state G_GNUC_UNUSED)
{
    assert_result(find(""), -EACCES);
    setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:1", 1);
    unsetenv("AWS_EC2_METADATA_DISABLED");
    assert_kind("", S3_SOURCE_INSTANCE);
    setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://127.0.0.1:1/keys", 1);
    assert_kind("", S3_SOURCE_CONTAINER);
    assert_kind("[default]\n" KEYS, S3_SOURCE_KEYS);
    const char *process = "[default]\n" KEYS "credential_process = get\n";
    assert_kind(process, S3_SOURCE_PROCESS);
    write_file(".aws/credentials", "[default]\n" KEYS);
    assert_kind(process, S3_SOURCE_KEYS);
    setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "token", 1);
    setenv("AWS_ROLE_ARN", "arn", 1);
    assert_kind(process, S3_SOURCE_WEB_IDENTITY);
    const char *role = "[default]\n" ROLE "source_profile = default\n";
    assert_kind(role, S3_SOURCE_ROLE);
    assert_int_equal(source->parent->kind, S3_SOURCE_KEYS);
    setenv("AWS_ACCESS_KEY_ID", "ID", 1);
    setenv("AWS_SECRET_ACCESS_KEY", "secret", 1);
    assert_kind(role, S3_SOURCE_KEYS);
}

static void test_default_addresses(void **state G_GNUC_UNUSED)
{
    const char *role = "[default]\n" ROLE "web_identity_token_file = token\n";
    assert_url(role, "https://sts.eu-west-1.amazonaws.com");
    setenv("AWS_USE_FIPS_ENDPOINT", "true", 1);
    assert_url(role, "https://sts-fips.eu-west-1.amazonaws.com");
    setenv("AWS_ENDPOINT_URL", "http://all", 1);
    assert_url(role, "http://all");
    setenv("AWS_ENDPOINT_URL_STS", "http://sts", 1);
    assert_url(role, "http://sts");

    unsetenv("AWS_EC2_METADATA_DISABLED");
    assert_url("", "http://169.254.169.254");
    assert_url("[default]\nec2_metadata_service_endpoint_mode = IPv6\n", "http://[fd00:ec2::254]");
    setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://localhost/keys", 1);
    setenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "/v2/keys?id=a%2Fb", 1);
    assert_url("", "http://169.254.170.2/v2/keys?id=a%2Fb");
    setenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", ".example/keys", 1);
    assert_result(find(""), -EINVAL);
}

static void test_container_hosts_are_restricted(void **state G_GNUC_UNUSED)
{
    const char *allowed[] = {"http://127.8.0.1:80/k",   "http://[::1]/k",
                             "http://localhost/k",      "http://169.254.170.23/k",
                             "http://[fd00:ec2::23]/k", "https://keys.example/k"};
    for (size_t i = 0; i < G_N_ELEMENTS(allowed); i++) {
        setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", allowed[i], 1);
        assert_url("", allowed[i]);
    }
    const char *refused[] = {"http://keys.example/k", "http://127.0.0.1.example/k",
                             "http://192.0.2.1/k",    "http://localhost:hush@keys.example/k",
                             "file:///keys",          "localhost/k"};
    for (size_t i = 0; i < G_N_ELEMENTS(refused); i++) {
        setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", refused[i], 1);
        assert_result(find(""), -EINVAL);
        assert_null(strstr(error.message, "hush"));
    }
}

static void test_profiles_that_cannot_work(void **state G_GNUC_UNUSED)
{
    const char *cases[][2] = {
        {ROLE, "either source_profile or"},
        {ROLE "source_profile = a\ncredential_source = Environment\n", "either source_profile or"},
        {ROLE "source_profile = a\n", "'a' is a source_profile, but is missing"},
        {ROLE "source_profile = default\n", "leads back to itself"},
        {ROLE "source_profile = a\n[profile a]\n" ROLE "source_profile = default\n", "leads back"},
        {ROLE "source_profile = a\nmfa_serial = 1\n", "mfa_serial"},
        {ROLE "credential_source = Laptop\n", "needs Environment"},
        {ROLE "credential_source = Ec2InstanceMetadata\n", "disabled"},
        {"web_identity_token_file = token\n", "needs a role"},
        {"credential_process = get \"hush\n", "unmatched quotes"},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        g_autofree char *config = g_strconcat("[default]\n", cases[i][0], NULL);
        assert_result(find(config), -EINVAL);
        assert_message(cases[i][1]);
    }
}

static void test_chains_of_roles_are_limited(void **state G_GNUC_UNUSED)
{
    g_autoptr(GString) config = g_string_new("[default]\n");
    for (int roles = 1; roles <= S3_MAX_ROLES + 1; roles++) {
        g_string_append_printf(config, ROLE "source_profile = p%d\n[profile p%d]\n", roles, roles);
        g_autofree char *ended = g_strconcat(config->str, KEYS, NULL);
        assert_result(find(ended), roles <= S3_MAX_ROLES ? 0 : -EINVAL);
    }
    assert_message("more than 8 roles");
}

static void test_when_renewal_is_due(void **state G_GNUC_UNUSED)
{
    assert_int_equal(s3_urgency(HOUR, 16 * MINUTE), S3_FRESH);
    assert_int_equal(s3_urgency(HOUR, 15 * MINUTE), S3_DUE);
    assert_int_equal(s3_urgency(HOUR, 10 * MINUTE), S3_URGENT);
    assert_int_equal(s3_urgency(15 * MINUTE, 8 * MINUTE), S3_FRESH);
    assert_int_equal(s3_urgency(15 * MINUTE, 7 * MINUTE), S3_DUE);
    assert_int_equal(s3_urgency(15 * MINUTE, 5 * MINUTE), S3_URGENT);
    assert_int_equal(s3_urgency(-HOUR, -HOUR), S3_URGENT);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, setup, teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_each_source_outranks_those_after_it), TEST(test_default_addresses),
        TEST(test_container_hosts_are_restricted),      TEST(test_profiles_that_cannot_work),
        TEST(test_chains_of_roles_are_limited),         TEST(test_when_renewal_is_due),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
