/* Operations on one whole object. */
#include <inttypes.h>

#include "backends/s3/internal.h"
#include "backends/store_rules.h"
#include "base/clock.h"
#include "base/crc32c.h"
#include "base/file.h"

#define CRC_HEADER "x-amz-checksum-crc32c"
#define NOTE_HEADER "x-amz-meta-ckptfs"
/* The slowest that a working server is taken to copy, in bytes a second. */
#define SLOWEST_COPY (16 << 20)

char *s3_bare_etag(const char *text)
{
    if (!text)
        return NULL;
    size_t length = strlen(text);
    size_t quote = length >= 2 && text[0] == '"' && text[length - 1] == '"';
    for (size_t i = 0; i < length; i++)
        if (!g_ascii_isprint(text[i]))
            return NULL;
    return length > 2 * quote ? g_strndup(text + quote, length - 2 * quote) : NULL;
}

void s3_take_etag(const struct s3_request *request, char **etag)
{
    if (etag)
        *etag = s3_bare_etag(request->root ? xml_text(request->xml, "ETag")
                                           : http_header(&request->exchange, "etag"));
}

char *s3_etag_field(const char *etag, bool quoted)
{
    /* The ETag may come from an untrusted record, so it must not be able to inject a line break
     * into the header. */
    return etag ? g_strdelimit(g_strdup_printf(quoted ? "\"%s\"" : "%s", etag), "\r\n", '?') : NULL;
}

char *s3_version_of(const struct http_exchange *reply)
{
    const char *version = http_header(reply, "x-amz-version-id");
    return version && *version && !g_str_equal(version, "null") ? g_strdup(version) : NULL;
}

char *s3_encode_crc(uint32_t crc32c)
{
    uint32_t big_endian = GUINT32_TO_BE(crc32c);
    return g_base64_encode((const guchar *)&big_endian, sizeof big_endian);
}

int64_t s3_work_time(uint64_t bytes)
{
    return (int64_t)(bytes / SLOWEST_COPY) * SECOND;
}

/* HTTP drops empty headers and the spaces around a value, and servers disagree on how a run of
 * spaces is signed. Such a note travels percent-encoded, after a '%'. */
int s3_add_note(struct s3_request *request, const char *note, struct error *error)
{
    int rc = store_check_note(note, error);
    if (rc < 0 || !note)
        return rc;
    bool fragile = strchr(" %", note[0]) || g_str_has_suffix(note, " ") || strstr(note, "  ");
    g_autoptr(GString) value = g_string_new(note);
    if (fragile) {
        g_string_replace(value, "%", "%25", 0);
        g_string_replace(value, " ", "%20", 0);
        g_string_prepend_c(value, '%');
    }
    s3_fields_add(&request->headers, NOTE_HEADER, value->str);
    return 0;
}

static char *read_note(const char *value)
{
    return value && value[0] == '%' ? g_uri_unescape_string(value + 1, NULL) : g_strdup(value);
}

bool s3_content_length(const struct http_exchange *exchange, uint64_t *length)
{
    const char *text = http_header(exchange, "content-length");
    return text && g_ascii_string_to_unsigned(text, 10, 0, INT64_MAX, length, NULL);
}

int s3_head(struct store *store, const char *key, struct store_object *object, struct error *error)
{
    auto_request struct s3_request request = {.method = "HEAD", .key = key, .needs_etag = true};
    int rc = s3_send(store, &request, error);
    if (rc < 0)
        return rc;
    const struct http_exchange *reply = &request.exchange;
    uint64_t size;
    if (!s3_content_length(reply, &size))
        return s3_refuse(store, key, -ETIMEDOUT, "the server gives no size for it", error);

    time_t modified = curl_getdate(http_header(reply, "last-modified") ?: "", NULL);
    *object = (struct store_object){
        .key = g_strdup(key),
        .size = size,
        .modified = clock_from_timespec((struct timespec){.tv_sec = MAX(modified, 0)}),
        .note = read_note(http_header(reply, NOTE_HEADER)),
        .version = s3_version_of(reply),
    };
    s3_take_etag(&request, &object->etag);
    s3_class_from_head(reply, object);
    return 0;
}

static int not_an_object(struct s3_request *request)
{
    return error_set(&request->reason, -EAGAIN, "%s sent something other than the bytes asked for",
                     request->server);
}

struct whole {
    GString *bytes;
    size_t limit;
};

static int receive_whole(struct http_exchange *exchange, const char *data, size_t length)
{
    struct s3_request *request = exchange->context;
    struct whole *whole = request->context;
    if (exchange->status != 200 || !http_header(exchange, "etag"))
        return not_an_object(request);
    if (exchange->received + length > whole->limit)
        return error_set(&request->reason, -EFBIG, "larger than expected");
    g_string_truncate(whole->bytes, exchange->received);
    g_string_append_len(whole->bytes, data, (gssize)length);
    request->s3->store.bytes_received += length;
    return 0;
}

int s3_get(struct store *store, const char *key, size_t limit, GBytes **data, char **etag,
           struct error *error)
{
    g_autoptr(GString) bytes = g_string_new("");
    auto_request struct s3_request request = {
        .method = "GET",
        .key = key,
        .needs_etag = true,
        .receiver = receive_whole,
        .context = &(struct whole){bytes, limit},
    };
    int rc = s3_send(store, &request, error);
    if (rc < 0)
        return rc;
    g_string_truncate(bytes, request.exchange.received);
    *data = g_string_free_to_bytes(g_steal_pointer(&bytes));
    s3_take_etag(&request, etag);
    return 0;
}

struct range {
    const char *if_match;
    uint64_t offset;
    uint64_t length;
    store_sink *sink;
    void *context;
    int sink_failure;
};

/* Which bytes a reply holds, and the size of their object. */
static bool read_extent(const struct http_exchange *exchange, uint64_t *first, uint64_t *end,
                        uint64_t *size)
{
    if (exchange->status != 206) {
        *first = 0;
        return s3_content_length(exchange, end) && s3_content_length(exchange, size);
    }
    const char *text = http_header(exchange, "content-range") ?: "";
    g_auto(GStrv) words = g_strsplit_set(text, " -/", 4);
    bool valid = g_strv_length(words) == 4 &&
                 g_ascii_string_to_unsigned(words[1], 10, 0, INT64_MAX, first, NULL) &&
                 g_ascii_string_to_unsigned(words[2], 10, 0, INT64_MAX, end, NULL) &&
                 g_ascii_string_to_unsigned(words[3], 10, 0, INT64_MAX, size, NULL);
    ++*end;
    return valid;
}

/* Servers and proxies can ignore both If-Match and Range. */
static int check_range_reply(struct s3_request *request, const struct range *range)
{
    g_autofree char *etag = NULL;
    s3_take_etag(request, &etag);
    uint64_t first = 0;
    uint64_t end = 0;
    uint64_t size = 0;
    if (!etag || !read_extent(&request->exchange, &first, &end, &size))
        return not_an_object(request);
    if (range->if_match && !g_str_equal(etag, range->if_match))
        return error_set(&request->reason, -ESTALE, "has been replaced");
    if (range->offset > size || range->length > size - range->offset)
        return error_set(&request->reason, -ESTALE, "shorter than expected");
    return first == range->offset && end == first + range->length ? 0 : not_an_object(request);
}

static int receive_range(struct http_exchange *exchange, const char *data, size_t length)
{
    struct s3_request *request = exchange->context;
    struct range *range = request->context;
    int rc = exchange->received == 0 ? check_range_reply(request, range) : 0;
    if (rc < 0)
        return rc;
    if (exchange->received + length > range->length)
        return not_an_object(request);
    request->s3->store.bytes_received += length;
    range->sink_failure = range->sink(range->context, exchange->received, data, length);
    return range->sink_failure < 0 ? -ECANCELED : 0;
}

static int confirm_range(struct s3_request *request)
{
    const struct range *range = request->context;
    int rc = check_range_reply(request, range);
    return rc == 0 && request->exchange.received != range->length ? not_an_object(request) : rc;
}

int s3_read(struct store *store, const char *key, const char *if_match, uint64_t offset,
            uint64_t length, store_sink *sink, void *context, struct error *error)
{
    struct range range = {if_match, offset, length, sink, context, 0};
    auto_request struct s3_request request = {
        .method = "GET",
        .key = key,
        .urgent = true,
        .receiver = receive_range,
        .confirm = confirm_range,
        .context = &range,
    };
    g_autofree char *bytes =
        g_strdup_printf("bytes=%" PRIu64 "-%" PRIu64, offset, offset + length - 1);
    s3_fields_add(&request.headers, "range", bytes);
    g_autofree char *expected = s3_etag_field(if_match, true);
    s3_fields_add(&request.headers, "if-match", expected);
    int rc = s3_send(store, &request, error);
    if (range.sink_failure < 0)
        return error_system(error, range.sink_failure, "cannot keep what was fetched");
    return rc;
}

int s3_add_md5(struct store *store, struct s3_request *request, struct error *error)
{
    const struct store_body *body = request->body;
    g_autoptr(GChecksum) md5 = g_checksum_new(G_CHECKSUM_MD5);
    if (body->data)
        g_checksum_update(md5, body->data, (gssize)body->length);
    guchar buffer[16 << 10];
    for (uint64_t done = 0; !body->data && done < body->length; done += sizeof buffer) {
        size_t count = MIN(sizeof buffer, body->length - done);
        int rc = file_read_exactly(body->fd, buffer, count, body->offset + done);
        if (rc < 0)
            return s3_refuse(store, request->key, s3_judge_local_failure(request, rc),
                             request->reason.message, error);
        g_checksum_update(md5, buffer, (gssize)count);
    }
    gsize length = sizeof buffer;
    g_checksum_get_digest(md5, buffer, &length);
    g_autofree char *encoded = g_base64_encode(buffer, length);
    s3_fields_add(&request->headers, "content-md5", encoded);
    return 0;
}

int s3_send_xml(struct store *store, struct s3_request *request, const char *xml,
                struct error *error)
{
    struct store_body body = {xml, .length = strlen(xml)};
    body.crc32c = crc32c_extend(0, xml, body.length);
    s3_fields_add(&request->headers, "content-type", "application/xml");
    request->body = &body;
    request->body_is_xml = true;
    int rc = s3_add_md5(store, request, error) ?: s3_send(store, request, error);
    request->body = NULL;
    return rc;
}

int s3_send_optional(struct store *store, struct s3_request *request, const char *xml,
                     struct error *error)
{
    int rc = xml ? s3_send_xml(store, request, xml, error) : s3_send(store, request, error);
    return rc < 0 && s3_feature_unknown(request) ? -EOPNOTSUPP : rc;
}

int s3_check_conditions(struct store *store, const char *key, const struct store_write *write,
                        struct error *error)
{
    if (!write->if_absent && !write->if_match)
        return 0;
    auto_object struct store_object current = {0};
    int rc = s3_head(store, key, &current, error);
    if (rc < 0)
        return rc == -ENOENT && !write->if_match ? 0 : rc;
    if (write->if_absent || g_strcmp0(write->if_match, current.etag) != 0)
        return s3_refuse(store, key, -ESTALE, "is not the object that was expected", error);
    return 0;
}

/* MinIO lets If-Match pass on a missing key, and ignores conditions on a copy or a deletion. */
int s3_look_first(struct store *store, const char *key, const struct store_write *write,
                  struct error *error)
{
    bool trusted = !((struct s3_store *)store)->settings.host && store_has_conditions(store) &&
                   !store_has(store, QUIRK_CONDITIONS_ON_PUT_ONLY);
    return trusted ? 0 : s3_check_conditions(store, key, write, error);
}

static bool is_plain_put(const struct s3_request *request)
{
    return g_str_equal(request->method, "PUT") && !request->root;
}

int s3_send_conditional(struct store *store, struct s3_request *request,
                        const struct store_write *write, struct error *error)
{
    if (store_has(store, QUIRK_REFUSES_CONDITIONS) || !(write->if_absent || write->if_match))
        return s3_send(store, request, error);
    bool quoted = !store_has(store, QUIRK_BARE_ETAGS);
    g_autofree char *etag = s3_etag_field(write->if_match, quoted);
    enum store_quirk lack =
        is_plain_put(request) ? QUIRK_REFUSES_CONDITIONS : QUIRK_CONDITIONS_ON_PUT_ONLY;
    s3_add_option(request, lack, "if-none-match", write->if_absent ? "*" : NULL);
    s3_add_option(request, lack, "if-match", etag);
    int rc = s3_send(store, request, error);
    if (rc != -ESTALE || !etag || !quoted || !((struct s3_store *)store)->settings.host ||
        s3_look_first(store, request->key, write, NULL) < 0)
        return rc;

    /* The condition is true, so the server may have compared the quotes too, as Ceph does. */
    struct s3_option *option = request->options;
    while (!g_str_equal(option->name, "if-match"))
        option++;
    g_free(option->value);
    option->value = s3_etag_field(write->if_match, false);
    rc = s3_send(store, request, error);
    if (rc == 0)
        store_learn(store, QUIRK_BARE_ETAGS);
    return rc;
}

int s3_send_write(struct store *store, struct s3_request *request, const struct store_write *write,
                  char **etag, struct error *error)
{
    write = write ?: &store_plain_write;
    /* The probe has tried only If-None-Match on a plain PUT. */
    bool proven = !write->if_match && is_plain_put(request) && store_has_conditions(store);
    int rc = proven || request->blind ? 0 : s3_look_first(store, request->key, write, error);
    if (rc < 0)
        return rc == -ENOENT ? -ESTALE : rc;

    request->needs_etag = g_str_equal(request->method, "PUT");
    request->conditions = is_plain_put(request) && !request->blind ? write : NULL;
    rc = s3_send_conditional(store, request, write, error);
    if (rc == 0)
        s3_take_etag(request, etag);
    return rc < 0 && write->if_match && s3_error_is(request, "NoSuchKey") ? -ESTALE : rc;
}

/* Some servers accept the header and store the object as it is. */
static int confirm_encryption(struct s3_request *request)
{
    if (!request->s3->settings.encryption ||
        http_header(&request->exchange, "x-amz-server-side-encryption"))
        return 0;
    return error_set(&request->reason, -EINVAL,
                     "%s did not encrypt it: set up encryption there, or mount without --sse",
                     request->server);
}

int s3_send_put(struct store *store, struct s3_request *request, const struct store_write *write,
                char **etag, struct error *error)
{
    request->method = "PUT";
    request->confirm = confirm_encryption;
    s3_describe_object(store, request, write);
    g_autofree char *crc = s3_encode_crc(request->body->crc32c);
    s3_add_option(request, QUIRK_NO_CHECKSUMS, CRC_HEADER, crc);
    bool unchecked = store_has(store, QUIRK_NEEDS_MD5) || store_has(store, QUIRK_NO_CHECKSUMS) ||
                     store_has(store, QUIRK_IGNORES_CHECKSUMS);
    int rc = unchecked ? s3_add_md5(store, request, error) : 0;
    if (rc == 0)
        rc = s3_add_note(request, write ? write->note : NULL, error);
    if (rc == 0)
        rc = s3_send_write(store, request, write, etag, error);
    /* A server that has checked it says so. */
    if (rc == 0 && !store_has(store, QUIRK_NO_CHECKSUMS) &&
        !http_header(&request->exchange, CRC_HEADER))
        store_learn(store, QUIRK_IGNORES_CHECKSUMS);
    return rc;
}

int s3_put(struct store *store, const char *key, const struct store_body *body,
           const struct store_write *write, char **etag, struct error *error)
{
    auto_request struct s3_request request = {.key = key, .body = body};
    return s3_send_put(store, &request, write, etag, error);
}
