/* The functions that are looked up at run time, as X(result, name, parameters...). */
#pragma once

#include <sys/types.h>

#define CUDART_CALLS(X)                                                                \
    X(cudaError_t, cudaDriverGetVersion, int *)                                        \
    X(cudaError_t, cudaGetDeviceCount, int *)                                          \
    X(cudaError_t, cudaSetDevice, int)                                                 \
    X(cudaError_t, cudaThreadExchangeStreamCaptureMode, enum cudaStreamCaptureMode *)  \
    X(cudaError_t, cudaGetLastError, void)                                             \
    X(const char *, cudaGetErrorString, cudaError_t)                                   \
    X(cudaError_t, cudaHostAlloc, void **, size_t, unsigned)                           \
    X(cudaError_t, cudaFreeHost, void *)                                               \
    X(cudaError_t, cudaMalloc, void **, size_t)                                        \
    X(cudaError_t, cudaFree, void *)                                                   \
    X(cudaError_t, cudaMemcpyAsync, void *, const void *, size_t, enum cudaMemcpyKind, \
      cudaStream_t)                                                                    \
    X(cudaError_t, cudaStreamSynchronize, cudaStream_t)                                \
    X(cudaError_t, cudaEventCreateWithFlags, cudaEvent_t *, unsigned)                  \
    X(cudaError_t, cudaEventRecord, cudaEvent_t, cudaStream_t)                         \
    X(cudaError_t, cudaEventSynchronize, cudaEvent_t)                                  \
    X(cudaError_t, cudaEventDestroy, cudaEvent_t)

#define CUFILE_CALLS(X)                                                       \
    X(CUfileError_t, cuFileDriverOpen, void)                                  \
    X(CUfileError_t, cuFileDriverGetProperties, CUfileDrvProps_t *)           \
    X(CUfileError_t, cuFileHandleRegister, CUfileHandle_t *, CUfileDescr_t *) \
    X(void, cuFileHandleDeregister, CUfileHandle_t)                           \
    X(CUfileError_t, cuFileBufRegister, const void *, size_t, int)            \
    X(CUfileError_t, cuFileBufDeregister, const void *)                       \
    X(ssize_t, cuFileRead, CUfileHandle_t, void *, size_t, off_t, off_t)

#define CALL_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
/* Expands to `&& ...`, so it must follow a condition. It needs `library`, `calls` and `error` in
 * scope. */
#define AND_FIND_CALL(result, name, ...) &&library_find(library, #name, &calls->name, error)
