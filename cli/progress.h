/* A line on the terminal that shows how far long work has come. */
#pragma once

#include "cache/commands.h"

/* Zero it to begin. */
struct progress {
    char activity[32];
    int64_t started; /* when this activity was first reported */
    uint64_t first;  /* how much was done by then */
    bool shown;
};

/* Takes in a report made at `now`, and returns the line for it, which the caller frees. */
char *progress_describe(struct progress *progress, const struct cache_progress *report,
                        int64_t now);
/* For a cache_watch whose context is a `struct progress`. Draws on stderr. */
int progress_show(void *context, const struct cache_progress *report);
/* Erases the line. */
void progress_end(const struct progress *progress);
