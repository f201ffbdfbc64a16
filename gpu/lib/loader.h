/* What the files of the library share. A loader keeps its buffers from one ckptfs_gpu_read() to the
 * next. A `struct job` is the state of one such call. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "cudart.h"
#include "gds.h"
#include "plan.h"
#include "storage.h"

struct slab {
    pthread_mutex_t lock;
    void *memory; /* or NULL */
};

/* A place in the ring. It belongs to one thread at a time. */
struct slot {
    /* Aligned, in the slabs; each is NULL until it is first needed. */
    char *host;   /* pinned, for a GPU */
    char *device; /* registered with cuFile */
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
    struct slab host, device;
    struct ckptfs_gpu_details details;

    /* cuFile is started, under `gds_lock`, when the first piece needs it. */
    pthread_mutex_t gds_lock;
    atomic_bool gds_tried; /* the rest is then fixed */
    struct gds gds;
    int gds_result;
    struct ckptfs_gpu_error gds_error;
};

/* One of the files being read. It is opened for its first piece and closed after its last, so that
 * few descriptors are open at once. */
struct source {
    /* The ring's, under its lock. */
    size_t next_piece, end_piece;
    enum {
        SOURCE_CLOSED,
        SOURCE_OPENING,
        SOURCE_OPEN
    } state;

    /* Fixed from when it is open until its last piece has been read. */
    bool on_fuse;
    int fd;       /* the caller's, or `borrowed` */
    int borrowed; /* or -1 */
    int direct;   /* with O_DIRECT, or -1 */
    int direct_errno;
    bool cache_is_visible;
    struct storage storage;

    pthread_mutex_t lock; /* guards the next two */
    bool registered;
    CUfileHandle_t handle;

    atomic_size_t pieces_left;
    atomic_bool cufile_failed;
    atomic_bool direct_failed;
};

struct job {
    struct ckptfs_gpu_loader *loader;
    struct plan plan;
    struct source *sources;
    cudaStream_t stream;
    const int *cancel;
    atomic_bool out_of_device_buffers;
    atomic_bool cufile_was_starting;
    atomic_bool cufile_lacked_dma;

    pthread_mutex_t report_lock; /* guards the report, and the loader's details */
    struct ckptfs_gpu_report report;
};

static inline bool loader_has_gpu(const struct ckptfs_gpu_loader *loader)
{
    return loader->options.device != CKPTFS_GPU_HOST;
}
