/* What storage costs, in dollars. Pure functions of a price list; cli/prices.h reads one from a
 * file. */
#pragma once

#include <stdint.h>

#include "backends/store_class.h"
#include "base/clock.h"

#define PRICE_MONTH (30 * DAY)

struct class_prices {
    double storage; /* a GB for a month */
    double put;     /* 1,000 writes, copies or transitions into the class */
    double get;     /* 1,000 reads */
    /* A GB read or restored, and 1,000 restores. A class that needs no restore has only
     * STORE_TIER_STANDARD. */
    double retrieval[STORE_TIER_COUNT];
    double restore[STORE_TIER_COUNT];
    int64_t minimum_duration; /* an object that leaves sooner is billed for the rest */
    uint64_t minimum_size;    /* a smaller object is billed as this large */
};

struct prices {
    uint64_t gb; /* bytes in a billed GB */
    struct class_prices classes[STORE_CLASS_COUNT];
};

extern const struct prices default_prices;

/* A month of so many bytes, without the surcharges of small objects. */
double price_month(const struct prices *prices, enum store_class storage, double bytes);
/* A month of one object, with its class's minimum size and overhead. */
double price_object_month(const struct prices *prices, enum store_class storage, uint64_t size);
/* The fee for deleting or moving an object that has been in its class for `age`. */
double price_early_removal(const struct prices *prices, enum store_class storage, uint64_t size,
                           int64_t age);
double price_puts(const struct prices *prices, enum store_class storage, double requests);
/* Reading objects that can be read, with one request for each. */
double price_read(const struct prices *prices, enum store_class storage, uint64_t bytes,
                  uint64_t objects);

struct restore_quote {
    double retrieval;
    double requests;
    double copy; /* the readable copy, which is billed as standard storage while it lasts */
    double total;
    int64_t delay; /* the longest that it usually takes */
};

/* False if the class has no such tier. All is 0 for a class that is never cold. */
bool price_restore(const struct prices *prices, enum store_class storage, enum store_tier tier,
                   uint64_t bytes, uint64_t objects, unsigned days, struct restore_quote *quote);

/* "$1,932.00", "$0.04" or "<$0.01". The caller frees it. */
char *price_text(double dollars);
