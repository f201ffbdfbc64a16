/* What the scheduler, the workers and --on-commit share. The cache's lock guards it. */
#pragma once

#include "cache/model/state.h"

enum lane {
    LANE_BULK,  /* saves with data to send, one at a time */
    LANE_SMALL, /* all else */
    LANE_COUNT,
};

struct rate {
    uint64_t counted; /* at the last sample */
    double bytes_per_second;
};

struct mirror {
    GQueue queues[LANE_COUNT]; /* references to units */
    pthread_cond_t worker_wake;
    GQueue commits; /* absolute paths, for --on-commit */
    bool mounted;   /* whether those paths can be read now */
    struct rate upload_rate;
    struct rate download_rate;
    int64_t rates_at;
};

struct mirror *mirror_new(void);
void mirror_free(struct mirror *mirror);
