/* One HTTP exchange on a pooled connection. The calling thread drives its own libcurl multi handle,
 * so TLS, checksums and file I/O spread over as many cores as there are callers. */
#pragma once

#include <curl/curl.h>

#include "backends/store.h"
#include "base/pace.h"

struct http_pool {
    const char *ca_bundle;   /* borrowed; may be NULL */
    _Atomic bool lazy_trust; /* see set_trust() */
    pthread_mutex_t mutex;
    GQueue idle; /* under `mutex`; the most recently used comes first */
};

void http_pool_init(struct http_pool *pool, const char *ca_bundle);
void http_pool_destroy(struct http_pool *pool);

struct http_exchange;

/* Is given the body of a 2xx reply, from `exchange->received` on. A failure ends the exchange. */
typedef int http_receiver(struct http_exchange *exchange, const char *data, size_t length);

struct http_exchange {
    /* Set by the caller, and borrowed. */
    const char *method;
    const char *url;
    GPtrArray *header_lines;
    const struct store_body *body;  /* or NULL */
    _Atomic uint64_t *sent_counter; /* if NULL, the body is neither counted nor rate-limited */
    struct pace *pace;
    http_receiver *receiver;
    void *context;
    int64_t stall_limit;  /* gives up after this long without moving a byte */
    int64_t answer_limit; /* the same before the reply's first byte, or 0 */
    bool direct;          /* never through a proxy */

    /* The outcome. */
    CURLcode result; /* CURLE_OPERATION_TIMEDOUT after a stall */
    char detail[CURL_ERROR_SIZE];
    int local_failure; /* -ECANCELED, or from reading the body, or from the receiver */
    int status;        /* 0 if no final reply came */
    GHashTable *headers;
    GString *error_page; /* the start of the body of any other reply than 2xx */
    uint64_t sent;
    uint64_t received;
    uint32_t sent_crc32c;
    int64_t answer_time; /* until the reply's status came, or 0 */
    int64_t last_moved;  /* steady time at which `sent` or `received` last grew */
};

/* The last bytes of a body that fails its CRC are held back, so no server can store it. The caller
 * clears `exchange` afterwards. */
void http_perform(struct http_pool *pool, struct http_exchange *exchange);
void http_exchange_clear(struct http_exchange *exchange);

/* How far the reply's date is ahead of this machine's clock; false if it has none. */
bool http_clock_offset(const struct http_exchange *exchange, int64_t *offset);
/* A reply's header by its lower-case name, or NULL. */
const char *http_header(const struct http_exchange *exchange, const char *name);
