/* Finishing one run. */
#pragma once

#include "admin/cost/prices.h"
#include "cli/client.h"
#include "formats/export/export.h"

struct finish_arguments {
    struct arguments common;
    char *best;
    char *key;
    enum export_dtype dtype;
    bool keep_optimizer;
    bool dry_run;
    bool force;
    bool recursive;
    int64_t idle_for;
};

struct finish_request {
    const struct finish_arguments *arguments;
    const struct prices *prices;
    int64_t deadline; /* or CONTROL_NO_TIMEOUT */
    bool evicts;      /* frees the local copies as it goes, to leave room for the next run */
};

/* `*report` is from finish_report(), and is the caller's. */
int finish_run(const struct finish_request *request, const char *path, json_t **report,
               struct error *error);
