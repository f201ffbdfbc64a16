/* The calls of ckptfs_gpu.h, and the checks on their arguments. */
#include "loader.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "ring.h"
#include "slab.h"
#include "slot.h"
#include "source.h"

#define DEFAULT_THREADS 16
#define MAX_THREADS 256
#define DEFAULT_BUFFER_BYTES ((size_t)4 << 20)
#define MAX_BUFFER_BYTES ((size_t)1 << 30)
#define SLOTS_PER_THREAD 2

int ckptfs_gpu_abi(void)
{
    return CKPTFS_GPU_ABI;
}

static int check_options(const struct ckptfs_gpu_options *options, struct ckptfs_gpu_error *error)
{
    if (options->device < CKPTFS_GPU_HOST)
        return fail(error, -EINVAL, "%d is not a device", options->device);
    if ((unsigned)options->method > CKPTFS_GPU_BUFFERED)
        return fail(error, -EINVAL, "%d is not a method", (int)options->method);
    if (options->threads > MAX_THREADS)
        return fail(error, -EINVAL, "threads must be at most %d", MAX_THREADS);
    if (options->buffer_bytes % ALIGNMENT != 0 || options->buffer_bytes > MAX_BUFFER_BYTES)
        return fail(error, -EINVAL, "buffer_bytes must be a multiple of 4 KiB, and at most 1 GiB");
    return 0;
}

int ckptfs_gpu_open(const struct ckptfs_gpu_options *options, struct ckptfs_gpu_loader **loader,
                    struct ckptfs_gpu_error *error)
{
    *loader = NULL;
    struct ckptfs_gpu_loader made = {.options = *options,
                                     .host.lock = PTHREAD_MUTEX_INITIALIZER,
                                     .device.lock = PTHREAD_MUTEX_INITIALIZER,
                                     .gds_lock = PTHREAD_MUTEX_INITIALIZER};
    int rc = check_options(options, error);
    if (rc == 0 && loader_has_gpu(&made))
        rc = cudart_open(&made.cuda, options->device, error);
    if (rc < 0)
        return rc;
    if (options->threads == 0)
        made.options.threads = DEFAULT_THREADS;
    if (options->buffer_bytes == 0)
        made.options.buffer_bytes = DEFAULT_BUFFER_BYTES;
    made.slot_count = SLOTS_PER_THREAD * made.options.threads;
    made.slots = calloc(made.slot_count, sizeof *made.slots);
    if (!made.slots || !(*loader = malloc(sizeof made))) {
        free(made.slots);
        return fail(error, -ENOMEM, "out of memory");
    }
    **loader = made;
    return 0;
}

static enum cudaStreamCaptureMode set_capture_mode(const struct ckptfs_gpu_loader *loader,
                                                   enum cudaStreamCaptureMode mode)
{
    return loader_has_gpu(loader) ? cudart_set_capture_mode(&loader->cuda, mode) : mode;
}

void ckptfs_gpu_close(struct ckptfs_gpu_loader *loader)
{
    if (!loader)
        return;
    if (loader_has_gpu(loader))
        (void)cudart_select(&loader->cuda, loader->options.device, NULL);
    enum cudaStreamCaptureMode mode = set_capture_mode(loader, cudaStreamCaptureModeRelaxed);
    for (size_t i = 0; i < loader->slot_count; i++)
        slot_clear(loader, &loader->slots[i]);
    slabs_free(loader);
    set_capture_mode(loader, mode);
    free(loader->slots);
    free(loader);
}

static int measure_file(int fd, uint64_t *size, struct ckptfs_gpu_error *error)
{
    int flags = fcntl(fd, F_GETFL), mode = flags & O_ACCMODE;
    if (flags < 0 || flags & O_PATH || (mode != O_RDONLY && mode != O_RDWR))
        return fail_on(error, -EBADF, fd, "not open for reading");
    struct stat attributes;
    if (fstat(fd, &attributes) < 0) {
        int code = errno;
        return fail_on(error, -code, fd, "cannot examine it: %s", strerror(code));
    }
    *size = (uint64_t)attributes.st_size;
    return S_ISREG(attributes.st_mode) ? 0 : fail_on(error, -EINVAL, fd, "not a regular file");
}

/* From the first byte to the last. UINT64_MAX if that overflows. */
static uint64_t span_of(const struct ckptfs_gpu_rows *rows)
{
    uint64_t span = 0;
    return rows->count > 0 && (__builtin_mul_overflow(rows->count - 1, rows->stride, &span) ||
                               __builtin_add_overflow(span, rows->length, &span))
               ? UINT64_MAX
               : span;
}

static int check_rows(const struct ckptfs_gpu_rows *all, size_t count,
                      struct ckptfs_gpu_error *error)
{
    uint64_t size = 0;
    for (size_t i = 0; i < count; i++) {
        const struct ckptfs_gpu_rows *rows = &all[i];
        int rc = i > 0 && rows->fd == rows[-1].fd ? 0 : measure_file(rows->fd, &size, error);
        if (rc < 0)
            return rc;
        if (rows->count > 1 && rows->stride < rows->length)
            return fail(error, -EINVAL, "range %zu has a stride below its length", i);
        if (rows->offset > size || span_of(rows) > size - rows->offset)
            return fail_on(error, -ENODATA, rows->fd, "it has %ju bytes, too few for %ju at %ju",
                           (uintmax_t)size, (uintmax_t)span_of(rows), (uintmax_t)rows->offset);
        if (rows->length > 0 && rows->count > 0 && !rows->destination)
            return fail(error, -EINVAL, "range %zu has no destination", i);
    }
    return 0;
}

int ckptfs_gpu_read_rows(struct ckptfs_gpu_loader *loader, const struct ckptfs_gpu_rows *rows,
                         size_t count, void *stream, const int *cancel,
                         struct ckptfs_gpu_report *report, struct ckptfs_gpu_error *error)
{
    struct job job = {.loader = loader,
                      .stream = stream,
                      .cancel = cancel,
                      .report_lock = PTHREAD_MUTEX_INITIALIZER};
    loader->details = (struct ckptfs_gpu_details){0};
    int rc = check_rows(rows, count, error);
    if (rc == 0 && loader_has_gpu(loader))
        rc = cudart_select(&loader->cuda, loader->options.device, error);
    if (rc == 0 && (plan_make(&job.plan, rows, count, loader->options.buffer_bytes) < 0 ||
                    sources_make(&job) < 0))
        rc = fail(error, -ENOMEM, "out of memory for a plan of %zu ranges", count);
    if (rc == 0) {
        enum cudaStreamCaptureMode mode = set_capture_mode(loader, cudaStreamCaptureModeRelaxed);
        rc = ring_run(&job, error);
        set_capture_mode(loader, mode);
    }

    /* Any other reason says more. */
    if (job.cufile_was_starting && !*job.report.why_not_cufile.message)
        fail(&job.report.why_not_cufile, 0, "cuFile was still starting");
    job.report.files = job.plan.file_count;
    job.report.cufile_may_dma = job.report.cufile_bytes > 0 && !job.cufile_lacked_dma;
    if (report)
        *report = job.report;
    sources_free(&job);
    plan_clear(&job.plan);
    return rc;
}

int ckptfs_gpu_read(struct ckptfs_gpu_loader *loader, const struct ckptfs_gpu_range *ranges,
                    size_t count, void *stream, const int *cancel, struct ckptfs_gpu_report *report,
                    struct ckptfs_gpu_error *error)
{
    struct ckptfs_gpu_rows *rows = calloc(MAX(count, 1), sizeof *rows);
    if (!rows)
        return fail(error, -ENOMEM, "out of memory for a plan of %zu ranges", count);
    for (size_t i = 0; i < count; i++)
        rows[i] = (struct ckptfs_gpu_rows){
            ranges[i].fd, ranges[i].offset, ranges[i].length, ranges[i].destination, 1, 0};
    int rc = ckptfs_gpu_read_rows(loader, rows, count, stream, cancel, report, error);
    free(rows);
    return rc;
}

const struct ckptfs_gpu_details *ckptfs_gpu_details(const struct ckptfs_gpu_loader *loader)
{
    return &loader->details;
}
