#include "cudart.h"

#include <link.h>
#include <string.h>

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
        return result == cudaErrorInsufficientDriver ? LIBRARY_UNFIT : -ENODEV;
    if (device >= count)
        return fail(error, -ENODEV, "there is no GPU %d: this process sees %d", device, count);
    return 0;
}

struct search {
    struct cudart *calls;
    int device;
};

static int try_runtime(void *library, void *context, struct ckptfs_gpu_error *error)
{
    const struct search *search = context;
    struct cudart *calls = search->calls;
    return (library CUDART_CALLS(AND_FIND_CALL)) ? find_device(calls, search->device, error)
                                                 : -ENODEV;
}

/* Some wheels of PyTorch give theirs a name such as libcudart-d0da41ae.so.11.0. */
static int find_renamed(struct dl_phdr_info *library, size_t size, void *name)
{
    (void)size;
    if (!strstr(library->dlpi_name, "/libcudart-"))
        return 0;
    *(const char **)name = library->dlpi_name;
    return 1;
}

int cudart_open(struct cudart *calls, int device, struct ckptfs_gpu_error *error)
{
    const char *names[] = {
        "libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0", "libcudart.so", NULL, NULL};
    dl_iterate_phdr(find_renamed, &names[4]);
    struct ckptfs_gpu_error cause;
    int rc = library_load("CKPTFS_GPU_CUDART", names, try_runtime, &(struct search){calls, device},
                          &cause);
    if (rc < 0)
        return fail(error, -ENODEV, "%s%s", rc == -ENOENT ? "no CUDA runtime: " : "",
                    cause.message);
    return cudart_select(calls, device, error);
}

enum cudaStreamCaptureMode cudart_set_capture_mode(const struct cudart *calls,
                                                   enum cudaStreamCaptureMode mode)
{
    (void)cudart_check(calls, calls->cudaThreadExchangeStreamCaptureMode(&mode), "set a mode",
                       NULL);
    return mode;
}
