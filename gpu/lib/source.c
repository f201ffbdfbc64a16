#include "source.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "borrow.h"
#include "read.h"
#include "slab.h"

#ifndef FUSE_SUPER_MAGIC /* in the kernel's headers since 5.17 */
#define FUSE_SUPER_MAGIC 0x65735546
#endif

/* An offset that no checkpoint reaches, and that every filesystem lets one map. */
#define FAR_AWAY ((uint64_t)1 << 46)

int sources_make(struct job *job)
{
    job->sources = calloc(MAX(job->plan.file_count, 1), sizeof *job->sources);
    if (!job->sources)
        return -ENOMEM;
    for (size_t i = 0; i < job->plan.piece_count; i++) {
        struct source *source = &job->sources[job->plan.pieces[i].file];
        source->fd = job->plan.pieces[i].fd;
        source->borrowed = source->direct = -1;
        source->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
        source->end_piece = i + 1;
        source->next_piece = source->end_piece - ++source->pieces_left;
    }
    return 0;
}

static void close_source(const struct job *job, struct source *source)
{
    if (source->registered)
        job->loader->gds.cuFileHandleDeregister(source->handle);
    if (source->direct >= 0)
        close(source->direct);
    if (source->borrowed >= 0)
        close(source->borrowed);
    source->registered = false;
    source->borrowed = source->direct = -1;
}

void sources_free(struct job *job)
{
    for (size_t i = 0; job->sources && i < job->plan.file_count; i++)
        close_source(job, &job->sources[i]);
    free(job->sources);
}

static void note(struct job *job, struct ckptfs_gpu_error *why, const char *reason)
{
    pthread_mutex_lock(&job->report_lock);
    if (!*why->message)
        fail(why, 0, "%s", reason);
    pthread_mutex_unlock(&job->report_lock);
}

/* Returns false. */
static bool pass_over_cufile(struct job *job, const char *reason)
{
    note(job, &job->report.why_not_cufile, reason);
    return false;
}

/* Returns false. */
static bool pass_over_direct(struct job *job, const char *reason)
{
    note(job, &job->loader->details.why_not_direct, reason);
    return false;
}

/* Tests only the middle page, which is the least likely to have been cached by read-ahead for a
 * neighbouring piece. */
static bool is_cached(int fd, uint64_t offset, size_t length)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    uint64_t middle = offset + length / 2;
    void *mapping = mmap(NULL, page, PROT_READ, MAP_SHARED, fd, (off_t)(middle - middle % page));
    if (mapping == MAP_FAILED)
        return false;
    unsigned char state = 0;
    bool cached = mincore(mapping, page, &state) == 0 && state & 1;
    munmap(mapping, page);
    return cached;
}

void source_open(struct job *job, struct source *source)
{
    struct statfs filesystem;
    if (fstatfs(source->fd, &filesystem) == 0 && filesystem.f_type == FUSE_SUPER_MAGIC) {
        const char *cause;
        source->borrowed = borrow_backing_file(source->fd, LOAN_IOCTL, &cause);
        if (source->borrowed < 0) {
            struct ckptfs_gpu_error why;
            fail_on(&why, source->borrowed, source->fd, "%s", cause);
            source->on_fuse = true;
            note(job, &job->report.why_not_borrowed, why.message);
            return;
        }
        source->fd = source->borrowed;
        pthread_mutex_lock(&job->report_lock);
        job->report.borrowed_files++;
        pthread_mutex_unlock(&job->report_lock);
    }
    enum ckptfs_gpu_method method = job->loader->options.method;
    if (method != CKPTFS_GPU_BUFFERED)
        source->direct = reopen(source->fd, O_RDONLY | O_DIRECT);
    source->direct_errno = errno;
    if (loader_has_gpu(job->loader) && method <= CKPTFS_GPU_CUFILE)
        source->storage = storage_of(source->fd);
    /* The kernel tells a process that may not write the file that every page is cached. Detect that
     * by asking about a page far past the end. */
    source->cache_is_visible = method == CKPTFS_GPU_AUTO && !is_cached(source->fd, FAR_AWAY, 0);
}

/* Starting it takes seconds. Unless cuFile was asked for, other readers go on without it. */
static int start_cufile(struct ckptfs_gpu_loader *loader, struct ckptfs_gpu_error *why)
{
    bool is_auto = loader->options.method == CKPTFS_GPU_AUTO;
    if (!loader->gds_tried) {
        if ((is_auto ? pthread_mutex_trylock : pthread_mutex_lock)(&loader->gds_lock) != 0)
            return -EAGAIN;
        if (!loader->gds_tried)
            loader->gds_result = gds_open(&loader->gds, is_auto, &loader->gds_error);
        loader->gds_tried = true;
        pthread_mutex_unlock(&loader->gds_lock);
    }
    return loader->gds_result < 0 ? fail(why, loader->gds_result, "%s", loader->gds_error.message)
                                  : 0;
}

static int register_source(const struct gds *gds, struct source *source,
                           struct ckptfs_gpu_error *why)
{
    pthread_mutex_lock(&source->lock);
    int rc = source->registered ? 0 : gds_register_file(gds, source->direct, &source->handle, why);
    source->registered = rc == 0;
    pthread_mutex_unlock(&source->lock);
    return rc;
}

static bool read_with_cufile(struct job *job, struct source *source, struct slot *slot)
{
    struct ckptfs_gpu_loader *loader = job->loader;
    if (source->cufile_failed || (job->out_of_device_buffers && !slot->device))
        return false;
    struct ckptfs_gpu_error why;
    int rc = start_cufile(loader, &why);
    if (rc == -EAGAIN) {
        job->cufile_was_starting = true;
        return false;
    }
    bool may_dma = rc == 0 && loader->gds.reaches & source->storage.kinds;
    if (rc == 0 && !may_dma && loader->options.method == CKPTFS_GPU_AUTO)
        rc =
            fail(&why, -ENODEV, "cuFile cannot reach the file's storage by DMA; see `gdscheck -p`");
    if (rc == 0)
        rc = register_source(&loader->gds, source, &why);
    if (rc == 0 && slab_need_device(loader, slot, &why) < 0) {
        pass_over_cufile(job, why.message);
        job->out_of_device_buffers = true;
        return false;
    }
    if (rc == 0)
        rc = gds_read(&loader->gds, source->handle, slot->device, slot->piece->offset,
                      slot->piece->needed, &why);
    if (rc == 0 && !may_dma)
        job->cufile_lacked_dma = true;
    if (rc == 0)
        return true;
    source->cufile_failed = true;
    if (source->storage.obstacle) {
        struct ckptfs_gpu_error cause = why;
        fail(&why, rc, "%s; and %s", cause.message, source->storage.obstacle);
    }
    return pass_over_cufile(job, why.message);
}

/* Why a piece should go through the page cache, or NULL. */
static const char *reason_to_buffer(const struct job *job, const struct source *source,
                                    const struct piece *piece, struct ckptfs_gpu_error *room)
{
    enum ckptfs_gpu_method method = job->loader->options.method;
    if (method == CKPTFS_GPU_BUFFERED)
        return "another method was asked for";
    if (source->on_fuse)
        return "the file is on FUSE, and was not borrowed";
    /* The other ranks want the gaps, so the disk is best read once, in large pieces. */
    if (piece->rows && method == CKPTFS_GPU_AUTO)
        return "a slice has gaps";
    if (source->cache_is_visible && is_cached(source->fd, piece->offset, piece->needed))
        return "the bytes were in the page cache";
    if (source->direct >= 0)
        return NULL;
    fail(room, 0, "the file cannot be opened with O_DIRECT: %s", strerror(source->direct_errno));
    return room->message;
}

static bool suits_cufile(struct job *job, const struct source *source, const struct piece *piece,
                         const char *buffered)
{
    enum ckptfs_gpu_method method = job->loader->options.method;
    if (!loader_has_gpu(job->loader))
        return pass_over_cufile(job, "the destination is host memory");
    if (method > CKPTFS_GPU_CUFILE)
        return pass_over_cufile(job, "another method was asked for");
    if (buffered || piece->rows)
        return pass_over_cufile(job, buffered ? buffered : "a slice has gaps");
    if (method == CKPTFS_GPU_CUFILE || !source->storage.obstacle)
        return true;
    struct ckptfs_gpu_error why;
    fail(&why, 0, "DMA cannot reach the file: %s", source->storage.obstacle);
    return pass_over_cufile(job, why.message);
}

static bool read_directly(struct job *job, struct source *source, const struct slot *slot,
                          uint64_t *transferred)
{
    if (source->direct_failed)
        return false;
    int rc = read_piece(source->direct, true, slot->piece, slot->host, transferred);
    if (rc == 0)
        return true;
    struct ckptfs_gpu_error why;
    fail_on(&why, rc, slot->piece->fd, "a read with O_DIRECT failed: %s", strerror(-rc));
    source->direct_failed = true;
    return pass_over_direct(job, why.message);
}

/* Points `*counter` at the report's byte count for the method that was used. */
static int read_by_best_path(struct job *job, struct source *source, struct slot *slot,
                             uint64_t **counter, uint64_t *transferred,
                             struct ckptfs_gpu_error *error)
{
    const struct piece *piece = slot->piece;
    struct ckptfs_gpu_error room;
    const char *buffered = reason_to_buffer(job, source, piece, &room);
    *counter = &job->report.cufile_bytes;
    slot->on_device =
        suits_cufile(job, source, piece, buffered) && read_with_cufile(job, source, slot);
    if (slot->on_device) {
        *transferred = piece->needed;
        return 0;
    }

    int rc = slab_need_host(job->loader, slot, error);
    if (rc < 0)
        return rc;
    *counter = &job->report.direct_bytes;
    if (buffered ? pass_over_direct(job, buffered) : read_directly(job, source, slot, transferred))
        return 0;

    *counter = &job->report.buffered_bytes;
    rc = read_piece(source->fd, false, piece, slot->host, transferred);
    if (rc < 0)
        return fail_on(error, rc, piece->fd, "cannot read at byte %ju: %s",
                       (uintmax_t)piece->offset,
                       rc == -ENODATA ? "the file has become shorter" : strerror(-rc));
    return 0;
}

int source_fill(struct job *job, struct slot *slot, struct ckptfs_gpu_error *error)
{
    struct source *source = &job->sources[slot->piece->file];
    uint64_t *counter, transferred = 0;
    int rc = read_by_best_path(job, source, slot, &counter, &transferred, error);
    if (--source->pieces_left == 0)
        close_source(job, source);

    pthread_mutex_lock(&job->report_lock);
    if (rc == 0)
        *counter += slot->piece->bytes;
    job->loader->details.read_bytes += transferred;
    pthread_mutex_unlock(&job->report_lock);
    return rc;
}
