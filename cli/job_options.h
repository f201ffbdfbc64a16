/* The options of `join`, which `run` takes too. */
#pragma once

#include <jansson.h>

#include "cli/command.h"

struct job_arguments {
    struct arguments common;
    char *job;
    char *nodes;
    char *rank;
    bool peers;
    char *peer_address;
    char *replicas;
    uint64_t peer_bandwidth;
};

extern const struct option_spec job_options[];

/* Whether a flag or a variable gives the number of nodes. */
bool job_has_size(const struct job_arguments *arguments);
/* The options for cache_join(), the caller's. NULL for a usage error. */
json_t *job_describe(const struct job_arguments *arguments, struct error *error);
