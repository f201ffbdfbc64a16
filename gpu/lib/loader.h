/* What the files of the library share. A loader keeps its buffers from one ckptfs_gpu_read() to the
 * next. A `struct job` is the state of one such call. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "cudart.h"
#include "gds.h"
#include "plan.h"

struct buffer {
    void *allocation;
    char *start; /* aligned; NULL until the buffer is first needed */
};

/* A place in the ring. It belongs to one thread at a time. */
struct slot {
    struct buffer host;   /* pinned, for a GPU */
    struct buffer device; /* registered with cuFile */
    cudaEvent_t drained;
    const struct piece *piece;
    bool on_device; /* which of the buffers has the piece */
    struct slot *next;
};

struct ckptfs_gpu_loader {
    struct ckptfs_gpu_options options;
    struct cudart cuda;
    struct slot *slots;
    size_t slot_count;

    /* cuFile is started, under `files_lock`, when the first piece needs it. */
    struct gds gds;
    bool gds_tried;
    int gds_result;
    struct ckptfs_gpu_error gds_error;
};

/* One of the files being read. It is opened for its first piece and closed after its last, so that
 * few descriptors are open at once. */
struct source {
    /* Guarded by `files_lock`. Once set, a descriptor does not change until the last piece has been
     * read. */
    size_t pieces_left;
    bool opened;
    bool on_fuse;
    int fd;       /* the caller's, or `borrowed` */
    int borrowed; /* or -1 */
    int direct;   /* with O_DIRECT, or -1 */
    bool cache_is_visible;
    bool registered;
    CUfileHandle_t handle;

    atomic_bool cufile_failed;
    atomic_bool direct_failed;
};

struct job {
    struct ckptfs_gpu_loader *loader;
    struct plan plan;
    struct source *sources;
    cudaStream_t stream;
    const int *cancel;

    pthread_mutex_t files_lock; /* guards the sources, and the counts in the report */
    atomic_bool out_of_device_buffers;

    pthread_mutex_t report_lock; /* guards the report's why_not_*; taken after `files_lock` */
    struct ckptfs_gpu_report report;
};

static inline bool loader_has_gpu(const struct ckptfs_gpu_loader *loader)
{
    return loader->options.device != CKPTFS_GPU_HOST;
}
