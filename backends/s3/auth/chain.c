#include "backends/s3/auth/chain.h"

#include <arpa/inet.h>
#include <errno.h>

#include "backends/s3/settings.h"
#include "base/text.h"

#define CONTAINER_HOST "169.254.170.2"

/* The state of a search for credentials in one profile. */
struct search {
    const struct s3_profile_source *where;
    const struct s3_profile *profile;
    const struct search *child; /* of the profile that named this one as its source_profile */
    const char *region;
    struct s3_source *found; /* may be half made after a failure */
    struct error *error;
};

/* Sets `found`, or fails, or does neither to let the next one try. */
typedef int finder(struct search *search);

static int search_profile(struct search request, struct s3_source **source);

void s3_source_free(struct s3_source *source)
{
    if (!source)
        return;
    char *strings[] = {source->origin,   source->token,        source->token_file,
                       source->role_arn, source->session_name, source->external_id,
                       source->duration, source->otherwise};
    for (size_t i = 0; i < G_N_ELEMENTS(strings); i++)
        g_free(strings[i]);
    g_clear_pointer(&source->keys, s3_credentials_unref);
    g_clear_pointer(&source->url, g_uri_unref);
    g_strfreev(source->command);
    s3_source_free(source->parent);
    g_free(source);
}

static G_GNUC_PRINTF(3, 4) struct s3_source *begin(struct search *search, enum s3_source_kind kind,
                                                   const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    g_autofree char *origin = g_strdup_vprintf(format, arguments);
    va_end(arguments);
    search->found = g_new(struct s3_source, 1);
    *search->found = (struct s3_source){kind, .origin = text_printable(origin)};
    return search->found;
}

static const char *setting(const struct search *search, const char *name)
{
    return s3_profile_get(search->profile, name);
}

/* The variable is ignored if --profile was given, and while searching a source_profile. */
static const char *variable_or_setting(const struct search *search, const char *variable,
                                       const char *name)
{
    bool applies = !search->where->by_option && !search->child;
    return (applies ? s3_variable(variable) : NULL) ?: setting(search, name);
}

static int bad_profile(const struct search *search, const char *fault)
{
    g_autofree char *name = text_printable(search->where->name);
    return error_set(search->error, -EINVAL, "profile '%s' %s", name, fault);
}

/* The text is not quoted, in case it holds a secret. */
static int set_url(struct search *search, const char *text, const char *what)
{
    search->found->url = s3_parse_url(text);
    if (!search->found->url)
        return error_set(search->error, -EINVAL,
                         "%s is not a URL: write https://HOST[:PORT] or http://HOST[:PORT]", what);
    return 0;
}

static int take_keys(struct search *search, const char *origin, struct s3_keys keys)
{
    if (!keys.key_id && !keys.secret)
        return 0;
    struct s3_source *source = begin(search, S3_SOURCE_KEYS, "%s", origin);
    return s3_credentials_new(&keys, source->origin, &source->keys, search->error);
}

static int from_variables(struct search *search)
{
    return take_keys(search, "the environment",
                     (struct s3_keys){s3_variable("AWS_ACCESS_KEY_ID"),
                                      s3_variable("AWS_SECRET_ACCESS_KEY"),
                                      .token = s3_variable("AWS_SESSION_TOKEN")});
}

static int from_environment(struct search *search)
{
    return search->where->by_option || search->child ? 0 : from_variables(search);
}

static int from_file(struct search *search, GHashTable *settings, const char *path)
{
    g_autofree char *origin = g_strdup_printf("profile '%s' of %s", search->where->name, path);
    return take_keys(search, origin,
                     (struct s3_keys){g_hash_table_lookup(settings, "aws_access_key_id"),
                                      g_hash_table_lookup(settings, "aws_secret_access_key"),
                                      .token = g_hash_table_lookup(settings, "aws_session_token")});
}

static int from_credentials_file(struct search *search)
{
    return from_file(search, search->profile->credentials, search->where->credentials_path);
}

static int from_config_file(struct search *search)
{
    return from_file(search, search->profile->config, search->where->config_path);
}

/* Fail rather than try later sources, which would use a different identity from the one that the
 * AWS tools use. */
static int from_sso(struct search *search)
{
    if (!setting(search, "sso_session") && !setting(search, "sso_start_url"))
        return 0;
    return error_set(
        search->error, -EACCES,
        "SSO profiles are not supported: use another profile, with `credential_process "
        "= aws configure export-credentials --profile SSO_PROFILE`");
}

static int from_process(struct search *search)
{
    const char *line = setting(search, "credential_process");
    if (!line)
        return 0;
    struct s3_source *source = begin(search, S3_SOURCE_PROCESS,
                                     "the credential_process of profile '%s'", search->where->name);
    if (!g_shell_parse_argv(line, NULL, &source->command, NULL))
        return bad_profile(search, "has a credential_process with unmatched quotes: correct it");
    g_autofree char *program = source->command[0];
    source->command[0] =
        strchr(program, '/') ? s3_profile_path(search->where, program) : g_strdup(program);
    return 0;
}

/* Without TLS, the token and the keys must not leave the machine. */
static bool is_container_host(const char *host)
{
    static const char *const known[] = {
        "localhost", "::1", CONTAINER_HOST, "169.254.170.23", "fd00:ec2::23", NULL,
    };
    g_autofree char *lower = g_ascii_strdown(host, -1);
    struct in_addr address;
    return g_strv_contains(known, lower) || (inet_pton(AF_INET, host, &address) == 1 &&
                                             ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET);
}

static int from_container(struct search *search)
{
    const char *relative = s3_variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    const char *full = s3_variable("AWS_CONTAINER_CREDENTIALS_FULL_URI");
    if (!relative && !full)
        return 0;
    if (relative && *relative != '/')
        return error_set(search->error, -EINVAL,
                         "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI must start with '/'");
    struct s3_source *source =
        begin(search, S3_SOURCE_CONTAINER, "the container's credential service");
    const char *token_file = s3_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
    source->token_file = token_file ? s3_profile_path(search->where, token_file) : NULL;
    source->token = g_strdup(s3_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN"));

    g_autofree char *url =
        relative ? g_strconcat("http://" CONTAINER_HOST, relative, NULL) : g_strdup(full);
    int rc = set_url(search, url, "the container's credentials URI");
    if (rc == 0 && g_str_equal(g_uri_get_scheme(source->url), "http") &&
        !is_container_host(g_uri_get_host(source->url)))
        return error_set(
            search->error, -EINVAL,
            "AWS_CONTAINER_CREDENTIALS_FULL_URI must use https://, or name loopback or "
            "the ECS or EKS agent");
    return rc;
}

static int from_instance(struct search *search)
{
    g_autofree char *disabled = g_strdup(s3_variable("AWS_EC2_METADATA_DISABLED") ?: "");
    if (g_ascii_strcasecmp(g_strstrip(disabled), "true") == 0)
        return 0;
    const char *endpoint = s3_variable("AWS_EC2_METADATA_SERVICE_ENDPOINT")
                               ?: setting(search, "ec2_metadata_service_endpoint");
    const char *mode = s3_variable("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE")
                           ?: setting(search, "ec2_metadata_service_endpoint_mode");
    bool ipv6 = mode && g_ascii_strcasecmp(mode, "ipv6") == 0;
    begin(search, S3_SOURCE_INSTANCE, "the instance metadata service")->guessed = !endpoint;
    return set_url(search,
                   endpoint
                       ?: ipv6 ? "http://[fd00:ec2::254]"
                               : "http://169.254.169.254",
                   "AWS_EC2_METADATA_SERVICE_ENDPOINT");
}

static int begin_role(struct search *search, enum s3_source_kind kind, const char *arn,
                      const char *session_name)
{
    struct s3_source *source = begin(search, kind, "the role %s", arn);
    source->role_arn = g_strstrip(g_strdup(arn));
    source->session_name = g_strdup(session_name ?: "ckptfs");
    source->duration = g_strdup(setting(search, "duration_seconds"));

    const struct search *top = search;
    while (top->child)
        top = top->child;
    const char *chosen = s3_variable("AWS_ENDPOINT_URL_STS") ?: s3_variable("AWS_ENDPOINT_URL");
    chosen = chosen ?: g_hash_table_lookup(top->profile->services, "sts.endpoint_url");
    struct aws_variant variant;
    int rc = aws_read_variant(top->profile, &variant, search->error);
    if (rc < 0)
        return rc;
    g_autofree char *host = aws_host("sts", search->region, variant);
    g_autofree char *usual = g_strconcat("https://", host, NULL);
    return set_url(search, chosen ?: setting(top, "endpoint_url") ?: usual, "the STS endpoint");
}

static int from_web_identity(struct search *search)
{
    const char *file =
        variable_or_setting(search, "AWS_WEB_IDENTITY_TOKEN_FILE", "web_identity_token_file");
    const char *arn = variable_or_setting(search, "AWS_ROLE_ARN", "role_arn");
    if (!file)
        return 0;
    if (!arn)
        return error_set(search->error, -EINVAL,
                         "a web identity token needs a role: set AWS_ROLE_ARN or role_arn");
    int rc = begin_role(search, S3_SOURCE_WEB_IDENTITY, arn,
                        variable_or_setting(search, "AWS_ROLE_SESSION_NAME", "role_session_name"));
    search->found->token_file = s3_profile_path(search->where, file);
    return rc;
}

static int find_named_parent(struct search *search, const char *name)
{
    finder *find = g_ascii_strcasecmp(name, "Environment") == 0           ? from_variables
                   : g_ascii_strcasecmp(name, "EcsContainer") == 0        ? from_container
                   : g_ascii_strcasecmp(name, "Ec2InstanceMetadata") == 0 ? from_instance
                                                                          : NULL;
    if (!find)
        return bad_profile(search, "needs Environment, EcsContainer or Ec2InstanceMetadata as its "
                                   "credential_source");
    struct search parent = *search;
    parent.found = NULL;
    int rc = find(&parent);
    search->found->parent = parent.found;
    if (rc == 0 && !parent.found)
        return bad_profile(search,
                           "has a credential_source that is not set up here, or is disabled");
    return rc;
}

static int find_parent_profile(struct search *search, const char *name)
{
    struct s3_profile_source where = *search->where;
    where.name = (char *)name;
    where.by_option = where.by_variable = false;
    return search_profile(
        (struct search){&where, .child = search, .region = search->region, .error = search->error},
        &search->found->parent);
}

static int check_depth(const struct search *search)
{
    unsigned roles = 1;
    for (const struct search *child = search->child; child; child = child->child, roles++)
        if (g_str_equal(child->where->name, search->where->name))
            return bad_profile(search, "leads back to itself through source_profile: end the chain "
                                       "at a profile with credentials");
    if (roles > S3_MAX_ROLES)
        return bad_profile(
            search, "makes a chain of more than " G_STRINGIFY(S3_MAX_ROLES) " roles: shorten it");
    return 0;
}

static int from_role(struct search *search)
{
    const char *arn = setting(search, "role_arn");
    /* In a source_profile, keys take precedence over role_arn, so a profile may be its own
     * source. */
    if (!arn || setting(search, "web_identity_token_file") ||
        (search->child && setting(search, "aws_access_key_id")))
        return 0;
    const char *profile = setting(search, "source_profile");
    const char *named = setting(search, "credential_source");
    if (!profile == !named)
        return bad_profile(search,
                           "has role_arn, so it needs either source_profile or credential_source");
    if (setting(search, "mfa_serial"))
        return bad_profile(search, "has mfa_serial, but a mount cannot ask for a code: use "
                                   "credential_process");
    int rc = check_depth(search)
                 ?: begin_role(search, S3_SOURCE_ROLE, arn, setting(search, "role_session_name"));
    if (rc < 0)
        return rc;
    search->found->external_id = g_strdup(setting(search, "external_id"));
    return profile ? find_parent_profile(search, profile) : find_named_parent(search, named);
}

static int from_machine(struct search *search)
{
    if (search->child)
        return bad_profile(search, "is a source_profile, but is missing or has no credentials");
    int rc = from_container(search);
    if (rc < 0 || search->found)
        return rc;

    const struct s3_profile_source *where = search->where;
    g_autofree char *advice = g_strdup_printf(
        "no S3 credentials: %sput aws_access_key_id and aws_secret_access_key under [%s] in %s",
        where->by_option ? "" : "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or ", where->name,
        where->credentials_path);
    g_autofree char *shown = text_printable(advice);
    rc = from_instance(search);
    if (!search->found)
        return error_set(search->error, -EACCES, "%s", shown);
    search->found->otherwise = g_steal_pointer(&shown);
    return rc;
}

static finder *const chain[] = {
    from_environment,      from_role,    from_web_identity, from_sso,
    from_credentials_file, from_process, from_config_file,  from_machine,
};

static int search_profile(struct search request, struct s3_source **source)
{
    auto_profile struct s3_profile profile = {0};
    request.profile = &profile;
    int rc = s3_profile_read(request.where, &profile, request.error);
    for (size_t i = 0; i < G_N_ELEMENTS(chain) && rc == 0 && !request.found; i++)
        rc = chain[i](&request);
    if (rc < 0)
        s3_source_free(request.found);
    else
        *source = request.found;
    return rc;
}

int s3_source_find(const struct s3_profile_source *where, const char *region,
                   struct s3_source **source, struct error *error)
{
    return search_profile((struct search){where, .region = region, .error = error}, source);
}
