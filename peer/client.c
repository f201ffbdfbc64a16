#include "peer/client.h"

#include <curl/curl.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/scope.h"
#include "base/text.h"
#include "peer/message.h"

/* Reads wait for one of these. Other requests do not, so that they never queue behind reads. */
#define READS_PER_PEER 8
#define IDLE_PER_PEER 10
#define IDLE_IN_ALL 128
/* Less than the server's limit. */
#define IDLE_TIME (20 * SECOND)
/* Large writes cost the filesystem less, and this much still stays in the processor's cache. */
#define PIECE ((size_t)512 << 10)
#define REFUSAL_SHOWN 200

struct connection {
    CURL *curl;
    unsigned rank;
    int64_t used_at;
    char *piece; /* NULL until it has been used for a read */
};

struct peer_client {
    const struct roster *roster;
    struct curl_slist *headers;
    atomic_bool cancelled;
    _Atomic uint64_t received;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t read_ended;
    GQueue idle;     /* struct connection, the last used first */
    unsigned *reads; /* by rank */
};

struct transfer {
    struct peer_client *client;
    const struct peer_exchange *exchange;
    struct connection *connection;
    GString *text;
    size_t filled; /* of the range */
    int failure;   /* of writing it */
    int64_t heard_at;
};

static void start_curl(void)
{
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

struct peer_client *peer_client_new(const struct roster *roster)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    struct peer_client *client = g_new0(struct peer_client, 1);
    client->roster = roster;
    client->headers =
        curl_slist_append(curl_slist_append(NULL, "Content-Type: application/json"), "Expect:");
    client->reads = g_new0(unsigned, roster->nodes);
    pthread_mutex_init(&client->lock, NULL);
    clock_condition_init(&client->read_ended);
    return client;
}

static void connection_free(void *item)
{
    g_autofree struct connection *connection = item;
    curl_easy_cleanup(connection->curl);
    g_free(connection->piece);
}

void peer_client_free(struct peer_client *client)
{
    g_queue_clear_full(&client->idle, connection_free);
    curl_slist_free_all(client->headers);
    g_free(client->reads);
    g_free(client);
}

void peer_client_cancel(struct peer_client *client)
{
    client->cancelled = true;
}

uint64_t peer_client_received(const struct peer_client *client)
{
    return client->received;
}

void peer_client_tidy(struct peer_client *client)
{
    LOCK_SCOPE(&client->lock);
    for (const struct connection *oldest;
         (oldest = g_queue_peek_tail(&client->idle)) &&
         (client->idle.length > IDLE_IN_ALL || clock_steady() - oldest->used_at > IDLE_TIME);)
        connection_free(g_queue_pop_tail(&client->idle));
}

static long status_of(CURL *curl)
{
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static int add_to_range(struct transfer *transfer, const char *data, size_t length)
{
    const struct peer_exchange *exchange = transfer->exchange;
    struct connection *connection = transfer->connection;
    connection->piece = connection->piece ? connection->piece : g_malloc(PIECE);
    transfer->client->received += length;
    int rc = 0;
    for (size_t done = 0, count; rc == 0 && done < length; done += count) {
        size_t held = transfer->filled % PIECE;
        count = MIN(length - done, PIECE - held);
        memcpy(connection->piece + held, data + done, count);
        transfer->filled += count;
        held += count;
        if (held == PIECE || transfer->filled == exchange->length)
            rc = exchange->write(exchange->context, transfer->filled - held, connection->piece,
                                 held);
    }
    return rc;
}

static size_t on_data(const char *data, size_t unused G_GNUC_UNUSED, size_t length, void *context)
{
    struct transfer *transfer = context;
    const struct peer_exchange *exchange = transfer->exchange;
    bool is_range = status_of(transfer->connection->curl) == 206;
    if (length >
        (is_range ? exchange->length - transfer->filled : PEER_MAX_REPLY - transfer->text->len))
        return 0;
    if (!is_range)
        g_string_append_len(transfer->text, data, (gssize)length);
    else if ((transfer->failure = add_to_range(transfer, data, length)) < 0)
        return 0;
    transfer->heard_at = clock_steady();
    return length;
}

static int on_progress(void *context, curl_off_t a G_GNUC_UNUSED, curl_off_t b G_GNUC_UNUSED,
                       curl_off_t c G_GNUC_UNUSED, curl_off_t d G_GNUC_UNUSED)
{
    const struct transfer *transfer = context;
    return transfer->client->cancelled ||
           clock_steady() - transfer->heard_at > transfer->exchange->patience;
}

static void set_pem(CURL *curl, CURLoption option, char *text)
{
    curl_easy_setopt(curl, option, (&(struct curl_blob){text, strlen(text), CURL_BLOB_COPY}));
}

static struct connection *connection_new(const struct peer_client *client, unsigned rank)
{
    const struct peer *peer = &client->roster->peers[rank];
    g_autofree char *url = g_strconcat("https://", peer->address, PEER_URL_PATH, NULL);
    g_autofree char *pin = g_strconcat("sha256//", peer->fingerprint, NULL);
    CURL *curl = curl_easy_init();
    /* The pinned key takes the place of an authority and a host name. */
    if (curl_easy_setopt(curl, CURLOPT_PINNEDPUBLICKEY, pin) == CURLE_OK) {
        curl_easy_setopt(curl, CURLOPT_SSL_VERIFYPEER, 0L);
        curl_easy_setopt(curl, CURLOPT_SSL_VERIFYHOST, 0L);
    }
    curl_easy_setopt(curl, CURLOPT_CAINFO, NULL);
    curl_easy_setopt(curl, CURLOPT_CAPATH, NULL);
    set_pem(curl, CURLOPT_SSLCERT_BLOB, client->roster->key.certificate);
    set_pem(curl, CURLOPT_SSLKEY_BLOB, client->roster->key.secret);
    curl_easy_setopt(curl, CURLOPT_TLS13_CIPHERS, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384");
    curl_easy_setopt(curl, CURLOPT_SSL_SESSIONID_CACHE, 0L);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, client->headers);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_data);
    return g_memdup2(&(struct connection){curl, rank, 0, NULL}, sizeof(struct connection));
}

static struct connection *take(struct peer_client *client, const struct peer_exchange *exchange)
{
    {
        LOCK_SCOPE(&client->lock);
        while (exchange->write && client->reads[exchange->rank] >= READS_PER_PEER)
            pthread_cond_wait(&client->read_ended, &client->lock);
        client->reads[exchange->rank] += exchange->write != NULL;
        for (GList *at = client->idle.head; at; at = at->next) {
            struct connection *connection = at->data;
            if (connection->rank == exchange->rank) {
                g_queue_delete_link(&client->idle, at);
                return connection;
            }
        }
    }
    return connection_new(client, exchange->rank);
}

static void give_back(struct peer_client *client, const struct peer_exchange *exchange,
                      struct connection *connection)
{
    LOCK_SCOPE(&client->lock);
    if (exchange->write) {
        client->reads[exchange->rank]--;
        pthread_cond_broadcast(&client->read_ended);
    }
    unsigned idle = 0;
    for (const GList *at = client->idle.head; at; at = at->next)
        idle += ((const struct connection *)at->data)->rank == exchange->rank;
    connection->used_at = clock_steady();
    if (idle < IDLE_PER_PEER)
        g_queue_push_head(&client->idle, connection);
    else
        connection_free(connection);
}

/* The caller frees it. */
static char *explain(CURL *curl, CURLcode code, const GString *text)
{
    long failure = 0;
    curl_easy_getinfo(curl, CURLINFO_OS_ERRNO, &failure);
    if (code == CURLE_ABORTED_BY_CALLBACK)
        return g_strdup("it does not answer");
    if (code == CURLE_SSL_PINNEDPUBKEYNOTMATCH)
        return g_strdup("what answers there has another key");
    if (code != CURLE_OK)
        return g_strdup(code == CURLE_COULDNT_CONNECT && failure ? g_strerror((int)failure)
                                                                 : curl_easy_strerror(code));
    g_autofree char *refusal = g_utf8_make_valid(text->str, (gssize)MIN(text->len, REFUSAL_SHOWN));
    return status_of(curl) >= 400 ? text_printable(refusal) : g_strdup("its reply is malformed");
}

int peer_client_send(struct peer_client *client, const struct peer_exchange *exchange,
                     json_t **reply, struct error *error)
{
    *reply = NULL;
    g_autofree char *body = json_dumps(exchange->request, JSON_COMPACT);
    if (!body)
        return error_set(error, -EILSEQ, "a name is not UTF-8");
    g_autoptr(GString) text = g_string_new(NULL);
    /* The wait for a connection counts, or reads of a dead peer would each wait in turn. */
    int64_t began = clock_steady();
    uint64_t received = client->received;
    struct connection *connection = take(client, exchange);
    CURL *curl = connection->curl;
    struct transfer transfer = {client, exchange, connection, text,
                                .heard_at = received == client->received ? began : clock_steady()};
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, exchange->write ? (long)PIECE : CURL_MAX_WRITE_SIZE);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    CURLcode code = client->cancelled ? CURLE_ABORTED_BY_CALLBACK : curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L);

    long status = code == CURLE_OK ? status_of(curl) : 0;
    *reply = status == 200 ? peer_parse(text->str, text->len) : NULL;
    bool whole =
        *reply || (status == 206 && exchange->write && transfer.filled == exchange->length);
    g_autofree char *why = whole ? NULL : explain(curl, code, text);
    give_back(client, exchange, connection);
    if (whole || transfer.failure < 0)
        return whole ? 0 : error_system(error, transfer.failure, "cannot store what was read");
    g_autofree char *name = roster_describe(client->roster, exchange->rank);
    return error_set(error, PEER_UNREACHABLE, "cannot reach %s: %s", name, why);
}
