#include "slot.h"

#include <string.h>

void slot_copy_now(const struct job *job, const struct slot *slot)
{
    const struct copy *copies = job->plan.copies + slot->piece->first_copy;
    for (const struct copy *copy = copies; copy < copies + slot->piece->copy_count; copy++)
        memcpy(copy->destination, slot->host + copy->at, copy->length);
}

int slot_start_copies(const struct job *job, struct slot *slot, struct ckptfs_gpu_error *error)
{
    const struct cudart *cuda = &job->loader->cuda;
    const char *start = slot->on_device ? slot->device : slot->host;
    enum cudaMemcpyKind kind = slot->on_device ? cudaMemcpyDeviceToDevice : cudaMemcpyHostToDevice;
    cudaError_t result = cudaSuccess;
    if (!slot->drained) {
        cudaEvent_t event = NULL;
        result = cuda->cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
        slot->drained = result == cudaSuccess ? event : NULL;
    }
    const struct copy *copies = job->plan.copies + slot->piece->first_copy;
    for (size_t i = 0; result == cudaSuccess && i < slot->piece->copy_count; i++)
        result = cuda->cudaMemcpyAsync(copies[i].destination, start + copies[i].at,
                                       copies[i].length, kind, job->stream);
    if (result == cudaSuccess)
        result = cuda->cudaEventRecord(slot->drained, job->stream);
    return cudart_check(cuda, result, "start a copy to the GPU", error);
}

int slot_await_copies(const struct job *job, const struct slot *slot,
                      struct ckptfs_gpu_error *error)
{
    const struct cudart *cuda = &job->loader->cuda;
    return cudart_check(cuda, cuda->cudaEventSynchronize(slot->drained), "copy to the GPU", error);
}

void slot_clear(const struct ckptfs_gpu_loader *loader, struct slot *slot)
{
    const struct cudart *cuda = &loader->cuda;
    if (slot->drained)
        (void)cudart_check(cuda, cuda->cudaEventDestroy(slot->drained), "free an event", NULL);
    if (slot->device)
        (void)loader->gds.cuFileBufDeregister(slot->device);
}
