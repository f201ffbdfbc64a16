#include "cudart.h"

int cudart_check(const struct cudart *calls, cudaError_t result, const char *action,
                 struct ckptfs_gpu_error *error)
{
    if (result == cudaSuccess)
        return 0;
    /* Clear the error, or the application would see it after its next kernel launch. */
    (void)calls->cudaGetLastError();
    return fail(error, result == cudaErrorMemoryAllocation ? -ENOMEM : -EIO,
                "cannot %s: %s (CUDA error %d)", action, calls->cudaGetErrorString(result), result);
}

int cudart_select(const struct cudart *calls, int device, struct ckptfs_gpu_error *error)
{
    return cudart_check(calls, calls->cudaSetDevice(device), "use the GPU", error);
}

static int find_device(const struct cudart *calls, int device, struct ckptfs_gpu_error *error)
{
    int count = 0, driver = 0;
    cudaError_t result = calls->cudaGetDeviceCount(&count);
    int rc = cudart_check(calls, result, "start CUDA", error);
    /* The runtime reports a missing driver as one that is too old. */
    if (result == cudaErrorInsufficientDriver &&
        calls->cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0)
        return fail(error, -ENODEV,
                    "no NVIDIA driver is installed, or this container was not given it");
    if (result == cudaErrorNoDevice)
        return fail(error, -ENODEV, "no GPU is visible; see nvidia-smi and CUDA_VISIBLE_DEVICES");
    if (rc < 0)
        return -ENODEV;
    if (device >= count)
        return fail(error, -ENODEV, "there is no GPU %d: this process sees %d", device, count);
    return 0;
}

int cudart_open(struct cudart *calls, int device, struct ckptfs_gpu_error *error)
{
    static const char *const names[] = {"libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0",
                                        "libcudart.so", NULL};
    struct ckptfs_gpu_error cause;
    void *library = library_load("CKPTFS_GPU_CUDART", names, &cause);
    if (!library)
        return fail(error, -ENODEV, "no CUDA runtime: %s", cause.message);
    if (!(library CUDART_CALLS(AND_FIND_CALL)))
        return -ENODEV;
    int rc = find_device(calls, device, error);
    return rc < 0 ? rc : cudart_select(calls, device, error);
}
