#include "source.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "borrow.h"
#include "slot.h"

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
        source->pieces_left++;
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

static void open_source(struct job *job, struct source *source)
{
    source->opened = true;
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
        job->report.borrowed_files++;
    }
    enum ckptfs_gpu_method method = job->loader->options.method;
    if (method != CKPTFS_GPU_BUFFERED)
        source->direct = reopen(source->fd, O_RDONLY | O_DIRECT);
    /* The kernel tells a process that may not write the file that every page is cached. Detect that
     * by asking about a page far past the end. */
    source->cache_is_visible = method == CKPTFS_GPU_AUTO && !is_cached(source->fd, FAR_AWAY, 0);
}

/* Under `files_lock`. */
static int register_source(struct ckptfs_gpu_loader *loader, struct source *source,
                           struct ckptfs_gpu_error *why)
{
    if (!loader->gds_tried)
        loader->gds_result =
            gds_open(&loader->gds, loader->options.method == CKPTFS_GPU_AUTO, &loader->gds_error);
    loader->gds_tried = true;
    if (loader->gds_result < 0)
        return fail(why, loader->gds_result, "%s", loader->gds_error.message);
    int rc = source->registered
                 ? 0
                 : gds_register_file(&loader->gds, source->direct, &source->handle, why);
    source->registered = rc == 0;
    return rc;
}

static bool read_with_cufile(struct job *job, struct source *source, struct slot *slot)
{
    struct ckptfs_gpu_loader *loader = job->loader;
    if (source->cufile_failed || (job->out_of_device_buffers && !slot->device.start))
        return false;
    struct ckptfs_gpu_error why;
    pthread_mutex_lock(&job->files_lock);
    int rc = register_source(loader, source, &why);
    pthread_mutex_unlock(&job->files_lock);
    if (rc == 0 && slot_need_device(loader, slot, &why) < 0) {
        pass_over_cufile(job, why.message);
        job->out_of_device_buffers = true;
        return false;
    }
    if (rc == 0)
        rc = gds_read(&loader->gds, source->handle, slot->device.start, slot->piece->offset,
                      slot->piece->needed, &why);
    if (rc == 0)
        return true;
    source->cufile_failed = true;
    return pass_over_cufile(job, why.message);
}

static bool suits_cufile(struct job *job, const struct source *source, bool cached)
{
    enum ckptfs_gpu_method method = job->loader->options.method;
    if (!loader_has_gpu(job->loader))
        return pass_over_cufile(job, "the destination is host memory");
    if (method != CKPTFS_GPU_AUTO && method != CKPTFS_GPU_CUFILE)
        return pass_over_cufile(job, "another method was asked for");
    if (source->on_fuse)
        return pass_over_cufile(job, "the file is on FUSE, and was not borrowed");
    if (cached)
        return pass_over_cufile(job, "the bytes were in the page cache");
    return source->direct >= 0 || pass_over_cufile(job, "the file cannot be opened with O_DIRECT");
}

/* Asks for whole blocks, which the end of the file may cut short. */
static int read_piece(int fd, const struct piece *piece, char *buffer)
{
    size_t length = roundup(piece->needed, ALIGNMENT);
    for (size_t done = 0; done < piece->needed;) {
        ssize_t got = TEMP_FAILURE_RETRY(
            pread(fd, buffer + done, length - done, (off_t)(piece->offset + done)));
        if (got <= 0)
            return got < 0 ? -errno : -ENODATA;
        done += (size_t)got;
    }
    return 0;
}

/* Points `*counter` at the report's byte count for the method that was used. */
static int read_by_best_path(struct job *job, struct source *source, struct slot *slot,
                             uint64_t **counter, struct ckptfs_gpu_error *error)
{
    const struct piece *piece = slot->piece;
    bool cached = source->cache_is_visible && is_cached(source->fd, piece->offset, piece->needed);
    *counter = &job->report.cufile_bytes;
    slot->on_device = suits_cufile(job, source, cached) && read_with_cufile(job, source, slot);
    if (slot->on_device)
        return 0;

    int rc = slot_need_host(job->loader, slot, error);
    if (rc < 0)
        return rc;
    *counter = &job->report.direct_bytes;
    if (!cached && source->direct >= 0 && !source->direct_failed) {
        if (read_piece(source->direct, piece, slot->host.start) == 0)
            return 0;
        source->direct_failed = true;
    }

    *counter = &job->report.buffered_bytes;
    rc = read_piece(source->fd, piece, slot->host.start);
    if (rc < 0)
        return fail_on(error, rc, piece->fd, "cannot read at byte %ju: %s",
                       (uintmax_t)piece->offset,
                       rc == -ENODATA ? "the file has become shorter" : strerror(-rc));
    return 0;
}

int source_fill(struct job *job, struct slot *slot, struct ckptfs_gpu_error *error)
{
    struct source *source = &job->sources[slot->piece->file];
    pthread_mutex_lock(&job->files_lock);
    if (!source->opened)
        open_source(job, source);
    pthread_mutex_unlock(&job->files_lock);

    uint64_t *counter;
    int rc = read_by_best_path(job, source, slot, &counter, error);

    pthread_mutex_lock(&job->files_lock);
    if (rc == 0)
        *counter += slot->piece->bytes;
    if (--source->pieces_left == 0)
        close_source(job, source);
    pthread_mutex_unlock(&job->files_lock);
    return rc;
}
