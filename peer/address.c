#include "peer/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdint.h>

#include "base/scope.h"
#include "base/socket.h"

/* A guest's join must not make a root daemon take a privileged port. */
#define FIRST_PORT 1024

typedef struct addrinfo addrinfo;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(addrinfo, freeaddrinfo)
typedef struct ifaddrs ifaddrs;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(ifaddrs, freeifaddrs)

/* `*port` points into `text`, and is NULL if it has none. The caller frees the host. */
static char *split(const char *text, const char **port)
{
    const char *colon = strrchr(text, ':');
    bool has_port = colon && (colon == strchr(text, ':') || colon[-1] == ']');
    *port = has_port ? colon + 1 : NULL;
    char *host = g_strndup(text, has_port ? (size_t)(colon - text) : strlen(text));
    return g_strstrip(g_strdelimit(host, "[]", ' '));
}

/* With a NULL `port`, it takes the socket address's own. */
static char *format(const struct sockaddr *place, const char *port)
{
    bool six = place->sa_family == AF_INET6;
    char host[NI_MAXHOST] = "";
    char own[NI_MAXSERV] = "";
    (void)getnameinfo(place, six ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in), host,
                      sizeof host, own, sizeof own, NI_NUMERICHOST | NI_NUMERICSERV);
    return g_strconcat(six ? "[" : "", host, six ? "]:" : ":", port ? port : own, NULL);
}

/* A list of prefixes. A leading ^ excludes them, and a leading = asks for whole names. */
static bool is_listed(const char *name, const char *interfaces)
{
    bool excludes = *interfaces == '^';
    bool exact = interfaces[excludes] == '=';
    g_auto(GStrv) patterns = g_strsplit(interfaces + excludes + exact, ",", -1);
    for (char **pattern = patterns; *pattern; pattern++)
        if (*g_strstrip(*pattern) &&
            (exact ? g_str_equal(name, *pattern) : g_str_has_prefix(name, *pattern)))
            return !excludes;
    return excludes;
}

/* Higher is better, and 0 is of no use to another node. */
static int rate(const struct sockaddr *place)
{
    if (place && place->sa_family == AF_INET) {
        uint32_t host = ntohl(((const struct sockaddr_in *)place)->sin_addr.s_addr);
        return host == INADDR_ANY ? 0 : host >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET ? 2 : 4;
    }
    if (!place || place->sa_family != AF_INET6)
        return 0;
    const struct in6_addr *host = &((const struct sockaddr_in6 *)place)->sin6_addr;
    if (IN6_IS_ADDR_UNSPECIFIED(host) || IN6_IS_ADDR_LINKLOCAL(host))
        return 0;
    return IN6_IS_ADDR_LOOPBACK(host) ? 1 : 3;
}

static int choose_interface(const char *interfaces, const char *port, char **address,
                            struct error *error)
{
    g_autoptr(ifaddrs) all = NULL;
    if (getifaddrs(&all) < 0)
        return error_system(error, -errno, "cannot list the network interfaces");
    const struct sockaddr *best = NULL;
    for (const struct ifaddrs *at = all; at; at = at->ifa_next)
        if (at->ifa_flags & IFF_UP && is_listed(at->ifa_name, interfaces) &&
            rate(at->ifa_addr) > rate(best))
            best = at->ifa_addr;
    if (!best)
        return error_set(error, -EADDRNOTAVAIL,
                         "no interface of NCCL_SOCKET_IFNAME=%s has an address; " ADDRESS_ADVICE,
                         interfaces);
    *address = format(best, port);
    return 0;
}

static int choose_host(const char *host, const char *port, char **address, struct error *error)
{
    g_autoptr(addrinfo) places = NULL;
    int code = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &places);
    const struct sockaddr *best = NULL;
    for (const struct addrinfo *at = places; at; at = at->ai_next)
        best = rate(at->ai_addr) > rate(best) ? at->ai_addr : best;
    if (!best)
        return error_set(error, -EADDRNOTAVAIL,
                         "'%s' is no address for peers (%s); " ADDRESS_ADVICE, host,
                         code ? gai_strerror(code) : "other nodes cannot connect to it");
    *address = format(best, port);
    return 0;
}

int address_choose(const char *given, const char *interfaces, char **address, struct error *error)
{
    const char *port;
    g_autofree char *host = split(given ? given : "", &port);
    if (port && !g_ascii_string_to_unsigned(port, 10, FIRST_PORT, UINT16_MAX, NULL, NULL))
        return error_set(error, -EINVAL, "--peer-address: '%s' is not a port from %d to %d", port,
                         FIRST_PORT, UINT16_MAX);
    port = port ? port : "0";
    if (!*host && interfaces)
        return choose_interface(interfaces, port, address, error);
    return choose_host(*host ? host : g_get_host_name(), port, address, error);
}

static struct addrinfo *parse(const char *address)
{
    const char *port;
    g_autofree char *host = split(address, &port);
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,
                             .ai_socktype = SOCK_STREAM};
    struct addrinfo *place = NULL;
    return port && getaddrinfo(host, port, &hints, &place) == 0 ? place : NULL;
}

bool address_is_valid(const char *address)
{
    g_autoptr(addrinfo) place = parse(address);
    g_autofree char *plain = place ? format(place->ai_addr, NULL) : NULL;
    return g_strcmp0(plain, address) == 0 && !strchr(address, '%');
}

int address_listen(const char *address, char **bound, struct error *error)
{
    g_autoptr(addrinfo) place = parse(address);
    auto_close int fd = place ? socket_listen(place, SOMAXCONN) : -EINVAL;
    struct sockaddr_storage own = {0};
    if (fd < 0 || getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) < 0) {
        int rc = fd < 0 ? fd : -errno;
        return error_set(error, rc, "cannot listen for peers on %s (%s); " ADDRESS_ADVICE, address,
                         g_strerror(-rc));
    }
    *bound = format((struct sockaddr *)&own, NULL);
    return steal_fd(&fd);
}
