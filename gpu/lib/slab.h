/* The memory of the ring: one allocation on the host, and for cuFile one on the GPU. Each is made
 * when a slot first needs it, and stays until the loader is closed. */
#pragma once

#include "loader.h"

/* Each gives the slot its buffer, unless it has it already. Thread-safe. */
int slab_need_host(struct ckptfs_gpu_loader *loader, struct slot *slot,
                   struct ckptfs_gpu_error *error);
int slab_need_device(struct ckptfs_gpu_loader *loader, struct slot *slot,
                     struct ckptfs_gpu_error *error);

/* After slot_clear() of every slot. */
void slabs_free(struct ckptfs_gpu_loader *loader);
