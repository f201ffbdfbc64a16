/* The services that issue credentials over HTTP: STS, a container's agent and instance metadata. */
#include <fcntl.h>
#include <stdlib.h>

#include "backends/s3/auth/chain.h"
#include "backends/s3/settings.h"
#include "backends/s3/sign.h"
#include "base/clock.h"
#include "base/crc32c.h"
#include "base/scope.h"
#include "base/text.h"
#include "base/xml.h"

#define STS_PATIENCE (10 * SECOND)
#define METADATA_PATIENCE (2 * SECOND)
#define TOLERATED_SKEW (5 * MINUTE)
#define ROLES_PATH "/latest/meta-data/iam/security-credentials/"
#define FORM_TYPE "application/x-www-form-urlencoded"

struct call {
    const struct s3_source *source;
    const struct s3_asker *asker;
    GPtrArray *headers;
    GString *answer; /* whatever the status */
    struct http_exchange exchange;
};

static void call_clear(struct call *call)
{
    g_ptr_array_unref(call->headers);
    g_string_free(call->answer, TRUE);
    http_exchange_clear(&call->exchange);
}

static void add_header(struct call *call, const char *name, const char *value)
{
    g_ptr_array_add(call->headers, g_strjoin(": ", name, value, NULL));
}

static int receive(struct http_exchange *exchange, const char *data, size_t length)
{
    GString *answer = exchange->context;
    if (answer->len + length > S3_MAX_ANSWER)
        return -EFBIG;
    g_string_append_len(answer, data, (gssize)length);
    return 0;
}

static bool is_sts(const struct s3_source *source)
{
    return source->role_arn != NULL;
}

/* 0 if a whole reply came, of any status. `suffix` goes after the source's URL. */
static int perform(struct call *call, const char *method, const char *suffix, const char *form,
                   struct error *error)
{
    const struct s3_source *source = call->source;
    g_autofree char *base = g_uri_to_string(source->url);
    g_autofree char *url =
        g_strconcat(base, suffix + (*suffix && g_str_has_suffix(base, "/")), NULL);
    size_t length = form ? strlen(form) : 0;
    struct store_body body = {form, .length = length,
                              .crc32c = length ? crc32c_extend(0, form, length) : 0};
    struct http_exchange *exchange = &call->exchange;
    http_exchange_clear(exchange);
    g_string_truncate(call->answer, 0);
    *exchange = (struct http_exchange){
        .method = method,
        .url = url,
        .header_lines = call->headers,
        .body = form ? &body : NULL,
        .pace = call->asker->pace,
        .receiver = receive,
        .context = call->answer,
        .stall_limit = MIN(call->asker->timeout, is_sts(source) ? STS_PATIENCE : METADATA_PATIENCE),
        .direct = !is_sts(source),
    };
    http_perform(call->asker->pool, exchange);
    g_ptr_array_set_size(call->headers, 0);
    g_string_append(call->answer, exchange->error_page->str);

    if (exchange->local_failure == -ECANCELED)
        return error_set(error, -ECANCELED, "cancelled");
    if (exchange->local_failure < 0)
        return error_set(error, -EACCES, "%s gave more than 64 KiB", source->origin);
    if (exchange->result == CURLE_OK)
        return 0;
    bool untrusted = exchange->result == CURLE_PEER_FAILED_VERIFICATION ||
                     exchange->result == CURLE_SSL_CACERT_BADFILE;
    g_autofree char *host = s3_url_authority(source->url);
    return error_set(error, untrusted ? -EINVAL : -EAGAIN, "cannot reach %s%s at %s (%s)%s",
                     is_sts(source) ? "STS for " : "", source->origin, host,
                     curl_easy_strerror(exchange->result),
                     untrusted ? ": check AWS_CA_BUNDLE" : "");
}

static bool is_busy(int status)
{
    return status >= 500 || status == 408 || status == 429;
}

static int fetch(struct call *call, const char *method, const char *suffix, struct error *error)
{
    int rc = perform(call, method, suffix, g_str_equal(method, "PUT") ? "" : NULL, error);
    int status = call->exchange.status;
    if (rc < 0 || status == 200)
        return rc;
    return error_set(error, is_busy(status) ? -EAGAIN : -EACCES, "%s answers HTTP %d",
                     call->source->origin, status);
}

static bool is_one_line(const char *text)
{
    return *text && !strpbrk(text, "\r\n");
}

/* Read for each request, since whoever wrote it replaces it before it expires. */
static int read_token(const char *path, char **token, struct error *error)
{
    g_autofree char *shown = text_printable(path);
    g_autofree char *text = g_malloc0(S3_MAX_ANSWER + 2);
    auto_close int fd = or_errno(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    int length = fd < 0 ? fd : or_errno(read(fd, text, S3_MAX_ANSWER + 1));
    if (length < 0)
        return error_set(error, -EACCES, "cannot read the token in %s: %s", shown,
                         g_strerror(-length));
    char *start = g_strstrip(text + text_bom_length(text, (size_t)length));
    if (length > S3_MAX_ANSWER || !is_one_line(start))
        return error_set(error, -EACCES, "%s must hold a token: one line, under 64 KiB", shown);
    *token = g_strdup(start);
    return 0;
}

static int ask_container(struct call *call, struct s3_credentials **credentials,
                         struct error *error)
{
    const struct s3_source *source = call->source;
    g_autofree char *token = NULL;
    int rc = source->token_file ? read_token(source->token_file, &token, error) : 0;
    if (rc < 0)
        return rc;
    if (!token && source->token)
        token = g_strstrip(g_strdup(source->token));
    if (token && !is_one_line(token))
        return error_set(error, -EINVAL, "AWS_CONTAINER_AUTHORIZATION_TOKEN must be one line");
    if (token)
        add_header(call, "authorization", token);
    return fetch(call, "GET", "", error)
               ?: s3_credentials_parse(call->answer, false, source->origin, credentials, error);
}

static int fetch_line(struct call *call, const char *method, const char *path, char **line,
                      struct error *error)
{
    int rc = fetch(call, method, path, error);
    if (rc < 0)
        return rc;
    *line = g_strstrip(g_strdup(call->answer->str));
    return is_one_line(*line) ? 0
                              : error_set(error, -EACCES, "%s does not answer as IMDSv2 does",
                                          call->source->origin);
}

static int ask_instance(struct call *call, struct s3_credentials **credentials, struct error *error)
{
    g_autofree char *token = NULL;
    g_autofree char *role = NULL;
    add_header(call, "x-aws-ec2-metadata-token-ttl-seconds", "21600");
    int rc = fetch_line(call, "PUT", "/latest/api/token", &token, error);
    if (rc < 0 && call->exchange.result == CURLE_OPERATION_TIMEDOUT)
        return error_prefix(
            error, rc,
            "in a container on EC2, raise the instance's metadata hop limit to 2, or "
            "use the host's network");
    if (rc < 0)
        return rc;
    add_header(call, "x-aws-ec2-metadata-token", token);
    rc = fetch_line(call, "GET", ROLES_PATH, &role, error);
    if (rc < 0)
        return call->exchange.status == 404 ? error_set(error, rc, "this instance has no role")
                                            : rc;

    g_autofree char *name = g_uri_escape_string(role, "+=,@", FALSE);
    g_autofree char *path = g_strconcat(ROLES_PATH, name, NULL);
    add_header(call, "x-aws-ec2-metadata-token", token);
    return fetch(call, "GET", path, error)
               ?: s3_credentials_parse(call->answer, false, call->source->origin, credentials,
                                       error);
}

static int ask_last_resort(struct call *call, struct s3_credentials **credentials,
                           struct error *error)
{
    const struct s3_source *source = call->source;
    struct error reason;
    int rc = ask_instance(call, credentials, &reason);
    if (rc == 0)
        return 0;
    bool absent = rc == -EAGAIN && source->guessed && call->exchange.status == 0;
    if (source->otherwise && (rc == -EACCES || absent))
        return error_set(error, -EACCES, "%s (%s)", source->otherwise, reason.message);
    return error_set(error, rc, "%s", reason.message);
}

static void sign_form(struct call *call, const char *form, const struct s3_credentials *signer)
{
    g_autofree char *host = s3_url_authority(call->source->url);
    g_autofree char *timestamp = s3_timestamp(clock_wall() + *call->asker->clock_offset);
    g_autofree char *hash = s3_hash(form, strlen(form));
    const char *path = g_uri_get_path(call->source->url);
    auto_fields struct s3_fields headers = {0};
    s3_fields_add(&headers, "host", host);
    s3_fields_add(&headers, "x-amz-date", timestamp);
    s3_fields_add(&headers, "x-amz-security-token", signer->token);
    g_autofree char *authorization = s3_sign(&(struct s3_signing){
        .method = "POST",
        .path = *path ? path : "/",
        .query = "",
        .headers = &headers,
        .payload_hash = hash,
        .timestamp = timestamp,
        .region = call->asker->region,
        .service = "sts",
        .key_id = signer->key_id,
        .secret = signer->secret,
    });
    add_header(call, "authorization", authorization);
    for (unsigned i = 0; i < headers.count; i++)
        add_header(call, headers.items[i].name, headers.items[i].value);
}

/* STS has no error code for a wrong clock, so the reply's date must tell. */
static bool adopt_clock(const struct call *call)
{
    int64_t offset;
    if (!http_clock_offset(&call->exchange, &offset) ||
        llabs(offset - *call->asker->clock_offset) < TOLERATED_SKEW)
        return false;
    *call->asker->clock_offset = offset;
    return true;
}

static int judge_sts_failure(const struct call *call, const struct xml *reply, const char *token,
                             struct error *error)
{
    const struct xml *failure = xml_child(reply, "Error") ?: reply;
    const char *code = xml_text(failure, "Code");
    int status = call->exchange.status;
    bool may_pass =
        is_busy(status) || status == 200 || adopt_clock(call) || aws_error_may_pass(code);
    int rc = may_pass ? -EAGAIN : -EACCES;
    if (!code)
        return error_set(error, rc,
                         "cannot assume %s: HTTP %d, and not an answer of STS; check "
                         "AWS_ENDPOINT_URL_STS",
                         call->source->origin, status);
    g_autoptr(GString) text = g_string_new("");
    g_string_printf(text, "%s (%s)", code, xml_text(failure, "Message") ?: "no reason given");
    if (token)
        g_string_replace(text, token, "TOKEN", 0);
    g_autofree char *shown = text_printable(text->str);
    return error_set(error, rc, "cannot assume %s: STS answers %.400s", call->source->origin,
                     shown);
}

static int ask_sts(struct call *call, struct s3_credentials **credentials, struct error *error)
{
    const struct s3_source *source = call->source;
    g_autoptr(S3Credentials) signer = NULL;
    g_autofree char *token = NULL;
    int rc = source->parent ? s3_source_ask(source->parent, call->asker, &signer, error)
                            : read_token(source->token_file, &token, error);
    if (rc < 0)
        return rc;

    const char *action = signer ? "AssumeRole" : "AssumeRoleWithWebIdentity";
    auto_fields struct s3_fields fields = {0};
    s3_fields_add(&fields, "Action", action);
    s3_fields_add(&fields, "Version", "2011-06-15");
    s3_fields_add(&fields, "RoleArn", source->role_arn);
    s3_fields_add(&fields, "RoleSessionName", source->session_name);
    s3_fields_add(&fields, "ExternalId", source->external_id);
    s3_fields_add(&fields, "DurationSeconds", source->duration);
    s3_fields_add(&fields, "WebIdentityToken", token);
    g_autofree char *form = s3_encode_query(&fields);
    add_header(call, "content-type", FORM_TYPE);
    if (signer)
        sign_form(call, form, signer);
    rc = perform(call, "POST", "", form, error);
    if (rc < 0)
        return rc;

    g_autoptr(Xml) reply = xml_parse(call->answer->str, call->answer->len);
    g_autofree char *result = g_strconcat(action, "Result", NULL);
    const struct xml *found = xml_child(xml_child(reply, result), "Credentials");
    if (call->exchange.status != 200 || !found)
        return judge_sts_failure(call, reply, signer ? signer->token : token, error);
    struct s3_keys keys = {xml_text(found, "AccessKeyId"), xml_text(found, "SecretAccessKey"),
                           xml_text(found, "SessionToken"), xml_text(found, "Expiration"), true};
    return s3_credentials_new(&keys, source->origin, credentials, error);
}

int s3_source_ask(const struct s3_source *source, const struct s3_asker *asker,
                  struct s3_credentials **credentials, struct error *error)
{
    __attribute__((cleanup(call_clear))) struct call call = {
        source, asker, g_ptr_array_new_with_free_func(g_free), .answer = g_string_new("")};
    switch (source->kind) {
    case S3_SOURCE_ROLE:
    case S3_SOURCE_WEB_IDENTITY:
        return ask_sts(&call, credentials, error);
    case S3_SOURCE_PROCESS:
        return s3_process_ask(source, asker, credentials, error);
    case S3_SOURCE_CONTAINER:
        return ask_container(&call, credentials, error);
    case S3_SOURCE_INSTANCE:
        return ask_last_resort(&call, credentials, error);
    case S3_SOURCE_KEYS:
        break;
    }
    *credentials = s3_credentials_ref(source->keys);
    return 0;
}
