#include "fs/metrics_server.h"

#include <microhttpd.h>
#include <netdb.h>

#include "base/scope.h"
#include "base/socket.h"
#include "fs/control/commands.h"
#include "fs/metrics.h"

#define MAX_CONNECTIONS 64U
#define PATIENCE_SECONDS 30U

int metrics_listen(const char *address, struct error *error)
{
    const char *colon = strrchr(address, ':');
    const char *port = colon ? colon + 1 : address;
    g_autofree char *host =
        colon ? g_strndup(address, (size_t)(colon - address)) : g_strdup("127.0.0.1");
    g_strstrip(g_strdelimit(host, "[]", ' '));
    if (!g_ascii_string_to_unsigned(port, 10, 1, UINT16_MAX, NULL, NULL))
        return error_set(error, -EINVAL, "--metrics: '%s' is not PORT, HOST:PORT or :PORT",
                         address);

    struct addrinfo *places;
    struct addrinfo hints = {.ai_flags = AI_PASSIVE | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    int code = getaddrinfo(*host ? host : NULL, port, &hints, &places);
    if (code != 0)
        return error_set(error, -EINVAL, "--metrics: %s: %s", host, gai_strerror(code));
    int fd = socket_listen(places, (int)MAX_CONNECTIONS);
    freeaddrinfo(places);
    return fd < 0 ? error_system(error, fd, "--metrics: cannot listen on %s", address) : fd;
}

static enum MHD_Result answer(void *cache, struct MHD_Connection *connection, const char *url,
                              const char *method, const char *version G_GNUC_UNUSED,
                              const char *data G_GNUC_UNUSED, size_t *size,
                              void **state G_GNUC_UNUSED)
{
    *size = 0;
    json_auto_t *status = NULL;
    bool wanted =
        g_str_equal(url, "/metrics") && (g_str_equal(method, "GET") || g_str_equal(method, "HEAD"));
    if (wanted && control_status(cache, "", NULL, &status, NULL) < 0)
        return MHD_NO;
    g_autofree char *text =
        wanted ? metrics_render(status) : g_strdup("Only GET /metrics is served.\n");
    struct MHD_Response *response =
        MHD_create_response_from_buffer(strlen(text), text, MHD_RESPMEM_MUST_COPY);
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                            "text/plain; version=0.0.4; charset=utf-8");
    enum MHD_Result result =
        MHD_queue_response(connection, wanted ? MHD_HTTP_OK : MHD_HTTP_NOT_FOUND, response);
    MHD_destroy_response(response);
    return result;
}

int metrics_server_start(int listener, struct cache *cache, struct MHD_Daemon **server,
                         struct error *error)
{
    *server = MHD_start_daemon(MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, answer,
                               cache, MHD_OPTION_LISTEN_SOCKET, listener,
                               MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS,
                               MHD_OPTION_CONNECTION_TIMEOUT, PATIENCE_SECONDS, MHD_OPTION_END);
    return *server ? 0 : error_set(error, -EIO, "cannot start the server for --metrics");
}

void metrics_server_stop(struct MHD_Daemon *server)
{
    if (server)
        MHD_stop_daemon(server);
}
