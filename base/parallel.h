#pragma once

#include <stddef.h>

#include "base/error.h"

typedef int parallel_task(void *context, size_t index, struct error *error);

/* Runs task(context, 0 .. count-1) in index order on up to `width` threads, the caller's included.
 * After a failure no more are started. Returns the first failure once all have stopped. */
int parallel_run(size_t count, unsigned width, parallel_task *task, void *context,
                 struct error *error);
/* The same, on threads with low CPU and I/O priority. The caller only waits, and keeps its own
 * priority. */
int parallel_run_gently(size_t count, unsigned width, parallel_task *task, void *context,
                        struct error *error);

/* Gives those priorities to this thread and to the threads that it starts, for good. */
void parallel_become_gentle(void);

/* How many connections one direction of transfer uses: 32, and up to 128 with enough cores. */
unsigned parallel_connections(void);
