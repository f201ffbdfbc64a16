/* The types and constants of cudart and cuFile that are used here, under NVIDIA's names, so that no
 * toolkit is needed to build. tests/declarations.c compares each with the real headers. */
#pragma once

#include <stddef.h>

typedef enum {
    cudaSuccess = 0,
    cudaErrorMemoryAllocation = 2,
    cudaErrorInsufficientDriver = 35,
    cudaErrorNoDevice = 100,
} cudaError_t;

enum cudaMemcpyKind {
    cudaMemcpyHostToDevice = 1,
    cudaMemcpyDeviceToDevice = 3,
};

enum cudaStreamCaptureMode {
    cudaStreamCaptureModeRelaxed = 2,
};

enum {
    cudaHostAllocDefault = 0,
    cudaEventDisableTiming = 2,
};

typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;

enum {
    CU_FILE_SUCCESS = 0,
    CU_FILE_DRIVER_ALREADY_OPEN = 5026,
    CU_FILE_HANDLE_TYPE_OPAQUE_FD = 1,
};

/* The bits of `dstatusflags`. */
enum {
    CU_FILE_LUSTRE_SUPPORTED = 0,
    CU_FILE_WEKAFS_SUPPORTED = 1,
    CU_FILE_NFS_SUPPORTED = 2,
    CU_FILE_GPFS_SUPPORTED = 3,
    CU_FILE_NVME_SUPPORTED = 4,
    CU_FILE_NVMEOF_SUPPORTED = 5,
    CU_FILE_SCSI_SUPPORTED = 6,
    CU_FILE_BEEGFS_SUPPORTED = 9,
    CU_FILE_NVME_P2P_SUPPORTED = 11,
};

typedef void *CUfileHandle_t;

typedef struct {
    int err;
    int cu_err;
} CUfileError_t;

typedef struct {
    int type;
    union {
        int fd;
        void *handle;
    } handle;
    const void *fs_ops;
} CUfileDescr_t;

typedef struct {
    struct {
        unsigned versions[2];
        size_t sizes[2];
        unsigned dstatusflags; /* a bit for each kind of storage that DMA can reach */
        unsigned dcontrolflags;
    } nvfs;
    unsigned rest[6];
} CUfileDrvProps_t;
