#include "backends/s3/http.h"

#include <signal.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/crc32c.h"
#include "base/file.h"
#include "base/scope.h"

#define BUFFER_SIZE (256L << 10)
#define MAX_IDLE_CONNECTIONS 160
#define MAX_ERROR_PAGE (16 << 10)
#define MAX_HEADERS 256
/* Bodies from this size wait for "100 Continue". That costs a round trip, but avoids sending a
 * large body that the server will refuse. */
#define EXPECT_FROM (1 << 20)
/* How soon a cancellation or a stall is noticed. */
#define POLL_MILLISECONDS 100
/* S3 closes connections that idle for about 20 seconds. */
#define IDLE_SECONDS 15L

/* The multi handle keeps the socket open between exchanges. */
struct connection {
    CURLM *multi;
    CURL *easy;
};

/* Either may be NULL. */
static const char *system_bundle;
static const char *system_directory;

static const char *first_readable(const char *const *paths, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (paths[i] && access(paths[i], R_OK) == 0)
            return paths[i];
    return NULL;
}

/* The wheel's libcurl was built on another system, and so its own paths may not exist. */
static void find_system_certificates(void)
{
    const curl_version_info_data *curl = curl_version_info(CURLVERSION_NOW);
    const char *const bundles[] = {curl->cainfo, "/etc/ssl/certs/ca-certificates.crt",
                                   "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"};
    const char *const directories[] = {curl->capath, "/etc/ssl/certs"};
    system_bundle = first_readable(bundles, G_N_ELEMENTS(bundles));
    system_directory = first_readable(directories, G_N_ELEMENTS(directories));
}

static void start_curl(void)
{
    curl_global_init(CURL_GLOBAL_DEFAULT);
    find_system_certificates();
    /* With older libcurl, a TLS write to a closed connection raises SIGPIPE. */
    struct sigaction action;
    if (sigaction(SIGPIPE, NULL, &action) == 0 && action.sa_handler == SIG_DFL)
        signal(SIGPIPE, SIG_IGN);
}

void http_pool_init(struct http_pool *pool, const char *ca_bundle)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    *pool = (struct http_pool){.ca_bundle = ca_bundle, .idle = G_QUEUE_INIT};
    pool->lazy_trust = !ca_bundle && system_directory;
    pthread_mutex_init(&pool->mutex, NULL);
}

static void close_connection(void *memory)
{
    struct connection *connection = memory;
    curl_easy_cleanup(connection->easy);
    curl_multi_cleanup(connection->multi);
    g_free(connection);
}

void http_pool_destroy(struct http_pool *pool)
{
    g_queue_clear_full(&pool->idle, close_connection);
    pthread_mutex_destroy(&pool->mutex);
}

static struct connection *take_connection(struct http_pool *pool)
{
    LOCK_SCOPE(&pool->mutex);
    struct connection *connection = g_queue_pop_head(&pool->idle);
    if (!connection) {
        connection = g_new(struct connection, 1);
        *connection = (struct connection){curl_multi_init(), curl_easy_init()};
    }
    return connection;
}

static bool keep_connection(struct http_pool *pool, struct connection *connection)
{
    LOCK_SCOPE(&pool->mutex);
    if (pool->idle.length == MAX_IDLE_CONNECTIONS)
        return false;
    g_queue_push_head(&pool->idle, connection);
    return true;
}

static int next_bytes(struct http_exchange *exchange, char *buffer, size_t count)
{
    const struct store_body *body = exchange->body;
    if (body->cancelled && *body->cancelled)
        return -ECANCELED;
    int rc = exchange->sent_counter ? pace_admit(exchange->pace, count) : 0;
    if (rc == 0 && body->data)
        memcpy(buffer, (const char *)body->data + exchange->sent, count);
    else if (rc == 0)
        rc = file_read_exactly(body->fd, buffer, count, body->offset + exchange->sent);
    if (rc < 0)
        return rc;
    exchange->sent_crc32c = crc32c_extend(exchange->sent_crc32c, buffer, count);
    bool last = exchange->sent + count == body->length;
    return last && exchange->sent_crc32c != body->crc32c ? -EBADMSG : 0;
}

static size_t on_read(char *buffer, size_t size, size_t items, void *context)
{
    struct http_exchange *exchange = context;
    size_t count = MIN(size * items, exchange->body->length - exchange->sent);
    if (exchange->sent_counter)
        count = pace_slice(exchange->pace, count);
    exchange->local_failure = next_bytes(exchange, buffer, count);
    if (exchange->local_failure < 0)
        return CURL_READFUNC_ABORT;
    if (exchange->sent_counter)
        *exchange->sent_counter += count;
    exchange->sent += count;
    exchange->last_moved = clock_steady();
    return count;
}

/* libcurl starts over by itself when a reused connection turns out to be closed. */
static int on_seek(void *context, curl_off_t offset, int origin)
{
    struct http_exchange *exchange = context;
    if (offset != 0 || origin != SEEK_SET)
        return CURL_SEEKFUNC_CANTSEEK;
    exchange->sent = 0;
    exchange->sent_crc32c = 0;
    return CURL_SEEKFUNC_OK;
}

static size_t on_header(char *data, size_t size, size_t items, void *context)
{
    struct http_exchange *exchange = context;
    g_autofree char *line = g_strndup(data, size * items);
    char *colon = strchr(line, ':');
    char *space = strchr(line, ' ');
    if (g_str_has_prefix(line, "HTTP/") && space) {
        int status = (int)g_ascii_strtoll(space, NULL, 10);
        exchange->status = status >= 200 ? status : 0;
        exchange->answer_time = clock_steady() - exchange->last_moved;
        g_hash_table_remove_all(exchange->headers);
    } else if (colon && g_hash_table_size(exchange->headers) < MAX_HEADERS) {
        g_hash_table_insert(exchange->headers, g_ascii_strdown(line, colon - line),
                            g_strdup(g_strstrip(colon + 1)));
    }
    return size * items;
}

static size_t on_write(char *data, size_t size, size_t items, void *context)
{
    struct http_exchange *exchange = context;
    size_t count = size * items;
    if (exchange->status / 100 != 2) {
        size_t kept = MIN(count, MAX_ERROR_PAGE - exchange->error_page->len);
        g_string_append_len(exchange->error_page, data, (gssize)kept);
        return kept;
    }
    int rc = exchange->receiver(exchange, data, count);
    if (rc < 0) {
        exchange->local_failure = rc;
        return 0;
    }
    exchange->received += count;
    exchange->last_moved = clock_steady();
    return count;
}

/* With the system's CA bundle, every new connection parses the whole file, which costs many times
 * as much as the handshake. The system's CA directory is read only as needed, so `lazy` first tries
 * that alone. */
static void set_trust(CURL *easy, const char *ca_bundle, bool lazy)
{
    curl_easy_setopt(easy, CURLOPT_CAINFO, ca_bundle || lazy ? ca_bundle : system_bundle);
    curl_easy_setopt(easy, CURLOPT_CAPATH, ca_bundle ? NULL : system_directory);
}

static void set_options(CURL *easy, struct http_exchange *exchange)
{
    curl_easy_setopt(easy, CURLOPT_URL, exchange->url);
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "ckptfs/" CKPTFS_VERSION);
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, exchange->detail);
    curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(easy, CURLOPT_DNS_SHUFFLE_ADDRESSES, 1L);
    curl_easy_setopt(easy, CURLOPT_MAXAGE_CONN, IDLE_SECONDS);
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, BUFFER_SIZE);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, exchange);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_write);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, exchange);
    if (exchange->direct)
        curl_easy_setopt(easy, CURLOPT_PROXY, "");

    curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, exchange->method);
    if (g_str_equal(exchange->method, "HEAD"))
        curl_easy_setopt(easy, CURLOPT_NOBODY, 1L);
    if (exchange->body) {
        curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, BUFFER_SIZE);
        curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE, (curl_off_t)exchange->body->length);
        curl_easy_setopt(easy, CURLOPT_READFUNCTION, on_read);
        curl_easy_setopt(easy, CURLOPT_READDATA, exchange);
        curl_easy_setopt(easy, CURLOPT_SEEKFUNCTION, on_seek);
        curl_easy_setopt(easy, CURLOPT_SEEKDATA, exchange);
    }
}

static struct curl_slist *header_list(const struct http_exchange *exchange)
{
    bool large = exchange->body && exchange->body->length >= EXPECT_FROM;
    struct curl_slist *list = curl_slist_append(NULL, large ? "Expect: 100-continue" : "Expect:");
    FOR_EACH (char, line, exchange->header_lines)
        list = curl_slist_append(list, line);
    return list;
}

static CURLcode drive(CURLM *multi, struct http_exchange *exchange)
{
    for (;;) {
        int count;
        if (curl_multi_perform(multi, &count) != CURLM_OK)
            return CURLE_FAILED_INIT;
        const CURLMsg *done = curl_multi_info_read(multi, &count);
        if (done)
            return done->data.result;
        if (exchange->pace->cancelled) {
            exchange->local_failure = -ECANCELED;
            return CURLE_ABORTED_BY_CALLBACK;
        }
        int64_t limit = (exchange->status ? 0 : exchange->answer_limit) ?: exchange->stall_limit;
        int64_t left = exchange->last_moved + limit - clock_steady();
        if (left < 0)
            return CURLE_OPERATION_TIMEDOUT;
        int pause = (int)MIN(left / MILLISECOND + 1, POLL_MILLISECONDS);
        if (curl_multi_poll(multi, NULL, 0, pause, NULL) != CURLM_OK)
            return CURLE_FAILED_INIT;
    }
}

static void exchange_once(struct http_pool *pool, struct http_exchange *exchange, bool lazy_trust)
{
    struct connection *connection = take_connection(pool);
    struct curl_slist *headers = header_list(exchange);
    if (connection->multi && connection->easy) {
        set_options(connection->easy, exchange);
        set_trust(connection->easy, pool->ca_bundle, lazy_trust);
        curl_easy_setopt(connection->easy, CURLOPT_HTTPHEADER, headers);
        if (curl_multi_add_handle(connection->multi, connection->easy) == CURLM_OK)
            exchange->result = drive(connection->multi, exchange);
        curl_multi_remove_handle(connection->multi, connection->easy);
        curl_easy_reset(connection->easy);
    }
    curl_slist_free_all(headers);

    /* After a fault, use a new connection. It repeats the DNS lookup, and may reach a healthier
     * server. */
    bool sound = exchange->result == CURLE_OK && exchange->status < 500;
    if (!sound || !keep_connection(pool, connection))
        close_connection(connection);
}

void http_perform(struct http_pool *pool, struct http_exchange *exchange)
{
    exchange->headers = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    exchange->error_page = g_string_new("");
    exchange->last_moved = clock_steady();
    exchange->result = CURLE_FAILED_INIT;
    /* libcurl never calls the read callback for an empty body. */
    if (exchange->body && exchange->body->length == 0 && exchange->body->crc32c != 0) {
        exchange->local_failure = -EBADMSG;
        return;
    }

    bool lazy = pool->lazy_trust;
    exchange_once(pool, exchange, lazy);
    if (lazy && exchange->result == CURLE_PEER_FAILED_VERIFICATION) {
        pool->lazy_trust = false;
        exchange_once(pool, exchange, false);
    }
}

void http_exchange_clear(struct http_exchange *exchange)
{
    if (exchange->headers)
        g_hash_table_unref(exchange->headers);
    if (exchange->error_page)
        g_string_free(exchange->error_page, TRUE);
    *exchange = (struct http_exchange){0};
}

bool http_clock_offset(const struct http_exchange *exchange, int64_t *offset)
{
    time_t seconds = curl_getdate(http_header(exchange, "date") ?: "", NULL);
    if (seconds < 0 || seconds > INT64_MAX / SECOND / 2)
        return false;
    *offset = seconds * SECOND - clock_wall();
    return true;
}

const char *http_header(const struct http_exchange *exchange, const char *name)
{
    return g_hash_table_lookup(exchange->headers, name);
}
