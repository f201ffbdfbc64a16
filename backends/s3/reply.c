/*
 * What an exchange means: success, a fault that may pass (-EAGAIN), or a failure with its remedy.
 */
#include <errno.h>
#include <string.h>

#include "backends/s3/aws.h"
#include "backends/s3/internal.h"

#define CHECK_ENDPOINT "check --endpoint or AWS_ENDPOINT_URL"

/* Each is followed in its message by where the credentials came from. */
static const struct {
    const char *code;
    const char *reason;
} credential_errors[] = {
    {"InvalidAccessKeyId", "the server does not know this access key id: correct it in"},
    {"SignatureDoesNotMatch", "the secret access key is wrong for this key id: correct it in"},
    {"ExpiredToken", "the session token has expired: renew the credentials in"},
    {"TokenRefreshRequired", "the session token has expired: renew the credentials in"},
    {"InvalidToken", "the session token is not valid: renew or remove it in"},
    {"InvalidTokenId", "the session token is not valid: renew or remove it in"},
};

static const struct {
    const char *code;
    int result;
    const char *reason;
} known_errors[] = {
    {"NoSuchKey", -ENOENT, "no such object"},
    {"NoSuchUpload", -ENOENT, "no such upload"},
    {"InvalidPart", -ENOENT, "its upload lacks a part"},
    {"PreconditionFailed", -ESTALE, "is not the object that was expected"},
    {"InvalidRange", -ESTALE, "shorter than expected"},
    {"InvalidObjectState", STORE_COLD, "is in cold storage: restore it first"},
    {"RequestTimeTooSkewed", -EINVAL, "this machine's clock is too far from the server's: set it"},
    {"InvalidBucketName", -EINVAL, "the server does not allow this bucket name: correct it"},
};

static const char *const checksum_errors[] = {
    "BadDigest",
    "InvalidDigest",
    "XAmzContentChecksumMismatch",
    NULL,
};

static const char *error_code(const struct s3_request *request)
{
    bool is_error = request->xml && g_str_equal(request->xml->name, "Error");
    return is_error ? xml_text(request->xml, "Code") : NULL;
}

bool s3_error_is(const struct s3_request *request, const char *code)
{
    return g_strcmp0(error_code(request), code) == 0;
}

bool s3_is_throttled(const struct s3_request *request)
{
    int status = request->exchange.status;
    return status == 429 || status == 503 || aws_error_is_throttling(error_code(request));
}

bool s3_feature_unknown(const struct s3_request *request)
{
    int status = request->exchange.status;
    return status == 501 || status == 405 || s3_error_is(request, "NotImplemented");
}

/* A server that does not know a copy of a part takes it for the upload of an empty part. */
static bool took_copy_for_upload(const struct s3_request *request)
{
    return g_strcmp0(request->root, "CopyPartResult") == 0 && request->exchange.status == 200 &&
           request->text->len == 0 && http_header(&request->exchange, "etag");
}

bool s3_feature_refused(const struct s3_request *request)
{
    return s3_feature_unknown(request) || took_copy_for_upload(request) ||
           s3_error_is(request, "InvalidArgument") || s3_error_is(request, "InvalidRequest");
}

unsigned s3_suspect_quirks(const struct s3_request *request)
{
    const char *code = error_code(request) ?: "";
    /* Only a plain statement lets a condition go, and only the probe those of a PUT. */
    if (s3_feature_refused(request))
        return (1U << (s3_feature_unknown(request) ? QUIRK_REFUSES_CONDITIONS
                                                   : QUIRK_CONDITIONS_ON_PUT_ONLY)) -
               1;
    if (g_str_equal(code, "InvalidTag") || g_str_equal(code, "AccessDenied"))
        return 1U << QUIRK_NO_TAGS;
    return request->body_is_xml && g_strv_contains(checksum_errors, code)
               ? 1U << QUIRK_NO_WHOLE_CHECKSUM
               : 0;
}

bool s3_credentials_refused(const struct s3_request *request)
{
    for (size_t i = 0; i < G_N_ELEMENTS(credential_errors); i++)
        if (s3_error_is(request, credential_errors[i].code))
            return true;
    /* After AccessDenied, rereading a file may give other keys. Renewing issued credentials would
     * only give the same permissions again. */
    return !request->credentials->issued && s3_error_is(request, "AccessDenied");
}

int s3_judge_local_failure(struct s3_request *request, int rc)
{
    if (request->reason.message[0])
        return rc;
    if (rc == -EBADMSG)
        return error_set(&request->reason, rc, "the data does not match its checksum");
    if (rc == -ENODATA)
        return error_set(&request->reason, -EBADMSG, "the local file ended early");
    return error_system(&request->reason, rc, "cannot read the local file");
}

static int judge_transport(struct s3_request *request)
{
    const struct http_exchange *exchange = &request->exchange;
    struct error *reason = &request->reason;
    const char *server = request->server;
    const char *detail =
        *exchange->detail ? exchange->detail : curl_easy_strerror(exchange->result);
    const struct s3_settings *settings = &request->s3->settings;

    switch (exchange->result) {
    case CURLE_COULDNT_RESOLVE_HOST:
        return error_set(reason, -EAGAIN, "cannot resolve the name of %s: %s, and DNS", server,
                         settings->host ? CHECK_ENDPOINT : "check --region");
    case CURLE_COULDNT_CONNECT:
        return error_set(reason, -EAGAIN,
                         "cannot connect to %s: " CHECK_ENDPOINT
                         ", any proxy, and that the server is running",
                         server);
    case CURLE_OPERATION_TIMEDOUT:
        return error_set(reason, -EAGAIN, "%s does not answer: " CHECK_ENDPOINT ", and the network",
                         server);
    case CURLE_PEER_FAILED_VERIFICATION:
        return error_set(reason, -EINVAL,
                         "the certificate of %s is not trusted (%s): " CHECK_ENDPOINT
                         ", or name its authority's PEM file in AWS_CA_BUNDLE",
                         server, detail);
    case CURLE_SSL_CACERT_BADFILE:
        return error_set(reason, -EINVAL,
                         "cannot load certificates (%s): name a PEM file in AWS_CA_BUNDLE", detail);
    case CURLE_SSL_CONNECT_ERROR:
        if (strstr(detail, "wrong version number") || strstr(detail, "packet length too long"))
            return error_set(reason, -EINVAL,
                             "%s does not speak TLS: write the endpoint with http://", server);
        break;
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
        return error_set(
            reason, -EINVAL,
            "%s does not speak HTTP: " CHECK_ENDPOINT ", and whether it needs https://", server);
    default:
        break;
    }
    bool may_want_tls = !settings->tls && exchange->status == 0;
    return error_set(reason, -EAGAIN, "the connection to %s broke (%s): check the network%s",
                     server, detail,
                     may_want_tls ? ", and whether the endpoint needs https://" : "");
}

/* A reply that is not S3's, such as a proxy's error page. Its 404 says nothing about the key. */
static int judge_page(struct s3_request *request)
{
    int status = request->exchange.status;
    struct error *reason = &request->reason;
    const char *server = request->server;
    if (status == 412 || status == 416)
        return error_set(reason, -ESTALE, "is not the object that was expected");
    if (took_copy_for_upload(request))
        return error_set(reason, -EOPNOTSUPP, "%s cannot copy in parts", server);
    if (status == 404 && request->bare_404 && request->exchange.error_page->len == 0)
        return error_set(reason, -ENOENT, "not found");
    if (status == 400 && !request->s3->settings.tls &&
        strstr(request->exchange.error_page->str, "HTTPS"))
        return error_set(reason, -EINVAL, "%s expects TLS: write the endpoint with https://",
                         server);
    if ((status >= 500 && status != 501) || status == 408 || status == 429)
        return error_set(reason, -EAGAIN, "%s answers HTTP %d: check the server, or try later",
                         server, status);
    return error_set(reason,
                     status < 300 || status == 404    ? -EAGAIN
                     : status == 401 || status == 403 ? -EACCES
                                                      : -EINVAL,
                     "%s answers HTTP %d, but not as an S3 server does: " CHECK_ENDPOINT, server,
                     status);
}

static bool may_pass(const struct s3_request *request, const char *code)
{
    int status = request->exchange.status;
    /* The body passed our own check, so a wrong checksum means that it was damaged on the way. */
    return aws_error_may_pass(code) || g_strv_contains(checksum_errors, code) ||
           g_str_equal(code, "ConditionalRequestConflict") || (status >= 500 && status != 501) ||
           status == 408 || status == 429 || status < 300;
}

static int judge_error(struct s3_request *request, const char *code)
{
    struct error *reason = &request->reason;
    const char *origin = request->credentials->origin;
    if (request->credentials->issued &&
        (g_str_equal(code, "ExpiredToken") || g_str_equal(code, "TokenRefreshRequired")))
        return error_set(reason, -EAGAIN, "the credentials from %s have expired", origin);
    if (request->credentials->issued && s3_credentials_refused(request))
        return error_set(reason, -EACCES, "%s answers %s to the credentials from %s",
                         request->server, code, origin);
    for (size_t i = 0; i < G_N_ELEMENTS(credential_errors); i++)
        if (g_str_equal(code, credential_errors[i].code))
            return error_set(reason, -EACCES, "%s %s", credential_errors[i].reason, origin);
    for (size_t i = 0; i < G_N_ELEMENTS(known_errors); i++)
        if (g_str_equal(code, known_errors[i].code))
            return error_set(reason, known_errors[i].result, "%s", known_errors[i].reason);
    if (g_str_equal(code, "NoSuchBucket"))
        return error_set(reason, -ENXIO,
                         "there is no bucket '%s' at %s: correct the name, or create it",
                         request->s3->settings.bucket, request->server);

    const char *message = xml_text(request->xml, "Message") ?: "no reason given";
    if (g_str_equal(code, "AccessDenied") && request->permission)
        return error_set(reason, -EACCES, "access denied (%.300s): the credentials in %s need %s",
                         message, origin, request->permission);
    if (g_str_equal(code, "AccessDenied"))
        return error_set(reason, -EACCES,
                         "access denied (%.300s): the credentials in %s need s3:ListBucket, "
                         "GetObject, PutObject, DeleteObject, AbortMultipartUpload and "
                         "ListBucketMultipartUploads",
                         message, origin);
    if (request->body_is_xml && g_strv_contains(checksum_errors, code))
        return error_set(reason, -EBADMSG, "its parts do not match their checksums");
    if (request->body_is_xml && g_str_equal(code, "ConditionalRequestConflict"))
        return error_set(reason, -ENOENT, "its upload met another write and must be made again");

    int status = request->exchange.status;
    if (request->s3->settings.encryption && request->creates &&
        (status == 501 || g_ascii_strncasecmp(code, "kms", 3) == 0))
        return error_set(reason, may_pass(request, code) ? -EAGAIN : -EINVAL,
                         "%s answers %.64s (%.300s): check --sse and --sse-kms-key",
                         request->server, code, message);
    bool misdirected = status / 100 == 3 || g_str_equal(code, "AuthorizationHeaderMalformed");
    int rc = may_pass(request, code) ? -EAGAIN : status == 401 || status == 403 ? -EACCES : -EINVAL;
    return error_set(reason, rc, "%s answers %.64s (%.300s)%s", request->server, code, message,
                     misdirected ? ": check --region and --endpoint" : "");
}

static bool is_expected(const struct s3_request *request)
{
    const char *roots[] = {request->root, request->root_alias, NULL};
    if (request->root && !(request->xml && g_strv_contains(roots, request->xml->name)))
        return false;
    g_autofree char *etag = NULL;
    s3_take_etag(request, &etag);
    return etag || !request->needs_etag;
}

int s3_judge(struct s3_request *request)
{
    const struct http_exchange *exchange = &request->exchange;
    if (exchange->local_failure < 0)
        return s3_judge_local_failure(request, exchange->local_failure);

    /* A server that refuses a request may hang up before all of it is sent. */
    bool refused = exchange->status >= 300;
    const GString *text = refused ? exchange->error_page : request->text;
    request->xml = text->len ? xml_parse(text->str, text->len) : NULL;
    const char *code = error_code(request);
    if (code)
        return judge_error(request, code);
    if (exchange->result != CURLE_OK && !(refused && strstr(text->str, "HTTPS")))
        return judge_transport(request);
    if (exchange->status / 100 != 2 || !is_expected(request))
        return judge_page(request);
    return request->confirm ? request->confirm(request) : 0;
}
