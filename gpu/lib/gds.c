#include "gds.h"

#include <string.h>
#include <unistd.h>

static int check(CUfileError_t result, const char *call, struct ckptfs_gpu_error *error)
{
    if (result.err == CU_FILE_SUCCESS)
        return 0;
    return fail(error, -EIO, "%s gave error %d; see cufile.log", call, result.err);
}

static int find_calls(void *library, void *context, struct ckptfs_gpu_error *error)
{
    struct gds *calls = context;
    return (library CUFILE_CALLS(AND_FIND_CALL)) ? 0 : -ENODEV;
}

int gds_open(struct gds *calls, bool need_dma, struct ckptfs_gpu_error *error)
{
    /* Check for the device first, because starting cuFile takes time and leaves a log in the
     * working directory. */
    bool has_device = access("/dev/nvidia-fs0", F_OK) == 0;
    /* If the driver is loaded but its device is missing, as is common in containers,
     * cuFileDriverOpen() closes the process's stdin. */
    if (!has_device && access("/proc/driver/nvidia-fs", F_OK) == 0)
        return fail(error, -ENODEV,
                    "the nvidia-fs driver is loaded, but /dev/nvidia-fs0 is missing");
    if (!has_device && need_dma)
        return fail(error, -ENODEV, "the nvidia-fs driver is not loaded");
    static const char *const names[] = {"libcufile.so.0", NULL};
    if (library_load("CKPTFS_GPU_CUFILE", names, find_calls, calls, error) < 0)
        return -ENODEV;

    CUfileError_t opened = calls->cuFileDriverOpen();
    if (opened.err != CU_FILE_DRIVER_ALREADY_OPEN && check(opened, "cuFileDriverOpen", error) < 0)
        return -EIO;
    /* Leave spare room: the call is not told the struct's size, and a later cuFile might write a
     * larger one. */
    CUfileDrvProps_t properties[8] = {0};
    int rc =
        check(calls->cuFileDriverGetProperties(properties), "cuFileDriverGetProperties", error);
    calls->reaches = properties->nvfs.dstatusflags;
    return rc;
}

int gds_register_file(const struct gds *calls, int fd, CUfileHandle_t *handle,
                      struct ckptfs_gpu_error *error)
{
    CUfileDescr_t description = {.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD, .handle.fd = fd};
    return check(calls->cuFileHandleRegister(handle, &description), "cuFileHandleRegister", error);
}

int gds_register_buffer(const struct gds *calls, void *buffer, size_t size,
                        struct ckptfs_gpu_error *error)
{
    return check(calls->cuFileBufRegister(buffer, size, 0), "cuFileBufRegister", error);
}

int gds_read(const struct gds *calls, CUfileHandle_t handle, void *buffer, uint64_t offset,
             size_t needed, struct ckptfs_gpu_error *error)
{
    ssize_t done = calls->cuFileRead(handle, buffer, roundup(needed, ALIGNMENT), (off_t)offset, 0);
    if (done == -1)
        return fail(error, -EIO, "cuFileRead failed: %s", strerror(errno));
    if (done < 0)
        return check((CUfileError_t){.err = (int)-done}, "cuFileRead", error);
    if ((size_t)done < needed)
        return fail(error, -EIO, "cuFileRead gave %zd of %zu bytes", done, needed);
    return 0;
}
