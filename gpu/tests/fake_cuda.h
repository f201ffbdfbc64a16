/* A stand-in for libcudart and libcufile, which the library loads as it would the real ones.
 *
 * A copy is made only when someone waits for it, the latest moment that CUDA allows, so a buffer
 * that is reused too early always gives wrong bytes. Device addresses cannot be dereferenced. A
 * call that breaks a rule of CUDA's or cuFile's aborts. There are two devices. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "nvidia_types.h"

/* Tests change this only between calls on the library. */
struct fake_cuda {
    const char *failing; /* the function that fails, or NULL for any */
    int countdown;       /* it fails on this call, counted from 1; 0 for never */
    bool keeps_failing;
    cudaError_t error; /* what a function of cudart fails with; 0 for cudaErrorUnknown */
    long read_result;  /* what cuFileRead fails with; 0 for -1 */
    int driver_version;
    bool compatibility_mode;      /* for NVMe; DMA then reaches only Lustre */
    void (*while_starting)(void); /* called by cuFileDriverOpen(), or NULL */

    int faults;        /* how many were injected */
    int live;          /* allocations, events, registrations and queued copies */
    int unread_errors; /* those that cudaGetLastError() has not cleared */
    size_t pinned_bytes;
    int pinnings;
    int most_queued;     /* events that were recorded and not passed, at one time */
    cudaStream_t stream; /* of the last copy */
    int device;          /* likewise */
};

extern struct fake_cuda fake_cuda;

/* Makes host memory stand for the GPU's. */
void *fake_cuda_device_address(void *memory);
