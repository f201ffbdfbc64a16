/* Any range of a plan's output, without writing it. Thread-safe. */
#pragma once

#include "formats/export/plan.h"
#include "formats/export/slab.h"

struct reader;

/* It lasts as long as the process, and so must the plan. */
struct reader *reader_new(const struct plan *plan);
/* The range must lie within that file of `plan->files`, whose sources must be open. While reads go
 * on in order, other threads have a mount fetch what comes next. */
int reader_read(struct reader *reader, unsigned file, uint64_t offset, uint64_t length, char *out,
                struct slab_buffers *buffers, struct error *error);
/* Returns once those threads have stopped using the sources. No read may be in progress. */
void reader_rest(struct reader *reader);
