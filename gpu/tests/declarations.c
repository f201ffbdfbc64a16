/* Prints every constant and layout that the library copies from NVIDIA's headers. Compiled with
 * -DREAL_HEADERS it must print the same, and it checks the type of each function. */
#include <stddef.h>
#include <stdio.h>

#include "nvidia_calls.h"

#ifdef REAL_HEADERS
#include <cuda_runtime_api.h>
#include <cufile.h>

#define TEXT(name) #name
/* A macro in the header would mean that the symbol has another name, such as NAME_v2. */
#define CHECK_CALL(result, name, ...)                                                           \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)), #name); \
    _Static_assert(sizeof #name == sizeof TEXT(name), #name " is a macro");
CUDART_CALLS(CHECK_CALL)
CUFILE_CALLS(CHECK_CALL)
#else
#include "nvidia_types.h"
#endif

#define SHOW(value) printf("%s %zu\n", #value, (size_t)(value))
#define SHOW_FIELD(type, field) \
    printf("%s.%s %zu+%zu\n", #type, #field, offsetof(type, field), sizeof(((type *)0)->field))

int main(void)
{
    SHOW(cudaSuccess);
    SHOW(cudaErrorMemoryAllocation);
    SHOW(cudaErrorInsufficientDriver);
    SHOW(cudaErrorNoDevice);
    SHOW(cudaMemcpyHostToDevice);
    SHOW(cudaMemcpyDeviceToDevice);
    SHOW(cudaHostAllocDefault);
    SHOW(cudaEventDisableTiming);
    SHOW(cudaStreamCaptureModeRelaxed);
    SHOW(sizeof(enum cudaStreamCaptureMode));
    SHOW(CU_FILE_SUCCESS);
    SHOW(CU_FILE_LUSTRE_SUPPORTED);
    SHOW(CU_FILE_WEKAFS_SUPPORTED);
    SHOW(CU_FILE_NFS_SUPPORTED);
    SHOW(CU_FILE_GPFS_SUPPORTED);
    SHOW(CU_FILE_NVME_SUPPORTED);
    SHOW(CU_FILE_NVMEOF_SUPPORTED);
    SHOW(CU_FILE_SCSI_SUPPORTED);
    SHOW(CU_FILE_BEEGFS_SUPPORTED);
    SHOW(CU_FILE_NVME_P2P_SUPPORTED);
    SHOW(CU_FILE_DRIVER_ALREADY_OPEN);
    SHOW(CU_FILE_HANDLE_TYPE_OPAQUE_FD);
    SHOW(sizeof(cudaError_t));
    SHOW(sizeof(enum cudaMemcpyKind));
    SHOW(sizeof(cudaStream_t));
    SHOW(sizeof(cudaEvent_t));
    SHOW(sizeof(CUfileHandle_t));
    SHOW(sizeof(CUfileError_t));
    SHOW(sizeof(CUfileDescr_t));
    SHOW(sizeof(CUfileDrvProps_t));
    SHOW_FIELD(CUfileError_t, err);
    SHOW_FIELD(CUfileError_t, cu_err);
    SHOW_FIELD(CUfileDescr_t, type);
    SHOW_FIELD(CUfileDescr_t, handle.fd);
    SHOW_FIELD(CUfileDescr_t, fs_ops);
    SHOW_FIELD(CUfileDrvProps_t, nvfs.dstatusflags);
    return 0;
}
