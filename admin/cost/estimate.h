/* Estimates the size and cost of a planned run. */
#pragma once

#include <jansson.h>

#include "admin/cost/prices.h"

/* Checkpoint bytes for each parameter. The low figure is the weights and Adam's two moments in
 * fp32, and the high one allows for further copies. */
#define ESTIMATE_LOW_BYTES 12
#define ESTIMATE_HIGH_BYTES 16

struct plan {
    double parameters;
    int64_t save_every;
    int64_t duration; /* at least `save_every` */
    unsigned keep;
    unsigned mirror_every;
    unsigned retain; /* the saves that the framework's rotation leaves; 0 for all */
    int64_t trash;
    int64_t versions; /* how long the bucket keeps what is deleted */
    unsigned runs;
};

/* The result is the caller's. docs/cost.md describes it. */
json_t *estimate_new(const struct plan *plan, const struct prices *prices);
