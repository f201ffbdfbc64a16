/* The copies out of one place in the ring. */
#pragma once

#include "loader.h"

/* Copies its piece into host memory. */
void slot_copy_now(const struct job *job, const struct slot *slot);
/* Queues the copies of its piece on the caller's stream. Some may be queued even after a
 * failure. */
int slot_start_copies(const struct job *job, struct slot *slot, struct ckptfs_gpu_error *error);
int slot_await_copies(const struct job *job, const struct slot *slot,
                      struct ckptfs_gpu_error *error);

void slot_clear(const struct ckptfs_gpu_loader *loader, struct slot *slot);
