#include "slab.h"

#include <stdlib.h>

/* The GPU pins its memory for DMA in pages of this size. CUDA promises far less alignment. */
#define DEVICE_PAGE ((size_t)64 << 10)

typedef int allocator(const struct cudart *cuda, void **memory, size_t size,
                      struct ckptfs_gpu_error *error);

static int allocate_plain(const struct cudart *cuda, void **memory, size_t size,
                          struct ckptfs_gpu_error *error)
{
    (void)cuda;
    *memory = malloc(size);
    return *memory ? 0
                   : fail(error, -ENOMEM, "out of memory for the ring (fewer threads need less)");
}

static int allocate_pinned(const struct cudart *cuda, void **memory, size_t size,
                           struct ckptfs_gpu_error *error)
{
    return cudart_check(cuda, cuda->cudaHostAlloc(memory, size, cudaHostAllocDefault),
                        "pin host memory for the ring (fewer threads need less)", error);
}

static int allocate_on_device(const struct cudart *cuda, void **memory, size_t size,
                              struct ckptfs_gpu_error *error)
{
    return cudart_check(cuda, cuda->cudaMalloc(memory, size), "allocate GPU memory for cuFile",
                        error);
}

static int take_buffer(struct ckptfs_gpu_loader *loader, struct slab *slab, allocator *allocate,
                       size_t alignment, const struct slot *slot, char **buffer,
                       struct ckptfs_gpu_error *error)
{
    size_t size = roundup(loader->options.buffer_bytes, alignment);
    pthread_mutex_lock(&slab->lock);
    void *memory = slab->memory;
    int rc =
        memory ? 0 : allocate(&loader->cuda, &memory, loader->slot_count * size + alignment, error);
    if (rc == 0) {
        slab->memory = memory;
        *buffer =
            (char *)roundup((uintptr_t)memory, alignment) + (size_t)(slot - loader->slots) * size;
    }
    pthread_mutex_unlock(&slab->lock);
    return rc;
}

int slab_need_host(struct ckptfs_gpu_loader *loader, struct slot *slot,
                   struct ckptfs_gpu_error *error)
{
    return slot->host ? 0
                      : take_buffer(loader, &loader->host,
                                    loader_has_gpu(loader) ? allocate_pinned : allocate_plain,
                                    ALIGNMENT, slot, &slot->host, error);
}

int slab_need_device(struct ckptfs_gpu_loader *loader, struct slot *slot,
                     struct ckptfs_gpu_error *error)
{
    if (slot->device)
        return 0;
    char *buffer = NULL;
    int rc =
        take_buffer(loader, &loader->device, allocate_on_device, DEVICE_PAGE, slot, &buffer, error);
    if (rc == 0)
        rc = gds_register_buffer(&loader->gds, buffer,
                                 roundup(loader->options.buffer_bytes, DEVICE_PAGE), error);
    slot->device = rc == 0 ? buffer : NULL;
    return rc;
}

void slabs_free(struct ckptfs_gpu_loader *loader)
{
    const struct cudart *cuda = &loader->cuda;
    if (!loader_has_gpu(loader))
        free(loader->host.memory);
    else if (loader->host.memory)
        (void)cudart_check(cuda, cuda->cudaFreeHost(loader->host.memory), "unpin memory", NULL);
    if (loader->device.memory)
        (void)cudart_check(cuda, cuda->cudaFree(loader->device.memory), "free GPU memory", NULL);
}
