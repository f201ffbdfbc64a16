#include "backends/s3/settings.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "backends/s3/s3.h"
#include "backends/s3/sign.h"
#include "base/path.h"
#include "base/text.h"

#define HOST_LABEL G_CSET_a_2_z G_CSET_DIGITS "-"
#define MAX_BUCKET 255

static bool made_of(const char *text, const char *characters)
{
    return *text && !text[strspn(text, characters)];
}

bool s3_is_region(const char *text)
{
    return text && made_of(text, HOST_LABEL G_CSET_A_2_Z "_") && strlen(text) < S3_REGION_SIZE;
}

static int read_location(const char *location, struct s3_settings *settings, struct error *error)
{
    const char *bucket = location + strlen(S3_SCHEME);
    size_t length = strcspn(bucket, "/");
    settings->bucket = g_strndup(bucket, length);
    /* Not quoted, in case it holds a secret. */
    if (!made_of(settings->bucket, HOST_LABEL G_CSET_A_2_Z "._") || !g_ascii_isalnum(*bucket) ||
        length > MAX_BUCKET)
        return error_set(error, -EINVAL,
                         "the archive must be s3://BUCKET/PREFIX, with only letters, digits, dots "
                         "and hyphens in BUCKET; name a server with --endpoint");

    if (g_str_has_suffix(settings->bucket, "--x-s3") ||
        g_str_has_suffix(settings->bucket, "--xa-s3"))
        return error_set(error, -EINVAL,
                         "%s is a directory bucket of S3 Express One Zone, which ckptfs does not "
                         "support; use a general purpose bucket",
                         settings->bucket);

    g_autofree char *prefix = g_strdup(bucket + length);
    g_auto(GStrv) names = g_strsplit(prefix, "/", -1);
    g_autoptr(GString) joined = g_string_new("");
    for (char **name = names; *name; name++)
        if (**name)
            g_string_append_printf(joined, "%s%s", joined->len ? "/" : "", *name);
    settings->prefix = g_strdup(joined->str);
    if (joined->len > S3_MAX_PREFIX)
        return error_set(error, -EINVAL, "the archive's prefix has %zu bytes: shorten it to %d",
                         joined->len, S3_MAX_PREFIX);
    if (joined->len && !(path_is_plain(joined->str) && g_utf8_validate(joined->str, -1, NULL)))
        return error_set(error, -EINVAL,
                         "the archive's prefix must be UTF-8, without '.' or '..' as a part");
    return 0;
}

static int read_region(const struct store_config *config, const struct s3_profile *profile,
                       struct s3_settings *settings, struct error *error)
{
    const char *region = config->region ?: s3_variable("AWS_REGION") ?: s3_variable("AWS_DEFAULT_REGION")
                         ?: s3_profile_get(profile, "region") ?: "us-east-1";
    g_autofree char *trimmed = g_strstrip(g_strdup(region));
    if (!s3_is_region(trimmed)) {
        g_autofree char *shown = text_printable(region);
        return error_set(error, -EINVAL, "'%s' is not a region: give one such as us-east-1", shown);
    }
    /* AWS's regions are all lower case. Other servers compare the name exactly, so keep its
     * case. */
    g_autofree char *lower = g_ascii_strdown(trimmed, -1);
    g_strlcpy(settings->region, settings->host ? trimmed : lower, sizeof settings->region);
    return 0;
}

static const char *find_endpoint(const struct store_config *config,
                                 const struct s3_profile *profile)
{
    const char *choices[] = {
        config->endpoint,
        s3_variable("AWS_ENDPOINT_URL_S3"),
        s3_variable("AWS_ENDPOINT_URL"),
        g_hash_table_lookup(profile->services, "s3.endpoint_url"),
        s3_profile_get(profile, "s3.endpoint_url"),
        s3_profile_get(profile, "endpoint_url"),
    };
    for (size_t i = 0; i < G_N_ELEMENTS(choices); i++)
        if (choices[i])
            return choices[i];
    return NULL;
}

GUri *s3_parse_url(const char *text)
{
    g_autofree char *trimmed = g_strstrip(g_strdup(text));
    g_autoptr(GUri) url = g_uri_parse(trimmed, G_URI_FLAGS_ENCODED, NULL);
    const char *scheme = url ? g_uri_get_scheme(url) : "";
    bool valid = (g_str_equal(scheme, "https") || g_str_equal(scheme, "http")) &&
                 made_of(g_uri_get_host(url) ?: "", HOST_LABEL G_CSET_A_2_Z "._:") &&
                 !g_uri_get_userinfo(url) && !g_uri_get_fragment(url);
    return valid ? g_steal_pointer(&url) : NULL;
}

static bool uses_tls(GUri *url)
{
    return g_str_equal(g_uri_get_scheme(url), "https");
}

char *s3_url_authority(GUri *url)
{
    const char *host = g_uri_get_host(url);
    GString *authority = g_string_new("");
    g_string_printf(authority, strchr(host, ':') ? "[%s]" : "%s", host);
    int port = g_uri_get_port(url);
    if (port >= 0 && port != (uses_tls(url) ? 443 : 80))
        g_string_append_printf(authority, ":%d", port);
    return g_string_free(g_string_ascii_down(authority), FALSE);
}

static int read_endpoint(const char *endpoint, struct s3_settings *settings, struct error *error)
{
    settings->tls = true;
    if (!endpoint)
        return 0;
    if (strchr(endpoint, '@'))
        return error_set(error, -EINVAL,
                         "the endpoint holds a user name: give keys in AWS_ACCESS_KEY_ID and "
                         "AWS_SECRET_ACCESS_KEY instead");

    g_autoptr(GUri) url = s3_parse_url(endpoint);
    g_autofree char *path = url ? g_uri_unescape_string(g_uri_get_path(url), NULL) : NULL;
    if (!path || g_uri_get_query(url)) {
        g_autofree char *shown = text_printable(endpoint);
        return error_set(
            error, -EINVAL,
            "the endpoint '%s' is not a URL: write https://HOST[:PORT] or http://HOST[:PORT]",
            shown);
    }

    settings->tls = uses_tls(url);
    settings->host = s3_url_authority(url);
    settings->base_path = s3_encode_path(path);
    while (g_str_has_suffix(settings->base_path, "/"))
        *strrchr(settings->base_path, '/') = '\0';
    return 0;
}

static int read_ca_bundle(const struct s3_profile *profile, struct s3_settings *settings,
                          struct error *error)
{
    const char *path = s3_variable("AWS_CA_BUNDLE") ?: s3_profile_get(profile, "ca_bundle");
    if (!path)
        return 0;
    settings->ca_bundle = s3_expand_path(path);
    g_autofree char *shown = text_printable(settings->ca_bundle);
    if (settings->tls && access(settings->ca_bundle, R_OK) < 0)
        return error_set(error, -EINVAL,
                         "cannot read the certificates in %s: %s; correct AWS_CA_BUNDLE", shown,
                         g_strerror(errno));
    return 0;
}

static int read_tags(char **tags, struct s3_settings *settings, struct error *error)
{
    settings->tags = g_new0(char *, (tags ? g_strv_length(tags) : 0) + 1);
    int rc = 0;
    for (size_t i = 0; rc == 0 && tags && tags[i]; i++) {
        rc = store_check_tag(tags[i], settings->tags, error);
        settings->tags[i] = g_strdup(tags[i]);
    }
    return rc;
}

static int read_addressing(const struct store_config *config, const struct s3_profile *profile,
                           struct s3_settings *settings, struct error *error)
{
    const char *style = config->addressing ?: s3_variable("CKPTFS_ADDRESSING_STYLE") ?: s3_profile_get(profile, "s3.addressing_style") ?: "auto";
    bool is_virtual = g_ascii_strcasecmp(style, "virtual") == 0;
    bool is_auto = g_ascii_strcasecmp(style, "auto") == 0;
    if (!is_virtual && !is_auto && g_ascii_strcasecmp(style, "path") != 0)
        return error_set(error, -EINVAL,
                         "CKPTFS_ADDRESSING_STYLE, or the profile's addressing_style, must be "
                         "auto, path or virtual");
    /* The bucket cannot go in the host name if it has dots, which a wildcard certificate does not
     * cover, or if the host is an IP address. */
    const char *host = settings->host;
    bool is_address = host && (*host == '[' || made_of(host, G_CSET_DIGITS ".:"));
    settings->bucket_in_host =
        (is_virtual || (is_auto && !host)) && !is_address && made_of(settings->bucket, HOST_LABEL);
    return 0;
}

static int read_encryption(const struct store_config *config, struct s3_settings *settings,
                           struct error *error)
{
    if (*config->kms_key && config->encryption == STORE_SSE_S3)
        return error_set(error, -EINVAL, "--sse-kms-key goes with --sse kms, not --sse s3");
    if (*config->kms_key)
        settings->kms_key = g_strdup(config->kms_key);
    if (settings->kms_key || config->encryption == STORE_SSE_KMS)
        settings->encryption = "aws:kms";
    else if (config->encryption == STORE_SSE_S3)
        settings->encryption = "AES256";
    return 0;
}

int s3_settings_read(const struct store_config *config, const struct s3_profile *profile,
                     struct s3_settings *settings, struct error *error)
{
    *settings = (struct s3_settings){0};
    int rc = read_location(config->location, settings, error);
    if (rc == 0)
        rc = read_endpoint(find_endpoint(config, profile), settings, error);
    if (rc == 0)
        rc = read_region(config, profile, settings, error);
    if (rc == 0)
        rc = read_ca_bundle(profile, settings, error);
    if (rc == 0)
        rc = read_addressing(config, profile, settings, error);
    if (rc == 0)
        rc = aws_read_variant(profile, &settings->variant, error);
    if (rc == 0)
        rc = read_encryption(config, settings, error);
    return rc < 0 ? rc : read_tags(config->tags, settings, error);
}

void s3_settings_clear(struct s3_settings *settings)
{
    g_free(settings->bucket);
    g_free(settings->prefix);
    g_free(settings->host);
    g_free(settings->base_path);
    g_free(settings->ca_bundle);
    g_strfreev(settings->tags);
    g_free(settings->kms_key);
    *settings = (struct s3_settings){0};
}

char *s3_settings_host(const struct s3_settings *settings, const char *region)
{
    g_autofree char *aws = aws_host("s3", region, settings->variant);
    const char *host = settings->host ?: aws;
    return settings->bucket_in_host ? g_strjoin(".", settings->bucket, host, NULL) : g_strdup(host);
}

char *s3_settings_path(const struct s3_settings *settings, const char *full_key)
{
    g_autofree char *path =
        path_join(settings->bucket_in_host ? "" : settings->bucket, full_key ?: "");
    g_autofree char *encoded = s3_encode_path(path);
    return g_strconcat(settings->base_path ?: "", "/", encoded, NULL);
}
