/* A store in memory, which many simulated nodes reach, each through a view of its own. */
#pragma once

#include <pthread.h>

#include "backends/store.h"

struct memory {
    pthread_mutex_t lock;
    GTree *objects;
    GHashTable *attempts; /* how often each node has asked for each key */
    uint32_t seed;
    unsigned failure_percent; /* half of these requests take effect all the same */
    uint64_t requests;        /* a listing counts one for each 1,000 keys, as on S3 */
};

struct memory_view {
    struct store store;
    struct memory *memory;
    unsigned node;
    bool reliable;
    /* The number of requests, counted in `store.requests`, after which all are lost. */
    uint64_t cut_off_after;
};

void memory_init(struct memory *memory, uint32_t seed);
void memory_clear(struct memory *memory);
/* Closing the store does nothing, so a view can be used again. */
void memory_view_init(struct memory_view *view, struct memory *memory, unsigned node);
/* The number of keys that start with `prefix`. */
unsigned memory_count(struct memory *memory, const char *prefix);
