/* The CUDA runtime, loaded when it is first needed. */
#pragma once

#include "nvidia_calls.h"
#include "nvidia_types.h"
#include "support.h"

struct cudart {
    CUDART_CALLS(CALL_POINTER)
};

/* Loads the newest that the driver supports, and makes `device` current. -ENODEV, saying what is
 * missing, if that cannot be done. */
int cudart_open(struct cudart *calls, int device, struct ckptfs_gpu_error *error);
/* Every thread must do this before its first other call. */
int cudart_select(const struct cudart *calls, int device, struct ckptfs_gpu_error *error);
/* Returns the calling thread's mode before. In the relaxed one, its allocations and waits do not
 * spoil a graph that another thread is capturing. */
enum cudaStreamCaptureMode cudart_set_capture_mode(const struct cudart *calls,
                                                   enum cudaStreamCaptureMode mode);
/* Turns the result of a call into 0, or into -ENOMEM or -EIO and "cannot ACTION: ...". */
int cudart_check(const struct cudart *calls, cudaError_t result, const char *action,
                 struct ckptfs_gpu_error *error);
