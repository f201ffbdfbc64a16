/* Reads ranges of files into GPU memory by the shortest path there is. See docs/gpu.md.
 *
 * Calls return 0 or a negative errno, and on failure leave a line for the user in `error`, which
 * may be NULL. One thread at a time may use a loader. Calls on a GPU's loader make that GPU the
 * calling thread's current device. */
#ifndef CKPTFS_GPU_H
#define CKPTFS_GPU_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Changes, with the library's soname, whenever a struct or a call below does. A new call does not
 * change it. */
#define CKPTFS_GPU_ABI 1
/* The value that the library was built with. */
int ckptfs_gpu_abi(void);

/* As a device: destinations are in ordinary memory, and CUDA is not loaded. */
#define CKPTFS_GPU_HOST (-1)

/* The method to try first. If it fails, the read falls back to the methods listed after it. */
enum ckptfs_gpu_method {
    /* BUFFERED for rows with gaps, and for bytes in the page cache; otherwise CUFILE if it can use
     * DMA, or else DIRECT. */
    CKPTFS_GPU_AUTO,
    CKPTFS_GPU_CUFILE,   /* even in its compatibility mode */
    CKPTFS_GPU_DIRECT,   /* O_DIRECT into pinned buffers */
    CKPTFS_GPU_BUFFERED, /* through the page cache into pinned buffers */
};

/* Zero stands for the default. The ring has two buffers for each thread, in one allocation that is
 * made on first use. */
struct ckptfs_gpu_options {
    int device; /* a CUDA device's number, or CKPTFS_GPU_HOST */
    enum ckptfs_gpu_method method;
    size_t threads;      /* 16; at most 256 */
    size_t buffer_bytes; /* 4 MiB; a multiple of 4 KiB, at most 1 GiB */
};

/* Ranges need no alignment and no order. They may overlap in a file, but not in memory. */
struct ckptfs_gpu_range {
    int fd; /* a regular file, open for reading; its position and flags are left alone */
    uint64_t offset;
    uint64_t length;
    void *destination;
};

/* `count` ranges of `length` bytes, which begin `stride` bytes apart in the file and lie end to end
 * in memory. A slice of a tensor along any dimension has this form. */
struct ckptfs_gpu_rows {
    int fd;
    uint64_t offset;
    uint64_t length;
    void *destination;
    uint64_t count;
    uint64_t stride; /* at least `length`, if `count` is over 1 */
};

struct ckptfs_gpu_error {
    char message[512];
};

/* Which paths ran. After a success the three counts of bytes add up to the ranges' lengths. */
struct ckptfs_gpu_report {
    uint64_t cufile_bytes; /* no proof of DMA: cuFile may copy through the host without saying so */
    uint64_t direct_bytes;
    uint64_t buffered_bytes;
    uint64_t files;
    uint64_t borrowed_files; /* in a ckptfs mount, and read from their backing files */
    int cufile_may_dma;      /* cuFile was used, and says that it can reach those files by DMA */
    /* The first reason why cuFile was not used, and why a file was not read from its backing file.
     * Each is empty if that never happened. */
    struct ckptfs_gpu_error why_not_cufile;
    struct ckptfs_gpu_error why_not_borrowed;
};

/* More about a read. */
struct ckptfs_gpu_details {
    uint64_t read_bytes; /* what the kernel and cuFile delivered, with padding and gaps */
    struct ckptfs_gpu_error why_not_direct; /* the first reason why a read was buffered, or empty */
};

struct ckptfs_gpu_loader;

/* -ENODEV if the CUDA runtime, the driver or the device is missing. */
int ckptfs_gpu_open(const struct ckptfs_gpu_options *options, struct ckptfs_gpu_loader **loader,
                    struct ckptfs_gpu_error *error);

/* Copies run on `stream`, a cudaStream_t of the loader's device or NULL, after the work that it has
 * already. The call blocks until they have ended, even if it fails; the destinations' contents are
 * then undefined, and the loader is still usable.
 *
 * Another thread may set `*cancel` to end the call with -ECANCELED. `cancel` and `report` may be
 * NULL. -ENODATA if a range passes the end of its file, and -ENOMEM if a buffer cannot be had. */
int ckptfs_gpu_read(struct ckptfs_gpu_loader *loader, const struct ckptfs_gpu_range *ranges,
                    size_t count, void *stream, const int *cancel, struct ckptfs_gpu_report *report,
                    struct ckptfs_gpu_error *error);

/* The same for rows. cuFile is not used for those with gaps between them. */
int ckptfs_gpu_read_rows(struct ckptfs_gpu_loader *loader, const struct ckptfs_gpu_rows *rows,
                         size_t count, void *stream, const int *cancel,
                         struct ckptfs_gpu_report *report, struct ckptfs_gpu_error *error);

/* Those of the loader's last read. They are the loader's, and the next read replaces them. */
const struct ckptfs_gpu_details *ckptfs_gpu_details(const struct ckptfs_gpu_loader *loader);

/* Frees the ring, for which CUDA may wait until the device is idle. Accepts NULL. */
void ckptfs_gpu_close(struct ckptfs_gpu_loader *loader);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
