/* GPUDirect Storage, through cuFile. Any thread that has selected the GPU may make these calls.
 * After a failure here the read falls back to another method, and the error goes in the report. */
#pragma once

#include "nvidia_calls.h"
#include "nvidia_types.h"
#include "support.h"

struct gds {
    CUFILE_CALLS(CALL_POINTER)
    unsigned reaches; /* the kinds of storage, as in storage.h */
};

/* With `need_dma`, fails unless the nvidia-fs driver is there, since copies through host memory are
 * no better than the other methods. cuFile's driver is never closed, because other code in the
 * process may be using it. */
int gds_open(struct gds *calls, bool need_dma, struct ckptfs_gpu_error *error);
/* `fd` has O_DIRECT. */
int gds_register_file(const struct gds *calls, int fd, CUfileHandle_t *handle,
                      struct ckptfs_gpu_error *error);
int gds_register_buffer(const struct gds *calls, void *buffer, size_t size,
                        struct ckptfs_gpu_error *error);
/* Reads at least `needed` bytes at an aligned offset into a registered buffer, in whole blocks. */
int gds_read(const struct gds *calls, CUfileHandle_t handle, void *buffer, uint64_t offset,
             size_t needed, struct ckptfs_gpu_error *error);
