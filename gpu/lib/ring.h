/* Runs one read: reader threads fill the loader's slots, and the calling thread drains them.
 *
 * A slot goes from free to a reader, to filled, to copying, and is free again only once the event
 * behind its copies has passed. Only the calling thread uses the stream, so cudaStreamPerThread
 * means the caller's. For host memory a reader makes the copies itself.
 *
 * The first failure stops the readers. Copies that were queued are still waited for. */
#pragma once

#include "loader.h"

int ring_run(struct job *job, struct ckptfs_gpu_error *error);
