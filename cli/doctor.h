/* The checks of `ckptfs doctor`. Each appends {check, result, detail, remedy} to `findings`. */
#pragma once

#include <jansson.h>

#include "backends/store.h"

enum finding {
    FINDING_OK,
    FINDING_SKIPPED,
    FINDING_WARNING,
    FINDING_FAILED,
};

/* `remedy` is NULL where all is well. */
void doctor_find(json_t *findings, const char *check, enum finding finding, const char *remedy,
                 const char *format, ...) G_GNUC_PRINTF(5, 6);

/* FUSE, passthrough, the disk that holds or would hold `cache`, and GPUDirect. */
void doctor_check_machine(json_t *findings, const char *cache);
/* Unless `read_only`, writes some small objects under .ckptfs/doctor/, and deletes them. */
void doctor_check_archive(json_t *findings, struct store *store, bool read_only);
