/* Everything about an export that can be known without reading a tensor. */
#pragma once

#include "formats/export/companions.h"

/* One file of the output. A file that is copied is one tensor of bytes, which has no name. */
struct output_file {
    char *name;
    GString *head;      /* all that comes before the tensors */
    GPtrArray *tensors; /* borrowed, in the order of their bytes */
    uint64_t data_size;
    struct tensor *copy; /* owned, or NULL */
};

static inline uint64_t output_file_size(const struct output_file *file)
{
    return file->head->len + file->data_size;
}

struct plan {
    struct catalog *catalog;
    char *key;                 /* under which the weights were found */
    const struct dtype *dtype; /* for floating-point tensors, or NULL to keep theirs */
    GPtrArray *files;          /* in the order of `result.files` */
    GPtrArray *companions;     /* the index too */
    struct export_result result;
};

void plan_clear(struct plan *plan);
#define auto_plan __attribute__((cleanup(plan_clear)))

/* As the first half of plan_make(), into a zeroed plan: the catalog, with roles and fates, from
 * metadata alone. After EXPORT_AMBIGUOUS the catalog may be set, with no weights in it. */
int plan_survey(struct plan *plan, const char *checkpoint, const struct export_options *options,
                struct error *error);
/* On success the weights are complete as far as the metadata shows, and their files are open. */
int plan_make(struct plan *plan, const char *checkpoint, const struct export_options *options,
              struct error *error);

/* As a tensor is written. */
const struct dtype *plan_dtype(const struct plan *plan, const struct tensor *tensor);
uint64_t plan_bytes(const struct plan *plan, const struct tensor *tensor);
