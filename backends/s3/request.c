/* A request is signed afresh for each attempt. After a failed attempt, what happens depends on why.
 * If the reply shows what to change (region, clock, credentials, options), it is retried at once.
 * So is an urgent request whose reply is late, since another connection is usually served sooner.
 * If the fault may be temporary, it is retried after a pause. Otherwise it fails. */
#include <stdatomic.h>

#include "backends/s3/internal.h"
#include "backends/store_rules.h"
#include "base/clock.h"
#include "base/scope.h"

#define MAX_XML_REPLY (16 << 20)
#define MAX_ADAPTATIONS 5
#define SHORTEST_STALL (3 * SECOND)
#define LONGEST_FIRST_STALL (15 * SECOND)

/* An urgent request's reply is late after LATENESS times the usual wait. */
#define MAX_HURRIES 2
#define LATENESS 4
#define SHORTEST_LATE (150 * MILLISECOND)
#define FIRST_LATE SECOND
#define LATE_BODY (2 * SECOND)

struct course {
    int64_t timeout;
    int64_t deadline;
    int64_t stall_limit;
    uint64_t most_sent;
    uint64_t most_received;
    unsigned failures;
    unsigned adaptations;
    unsigned hurries;
    unsigned suspects; /* a bit for each quirk that could explain a refusal */
    unsigned trial;    /* those of them that the next attempt assumes */
    bool renewed;      /* credentials have been renewed since the last pause */
};

int s3_refuse(const struct store *store, const char *key, int code, const char *reason,
              struct error *error)
{
    g_autofree char *path = path_join(store->location, key ?: "");
    g_autofree char *line = g_strdup_printf("%s: %s", path, reason);
    g_autofree char *shown = text_printable(line);
    return error_set(error, code, "%s", shown);
}

static void forget_attempt(struct s3_request *request)
{
    http_exchange_clear(&request->exchange);
    g_clear_pointer(&request->credentials, s3_credentials_unref);
    g_clear_pointer(&request->server, g_free);
    g_clear_pointer(&request->xml, xml_free);
    if (request->text)
        g_string_free(g_steal_pointer(&request->text), TRUE);
    request->reason.message[0] = '\0';
}

void s3_add_option(struct s3_request *request, enum store_quirk quirk, const char *name,
                   const char *value)
{
    struct s3_option *option = request->options;
    while (option->name)
        option++;
    g_assert(option < request->options + G_N_ELEMENTS(request->options) - 1);
    if (value)
        *option = (struct s3_option){quirk, name, g_strdup(value)};
}

void s3_request_clear(struct s3_request *request)
{
    for (struct s3_option *option = request->options; option->name; option++)
        g_clear_pointer(&option->value, g_free);
    forget_attempt(request);
    s3_fields_clear(&request->query);
    s3_fields_clear(&request->headers);
}

static int take_identity(struct s3_request *request, struct course *course)
{
    int rc = s3_keyring_get(&request->s3->keyring, &request->credentials, &request->reason);
    /* A slow source of credentials does not use up the server's time. */
    if (rc == 0 && course->failures == 0)
        course->deadline = clock_steady() + course->timeout;
    LOCK_SCOPE(&request->s3->mutex);
    g_strlcpy(request->region, request->s3->region, sizeof request->region);
    return rc;
}

static char *payload_hash(const struct s3_request *request)
{
    const struct store_body *body = request->body;
    if (request->body_is_xml)
        return s3_hash(body->data, body->length);
    /* Object data has a signed CRC instead, which costs a tenth as much. */
    return body && body->length ? g_strdup("UNSIGNED-PAYLOAD") : s3_hash("", 0);
}

/* Takes `headers`, with those that only this attempt has, and adds the rest. */
static GPtrArray *signed_lines(const struct s3_request *request, struct s3_fields *headers,
                               const char *method, const char *path, const char *query)
{
    g_autofree char *timestamp = s3_timestamp(clock_wall() + request->s3->clock_offset);
    g_autofree char *hash = payload_hash(request);
    for (unsigned i = 0; i < request->headers.count; i++)
        s3_fields_add(headers, request->headers.items[i].name, request->headers.items[i].value);
    s3_fields_add(headers, "x-amz-date", timestamp);
    s3_fields_add(headers, "x-amz-content-sha256", hash);
    s3_fields_add(headers, "x-amz-security-token", request->credentials->token);

    g_autofree char *authorization = s3_sign(&(struct s3_signing){
        .method = method,
        .path = path,
        .query = query,
        .headers = headers,
        .payload_hash = hash,
        .timestamp = timestamp,
        .region = request->region,
        .service = "s3",
        .key_id = request->credentials->key_id,
        .secret = request->credentials->secret,
    });
    GPtrArray *lines = g_ptr_array_new_with_free_func(g_free);
    g_ptr_array_add(lines, g_strconcat("authorization: ", authorization, NULL));
    for (unsigned i = 0; i < headers->count; i++)
        g_ptr_array_add(lines,
                        g_strjoin(": ", headers->items[i].name, headers->items[i].value, NULL));
    return lines;
}

static int receive_text(struct http_exchange *exchange, const char *data, size_t length)
{
    struct s3_request *request = exchange->context;
    if (request->text->len + length > MAX_XML_REPLY)
        return error_set(&request->reason, -EAGAIN, "the server's reply is over 16 MiB");
    g_string_append_len(request->text, data, (gssize)length);
    return 0;
}

/* No reply shows these. SeaweedFS stores an empty object for a PUT that is cut off before its body,
 * and of all checksums only an MD5 stops it, which is too slow for servers that do not need it. */
static void note_server(const struct s3_request *request)
{
    const char *server = http_header(&request->exchange, "server") ?: "";
    g_autofree char *version = s3_version_of(&request->exchange);
    bool seaweed = g_str_has_prefix(server, "SeaweedFS");
    if (seaweed)
        store_learn(&request->s3->store, QUIRK_NEEDS_MD5);
    if (seaweed || (version && g_str_has_prefix(server, "MinIO")))
        store_learn(&request->s3->store, QUIRK_LISTS_EMPTIED);
    if (g_str_has_prefix(server, "WasabiS3"))
        store_learn(&request->s3->store, QUIRK_BILLS_DELETED);
}

static void set_hurry(struct s3_request *request, const struct course *course)
{
    int64_t usual = request->s3->answer_time;
    int64_t late = (usual ? MAX(LATENESS * usual, SHORTEST_LATE) : FIRST_LATE) << course->hurries;
    if (!request->urgent || course->failures > 0 || course->hurries == MAX_HURRIES ||
        store_is_throttling(&request->s3->store) ||
        MAX(late, LATE_BODY) >= request->exchange.stall_limit)
        return;
    request->exchange.answer_limit = late;
    request->exchange.stall_limit = MAX(late, LATE_BODY);
}

/* A late reply counts too, so that a server that has become slow is soon given more time. */
static void note_answer_time(const struct s3_request *request)
{
    const struct http_exchange *exchange = &request->exchange;
    int64_t latest = exchange->result == CURLE_OPERATION_TIMEDOUT && !exchange->status
                         ? exchange->answer_limit
                         : exchange->answer_time;
    int64_t usual = request->s3->answer_time;
    if (request->urgent && latest)
        request->s3->answer_time = usual ? usual + (latest - usual) / 8 : latest;
}

/* With `probe`, asks for the first byte of the key in place of a HEAD. */
static int attempt(struct s3_request *request, struct course *course, bool probe)
{
    struct s3_store *s3 = request->s3;
    forget_attempt(request);
    int rc = take_identity(request, course);
    if (rc < 0)
        return rc;
    const char *method = probe ? "GET" : request->method;
    g_autofree char *full_key = request->key ? path_join(s3->settings.prefix, request->key) : NULL;
    g_autofree char *host = s3_settings_host(&s3->settings, request->region);
    g_autofree char *path = s3_settings_path(&s3->settings, full_key);
    g_autofree char *query = s3_encode_query(&request->query);
    request->server = g_strconcat(s3->settings.tls ? "https://" : "http://", host, NULL);
    g_autofree char *url = g_strconcat(request->server, path, *query ? "?" : "", query, NULL);

    auto_fields struct s3_fields headers = {0};
    s3_fields_add(&headers, "host", host);
    s3_fields_add(&headers, "range", probe ? "bytes=0-0" : NULL);
    if (request->creates) {
        s3_fields_add(&headers, "x-amz-server-side-encryption", s3->settings.encryption);
        s3_fields_add(&headers, "x-amz-server-side-encryption-aws-kms-key-id",
                      s3->settings.kms_key);
    }
    request->dropped = s3->store.quirks | course->trial;
    /* The whole's checksum is made from those of the parts. */
    if (request->dropped & 1U << QUIRK_NO_PART_CHECKSUMS)
        request->dropped |= 1U << QUIRK_NO_WHOLE_CHECKSUM;
    for (const struct s3_option *option = request->options; option->name; option++)
        if (!(request->dropped & 1U << option->quirk))
            s3_fields_add(&headers, option->name, option->value);
    g_autoptr(GPtrArray) lines = signed_lines(request, &headers, method, path, query);

    int64_t left = MAX(course->deadline - clock_steady(), MIN(course->timeout, SECOND));
    request->text = g_string_new("");
    request->exchange = (struct http_exchange){
        .method = method,
        .url = url,
        .header_lines = lines,
        .body = request->body,
        .sent_counter = request->body_is_xml ? NULL : &s3->store.bytes_sent,
        .pace = &s3->pace,
        .receiver = request->receiver ?: receive_text,
        .context = request,
        .stall_limit = MIN(course->stall_limit, left) + request->work,
    };
    s3->store.requests++;
    set_hurry(request, course);
    http_perform(&s3->pool, &request->exchange);
    note_answer_time(request);
    note_server(request);
    return s3_judge(request);
}

/* A failed HEAD has no body, so it cannot tell a missing key from a missing bucket or a proxy's
 * 404, or an expired token from a wrong one. It is therefore repeated as a GET. */
static int attempt_with_reason(struct s3_request *request, struct course *course)
{
    int rc = attempt(request, course, false);
    int status = request->exchange.status;
    if (!g_str_equal(request->method, "HEAD") || status < 300 || status >= 500 || status == 429)
        return rc;
    rc = attempt(request, course, true);
    if (rc != 0 && rc != -ESTALE && rc != STORE_COLD)
        return rc;
    /* It may have been written between the two. */
    return attempt(request, course, false) == 0
               ? 0
               : error_set(&request->reason, -EAGAIN, "HEAD gave %d for an object that exists",
                           status);
}

static bool adopt_region(const struct s3_request *request)
{
    int status = request->exchange.status;
    const char *region =
        http_header(&request->exchange, "x-amz-bucket-region") ?: xml_text(request->xml, "Region");
    if (status < 300 || status > 400 || !s3_is_region(region) ||
        g_str_equal(region, request->region))
        return false;
    LOCK_SCOPE(&request->s3->mutex);
    g_strlcpy(request->s3->region, region, sizeof request->s3->region);
    return true;
}

static bool adopt_clock(const struct s3_request *request)
{
    int64_t offset;
    if (!s3_error_is(request, "RequestTimeTooSkewed") ||
        !http_clock_offset(&request->exchange, &offset))
        return false;
    request->s3->clock_offset = offset;
    return true;
}

/* Renews only once between pauses, since a source may keep issuing new keys that are refused
 * too. */
static bool adopt_credentials(const struct s3_request *request, struct course *course)
{
    if (course->renewed || !s3_credentials_refused(request))
        return false;
    course->renewed = true;
    return s3_keyring_reject(&request->s3->keyring, request->credentials);
}

/* Tries each set of the suspected options in turn. Every set comes after its subsets, so the first
 * that helps drops nothing that the server would have taken. */
static bool drop_options(const struct s3_request *request, struct course *course)
{
    unsigned suspects = s3_suspect_quirks(request);
    for (const struct s3_option *option = request->options; option->name; option++)
        course->suspects |= suspects & ~request->dropped & 1U << option->quirk;
    unsigned next = (course->trial - course->suspects) & course->suspects;
    if (!suspects || !next)
        return false;
    course->trial = next;
    return true;
}

static bool adapt(const struct s3_request *request, struct course *course)
{
    if (request->exchange.answer_limit && request->exchange.result == CURLE_OPERATION_TIMEDOUT) {
        course->hurries++;
        return true;
    }
    if (!request->credentials || course->adaptations == MAX_ADAPTATIONS)
        return false;
    if (!adopt_region(request) && !adopt_clock(request) && !adopt_credentials(request, course))
        return drop_options(request, course);
    course->adaptations++;
    return true;
}

/* An attempt counts as progress only if it got further than all earlier ones. Otherwise a transfer
 * that always breaks at the same byte would be retried for ever. */
static void note_progress(const struct http_exchange *exchange, struct course *course)
{
    if (exchange->sent > course->most_sent || exchange->received > course->most_received)
        course->deadline = MAX(course->deadline, exchange->last_moved + course->timeout);
    course->most_sent = MAX(course->most_sent, exchange->sent);
    course->most_received = MAX(course->most_received, exchange->received);
    /* The server may be slow rather than gone. */
    if (exchange->result == CURLE_OPERATION_TIMEDOUT && course->stall_limit < course->timeout)
        course->stall_limit *= 2;
}

/* 0 when it is time to try again. */
static int back_off(struct s3_request *request, struct course *course)
{
    struct store *store = &request->s3->store;
    note_progress(&request->exchange, course);
    int64_t left = course->deadline - clock_steady();
    if (left <= 0)
        return -ETIMEDOUT;

    course->renewed = false;
    course->adaptations = 0;
    store->retries++;
    if (s3_is_throttled(request))
        store->throttled_at = clock_steady();
    if (store->on_fault) {
        struct error fault;
        s3_refuse(store, request->key, -EAGAIN, request->reason.message, &fault);
        store->on_fault(store->on_fault_context, fault.message);
    }
    int64_t pause = pace_backoff(course->failures++);
    int rc = pace_sleep(&request->s3->pace, MIN(pause, left));
    /* Some stores take one write a second to a key. Nodes that have lost a race for it would queue
     * up only to be refused. */
    if (rc == 0 && request->conditions && s3_is_throttled(request) &&
        s3_check_conditions(store, request->key, request->conditions, NULL) == -ESTALE)
        return error_set(&request->reason, -ESTALE, "another node wrote it first");
    return rc;
}

static int check_key(const struct s3_store *s3, const char *key, struct error *error)
{
    g_autofree char *full_key = path_join(s3->settings.prefix, key);
    if (strlen(full_key) > S3_MAX_KEY)
        return error_set(error, -ENAMETOOLONG,
                         "a path of %zu bytes, prefix included, is over S3's limit of %d",
                         strlen(full_key), S3_MAX_KEY);
    return store_check_key(key, error);
}

int s3_send(struct store *store, struct s3_request *request, struct error *error)
{
    struct s3_store *s3 = request->s3 = (struct s3_store *)store;
    int rc = request->key && !request->is_marker ? check_key(s3, request->key, error) : 0;
    if (rc < 0)
        return rc;

    int64_t timeout = request->timeout ?: s3->timeout;
    struct course course = {
        .timeout = timeout,
        .deadline = clock_steady() + timeout,
        .stall_limit = CLAMP(timeout / 3, SHORTEST_STALL, LONGEST_FIRST_STALL),
    };
    do {
        rc = s3->pace.cancelled ? -ECANCELED : attempt_with_reason(request, &course);
    } while (
        rc < 0 && rc != -ECANCELED &&
        (adapt(request, &course) || (rc == -EAGAIN && (rc = back_off(request, &course)) == 0)));
    if (rc < 0)
        return s3_refuse(store, request->key, rc,
                         rc == -ECANCELED ? "cancelled" : request->reason.message, error);

    /* Blame the options only now that the request has succeeded without them. */
    for (enum store_quirk quirk = 0; quirk < QUIRK_COUNT; quirk++)
        if (course.trial & 1U << quirk)
            store_learn(store, quirk);
    return 0;
}
