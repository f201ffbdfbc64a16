#include "peer/server.h"

#include <gnutls/gnutls.h>
#include <microhttpd.h>

#include "base/scope.h"
#include "peer/message.h"

#define CONNECTIONS_PER_NODE 16U
#define SPARE_CONNECTIONS 256U
/* How long a connection may be idle before its key is known, and afterwards. */
#define STRANGER_SECONDS 5U
#define PEER_SECONDS 30U
#define THREAD_STACK ((size_t)1 << 20)
#define STREAM_BUFFER ((size_t)256 << 10)
#define CIPHERS "NORMAL:-VERS-ALL:+VERS-TLS1.3:-CIPHER-ALL:+AES-128-GCM:+AES-256-GCM"

struct peer_server {
    struct MHD_Daemon *daemon;
    const struct roster *roster;
    peer_handler *handler;
    void *context;
};

struct connection {
    int rank; /* -1 until its key is known */
    GByteArray *body;
};

static void on_connection(void *unused G_GNUC_UNUSED, struct MHD_Connection *http G_GNUC_UNUSED,
                          void **slot, enum MHD_ConnectionNotificationCode event)
{
    struct connection *connection = *slot;
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        *slot = g_memdup2(&(struct connection){-1, NULL}, sizeof *connection);
    } else if (connection) {
        g_clear_pointer(&connection->body, g_byte_array_unref);
        g_free(connection);
    }
}

/* The handshake has shown that the client has the secret key of its certificate. */
static int identify(const struct peer_server *server, struct MHD_Connection *http)
{
    gnutls_session_t session =
        MHD_get_connection_info(http, MHD_CONNECTION_INFO_GNUTLS_SESSION)->tls_session;
    unsigned count = 0;
    const gnutls_datum_t *chain = gnutls_certificate_get_peers(session, &count);
    g_autofree char *fingerprint =
        chain && count > 0 ? peer_fingerprint(chain->data, chain->size) : NULL;
    int rank = fingerprint ? roster_find(server->roster, fingerprint) : -1;
    if (rank >= 0)
        MHD_set_connection_option(http, MHD_CONNECTION_OPTION_TIMEOUT, PEER_SECONDS);
    return rank;
}

/* Takes `response`. */
static enum MHD_Result respond(struct MHD_Connection *http, unsigned status,
                               struct MHD_Response *response)
{
    enum MHD_Result result = MHD_queue_response(http, status, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result respond_with_text(struct MHD_Connection *http, unsigned status,
                                         const char *text)
{
    return respond(
        http, status,
        MHD_create_response_from_buffer(strlen(text), (char *)text, MHD_RESPMEM_MUST_COPY));
}

static enum MHD_Result begin(const struct peer_server *server, struct MHD_Connection *http,
                             struct connection *connection, const char *url, const char *method)
{
    if (connection->rank < 0 && (connection->rank = identify(server, http)) < 0)
        return respond_with_text(http, MHD_HTTP_FORBIDDEN, "it does not know this node's key");
    if (!g_str_equal(url, PEER_URL_PATH) || !g_str_equal(method, MHD_HTTP_METHOD_POST))
        return respond_with_text(http, MHD_HTTP_NOT_FOUND,
                                 "it serves only POST " PEER_URL_PATH "; upgrade ckptfs there");
    const char *length =
        MHD_lookup_connection_value(http, MHD_HEADER_KIND, MHD_HTTP_HEADER_CONTENT_LENGTH);
    if (!length || !g_ascii_string_to_unsigned(length, 10, 0, PEER_MAX_REQUEST, NULL, NULL))
        return respond_with_text(http, 413, "the request is too large, or has no length");
    g_clear_pointer(&connection->body, g_byte_array_unref);
    connection->body = g_byte_array_new();
    return MHD_YES;
}

static ssize_t read_stream(void *context, uint64_t offset, char *buffer, size_t room)
{
    const struct peer_stream *stream = context;
    size_t length = MIN(room, stream->length - offset);
    return stream->read(stream->context, offset, buffer, length) < 0
               ? MHD_CONTENT_READER_END_WITH_ERROR
               : (ssize_t)length;
}

static void close_stream(void *context)
{
    g_autofree struct peer_stream *stream = context;
    stream->close(stream->context);
}

static enum MHD_Result finish(const struct peer_server *server, struct MHD_Connection *http,
                              struct connection *connection)
{
    g_autoptr(GByteArray) body = g_steal_pointer(&connection->body);
    json_auto_t *request = peer_parse((const char *)body->data, body->len);
    if (!request)
        return respond_with_text(http, MHD_HTTP_BAD_REQUEST, "the request is no JSON object");
    struct peer_stream stream = {0};
    json_auto_t *reply =
        server->handler(server->context, (unsigned)connection->rank, request, &stream);
    if (stream.read)
        return respond(http, MHD_HTTP_PARTIAL_CONTENT,
                       MHD_create_response_from_callback(stream.length, STREAM_BUFFER, read_stream,
                                                         g_memdup2(&stream, sizeof stream),
                                                         close_stream));
    g_autofree char *text = json_dumps(reply, JSON_COMPACT);
    return text ? respond_with_text(http, MHD_HTTP_OK, text) : MHD_NO;
}

static enum MHD_Result on_request(void *server, struct MHD_Connection *http, const char *url,
                                  const char *method, const char *version G_GNUC_UNUSED,
                                  const char *data, size_t *size, void **state)
{
    struct connection *connection =
        MHD_get_connection_info(http, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (!*state) {
        *state = connection;
        return begin(server, http, connection, url, method);
    }
    if (!connection->body || connection->body->len + *size > PEER_MAX_REQUEST)
        return MHD_NO;
    if (*size == 0)
        return finish(server, http, connection);
    g_byte_array_append(connection->body, (const guint8 *)data, (guint)*size);
    *size = 0;
    return MHD_YES;
}

int peer_server_start(int listener, const struct roster *roster, peer_handler *handler,
                      void *context, struct peer_server **server, struct error *error)
{
    g_autofree struct peer_server *made = g_new(struct peer_server, 1);
    *made = (struct peer_server){NULL, roster, handler, context};
    unsigned limit = SPARE_CONNECTIONS + CONNECTIONS_PER_NODE * roster->nodes;
    /* Naming any certificate as trusted makes the library ask clients for theirs. It checks none.
     */
    made->daemon = MHD_start_daemon(
        MHD_USE_TLS | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_ITC, 0,
        NULL, NULL, on_request, made, MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_HTTPS_MEM_KEY,
        roster->key.secret, MHD_OPTION_HTTPS_MEM_CERT, roster->key.certificate,
        MHD_OPTION_HTTPS_MEM_TRUST, roster->key.certificate, MHD_OPTION_HTTPS_PRIORITIES, CIPHERS,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, NULL, MHD_OPTION_CONNECTION_LIMIT, limit,
        MHD_OPTION_CONNECTION_TIMEOUT, STRANGER_SECONDS, MHD_OPTION_THREAD_STACK_SIZE, THREAD_STACK,
        MHD_OPTION_END);
    if (!made->daemon)
        return error_set(error, -EIO, "cannot start the server for peers; libmicrohttpd needs TLS");
    *server = g_steal_pointer(&made);
    return 0;
}

void peer_server_stop(struct peer_server *server)
{
    if (!server)
        return;
    /* Without this, the library would close the listening socket. */
    (void)MHD_quiesce_daemon(server->daemon);
    MHD_stop_daemon(server->daemon);
    g_free(server);
}
