#include "formats/export/slab.h"

#include <fcntl.h>
#include <string.h>

#include "base/file.h"
#include "base/number.h"
#include "base/scope.h"
#include "formats/export/box.h"

/* Reading over a gap of this many bytes costs about as much as another system call. */
#define MAX_GAP 8192
/* A run shorter than this is not worth system calls of its own. */
#define MIN_RUN ((size_t)64 << 10)

/* The elements that a piece and a slab have in common. Strides are in elements. */
struct transfer {
    const struct source *source;
    size_t element;
    uint64_t from; /* byte of the source */
    uint64_t to;   /* element of the slab */
    unsigned rank;
    struct axis {
        uint64_t size, from, to;
    } axes[TENSOR_MAX_RANK];
};

void slab_buffers_clear(struct slab_buffers *buffers)
{
    g_clear_pointer(&buffers->slab, g_free);
    g_clear_pointer(&buffers->scratch, g_free);
}

/* Pages that are never used cost nothing. */
static void allocate(struct slab_buffers *buffers)
{
    if (!buffers->slab) {
        buffers->slab = g_malloc(SLAB_BYTES);
        buffers->scratch = g_malloc(SLAB_SCRATCH_BYTES);
    }
}

/* The last dimensions are whole, the one before is cut, and the rest have one index each. */
static void slab_sizes(const struct tensor *tensor, uint64_t *sizes)
{
    uint64_t room = SLAB_BYTES / tensor->dtype->size;
    for (unsigned i = tensor->shape.rank; i-- > 0;) {
        sizes[i] = MIN(tensor->shape.sizes[i], room);
        room /= sizes[i];
    }
}

uint64_t slab_count(const struct tensor *tensor)
{
    if (tensor_bytes(tensor) == 0)
        return 0;
    uint64_t sizes[TENSOR_MAX_RANK];
    slab_sizes(tensor, sizes);
    uint64_t count = 1;
    for (unsigned i = 0; i < tensor->shape.rank; i++)
        count *= divide_up(tensor->shape.sizes[i], sizes[i]);
    return count;
}

/* Returns the number of its first element in the tensor. */
static uint64_t slab_box(const struct tensor *tensor, uint64_t index, struct box *box)
{
    slab_sizes(tensor, box->sizes);
    uint64_t first = 0;
    uint64_t stride = 1;
    for (unsigned i = tensor->shape.rank; i-- > 0;) {
        uint64_t whole = tensor->shape.sizes[i];
        uint64_t count = divide_up(whole, box->sizes[i]);
        box->offsets[i] = index % count * box->sizes[i];
        box->sizes[i] = MIN(box->sizes[i], whole - box->offsets[i]);
        index /= count;
        first += box->offsets[i] * stride;
        stride *= whole;
    }
    return first;
}

/* False if they have nothing in common. The axes are innermost first, and merged where they can
 * be, so a run that is contiguous on both sides has just one. */
static bool intersect(const struct piece *piece, const struct box *slab, size_t element,
                      struct transfer *transfer)
{
    transfer->source = piece->source;
    transfer->element = element;
    transfer->from = piece->start;
    transfer->to = 0;
    transfer->rank = 1;
    struct axis *last = transfer->axes;
    *last = (struct axis){1, 1, 1};
    uint64_t stride = 1;
    for (unsigned i = piece->rank; i-- > 0; stride *= slab->sizes[i]) {
        uint64_t start = MAX(PIECE_OFFSETS(piece)[i], slab->offsets[i]);
        uint64_t end =
            MIN(PIECE_OFFSETS(piece)[i] + PIECE_SIZES(piece)[i], slab->offsets[i] + slab->sizes[i]);
        if (start >= end)
            return false;
        struct axis axis = {end - start, PIECE_STRIDES(piece)[i], stride};
        transfer->from += (start - PIECE_OFFSETS(piece)[i]) * axis.from * element;
        transfer->to += (start - slab->offsets[i]) * axis.to;
        if (axis.size == 1)
            continue;
        if (last->size == 1)
            *last = axis;
        else if (axis.from == last->size * last->from && axis.to == last->size * last->to)
            last->size *= axis.size;
        else
            *(last = &transfer->axes[transfer->rank++]) = axis;
    }
    return true;
}

static bool is_run(const struct transfer *transfer)
{
    return transfer->rank == 1 && transfer->axes[0].from == 1 && transfer->axes[0].to == 1;
}

/* Inlined with a constant size, which makes each copy one move. */
static inline void scatter_line(const struct axis *axis, size_t element, const char *from, char *to)
{
    for (uint64_t i = 0; i < axis->size; i++)
        memcpy(to + i * axis->to * element, from + i * axis->from * element, element);
}

static void scatter(const struct axis *axes, unsigned rank, size_t element, const char *from,
                    char *to)
{
    const struct axis axis = axes[rank - 1];
    if (rank > 1) {
        for (uint64_t i = 0; i < axis.size; i++)
            scatter(axes, rank - 1, element, from + i * axis.from * element,
                    to + i * axis.to * element);
    } else if (axis.from == 1 && axis.to == 1) {
        memcpy(to, from, axis.size * element);
    } else if (element == 2) {
        scatter_line(&axis, 2, from, to);
    } else if (element == 4) {
        scatter_line(&axis, 4, from, to);
    } else {
        scatter_line(&axis, element, from, to);
    }
}

/* Reads all that lies between its first and last elements, unless that is too much or mostly gaps:
 * then it is halved along the axis with the longest steps. */
static int gather(const struct transfer *transfer, struct slab_buffers *buffers,
                  struct error *error)
{
    size_t element = transfer->element;
    char *to = buffers->slab + transfer->to * element;
    if (is_run(transfer))
        return source_read(transfer->source, to, transfer->axes[0].size * element, transfer->from,
                           error);

    uint64_t span = 1;
    unsigned widest = 0;
    for (unsigned i = 0; i < transfer->rank; i++) {
        const struct axis *axis = &transfer->axes[i];
        span += (axis->size - 1) * axis->from;
        if (axis->size > 1 &&
            (transfer->axes[widest].size == 1 || axis->from > transfer->axes[widest].from))
            widest = i;
    }
    struct axis axis = transfer->axes[widest];
    uint64_t inner_span = span - (axis.size - 1) * axis.from;
    bool has_gaps = axis.size > 1 && axis.from > inner_span + MAX_GAP / element;
    if (span * element <= SLAB_SCRATCH_BYTES && !has_gaps) {
        int rc =
            source_read(transfer->source, buffers->scratch, span * element, transfer->from, error);
        if (rc == 0)
            scatter(transfer->axes, transfer->rank, element, buffers->scratch, to);
        return rc;
    }
    struct transfer half = *transfer;
    uint64_t first = half.axes[widest].size = axis.size / 2;
    int rc = gather(&half, buffers, error);
    half.axes[widest].size = axis.size - first;
    half.from += first * axis.from * element;
    half.to += first * axis.to;
    return rc < 0 ? rc : gather(&half, buffers, error);
}

static int write_out(int fd, const void *data, size_t length, uint64_t offset, struct error *error)
{
    int rc = file_write_exactly(fd, data, length, offset);
    return rc < 0 ? error_system(error, rc, "cannot write the output") : 0;
}

/* Unlike the ways in which a filesystem says that it does not have a call. */
static bool is_disk_fault(int rc)
{
    return rc == -EIO || rc == -ENOSPC || rc == -EDQUOT;
}

/* At most SLAB_BYTES. */
static int copy_run(const struct source *source, uint64_t from, int fd, uint64_t to, size_t length,
                    struct slab_buffers *buffers, struct error *error)
{
    /* The output is locked during a copy. A mount that has yet to fetch the range does so for these
     * reads instead, which lets threads fetch side by side. */
    char byte;
    int rc = source_read(source, &byte, 1, from, error);
    if (rc == 0)
        rc = source_read(source, &byte, 1, from + length - 1, error);
    if (rc < 0)
        return rc;
    off_t read_at = (off_t)from;
    off_t write_at = (off_t)to;
    int copied = 0;
    while (length > 0 && !buffers->no_copy_range) {
        copied = or_errno(copy_file_range(source->fd, &read_at, fd, &write_at, length, 0));
        buffers->no_copy_range = copied <= 0;
        length -= (size_t)MAX(copied, 0);
    }
    if (length == 0)
        return 0;
    rc = source_read(source, buffers->slab, length, (uint64_t)read_at, error);
    /* The source is sound, so the fault was the output's. It may be that of an earlier write-back,
     * which is reported only once. */
    if (rc == 0 && is_disk_fault(copied))
        return error_system(error, copied, "cannot write the output");
    return rc < 0 ? rc : write_out(fd, buffers->slab, length, (uint64_t)write_at, error);
}

/* Leaves a box of the tensor in `buffers->slab`, converted. */
static int read_slab(const struct tensor *tensor, const struct box *slab, const struct dtype *dtype,
                     struct slab_buffers *buffers, struct error *error)
{
    allocate(buffers);
    struct transfer transfer;
    FOR_EACH (struct piece, piece, tensor->pieces) {
        if (!intersect(piece, slab, tensor->dtype->size, &transfer))
            continue;
        int rc = gather(&transfer, buffers, error);
        if (rc == 0 && buffers->checks)
            rc = source_check_unchanged(piece->source, buffers->afresh, error);
        if (rc < 0)
            return rc;
    }
    dtype_convert(tensor->dtype, dtype, buffers->slab,
                  count_elements(tensor->shape.rank, slab->sizes));
    return 0;
}

/* A mount fetches whole blocks, so it is enough to read the two ends of each piece's range. */
static int touch_slab(const struct tensor *tensor, const struct box *slab, struct error *error)
{
    struct transfer transfer;
    int rc = 0;
    FOR_EACH (struct piece, piece, tensor->pieces) {
        if (rc < 0 || !intersect(piece, slab, tensor->dtype->size, &transfer))
            continue;
        uint64_t last = transfer.from;
        for (unsigned i = 0; i < transfer.rank; i++)
            last += (transfer.axes[i].size - 1) * transfer.axes[i].from * transfer.element;
        char byte;
        rc = source_read(piece->source, &byte, 1, transfer.from, error)
                 ?: source_read(piece->source, &byte, 1, last, error);
    }
    return rc;
}

/* Gives `length` of the slab's converted bytes, from `skipped` on. */
static int read_trimmed(const struct tensor *tensor, const struct box *slab,
                        const struct dtype *dtype, uint64_t skipped, uint64_t length, char *out,
                        struct slab_buffers *buffers, struct error *error)
{
    allocate(buffers);
    /* Bytes that need no conversion or trimming go straight to their place. */
    bool direct = dtype == tensor->dtype &&
                  length == count_elements(tensor->shape.rank, slab->sizes) * dtype->size;
    struct slab_buffers own = {.slab = direct ? out : buffers->slab,
                               .scratch = buffers->scratch,
                               .checks = true,
                               .afresh = buffers->afresh};
    int rc = read_slab(tensor, slab, dtype, &own, error);
    if (rc == 0 && !direct)
        memcpy(out, own.slab + skipped, length);
    return rc;
}

int slab_read(const struct tensor *tensor, const struct dtype *dtype, uint64_t offset,
              uint64_t length, char *out, struct slab_buffers *buffers, struct error *error)
{
    uint64_t end = offset + length;
    for (uint64_t at = offset; at < end;) {
        uint64_t first = at / dtype->size;
        uint64_t wanted =
            MIN(divide_up(end, dtype->size) - first, SLAB_BYTES / tensor->dtype->size);
        struct box slab;
        uint64_t stop = (first + box_of_range(&tensor->shape, first, wanted, &slab)) * dtype->size;
        uint64_t skipped = at - first * dtype->size;
        int rc = out ? read_trimmed(tensor, &slab, dtype, skipped, MIN(stop, end) - at,
                                    out + (at - offset), buffers, error)
                     : touch_slab(tensor, &slab, error);
        if (rc < 0)
            return rc;
        at = stop;
    }
    return 0;
}

/* `start` is where the slab goes in the output. */
static int copy_slab(const struct placement *placement, const struct box *slab, uint64_t start,
                     struct slab_buffers *buffers, struct error *error)
{
    allocate(buffers);
    size_t element = placement->dtype->size;
    struct transfer transfer;
    FOR_EACH (struct piece, piece, placement->tensor->pieces) {
        int rc = intersect(piece, slab, element, &transfer)
                     ? copy_run(piece->source, transfer.from, placement->fd,
                                start + transfer.to * element, transfer.axes[0].size * element,
                                buffers, error)
                     : 0;
        if (rc < 0)
            return rc;
    }
    return 0;
}

static bool passes_unchanged(const struct placement *placement, const struct box *slab)
{
    const struct tensor *tensor = placement->tensor;
    if (placement->dtype != tensor->dtype)
        return false;
    unsigned runs = 0;
    struct transfer transfer;
    FOR_EACH (struct piece, piece, tensor->pieces) {
        if (!intersect(piece, slab, tensor->dtype->size, &transfer))
            continue;
        if (!is_run(&transfer))
            return false;
        runs++;
    }
    return count_elements(tensor->shape.rank, slab->sizes) * tensor->dtype->size >= runs * MIN_RUN;
}

int slab_write(const struct placement *placement, uint64_t index, struct slab_buffers *buffers,
               uint64_t *bytes, struct error *error)
{
    const struct tensor *tensor = placement->tensor;
    struct box slab = {0};
    uint64_t start = placement->start + slab_box(tensor, index, &slab) * placement->dtype->size;
    *bytes = count_elements(tensor->shape.rank, slab.sizes) * placement->dtype->size;
    bool unchanged = passes_unchanged(placement, &slab);
    int rc = unchanged ? copy_slab(placement, &slab, start, buffers, error)
                       : read_slab(tensor, &slab, placement->dtype, buffers, error);
    if (rc == 0 && !unchanged)
        rc = write_out(placement->fd, buffers->slab, *bytes, start, error);
    if (rc < 0 || !placement->will_sync)
        return rc;
    /* The disk works meanwhile, which leaves little for the fsync at the end. With a flag that
     * waits, this call would take the one report of a failed write-back away from that fsync. */
    rc = or_errno(
        sync_file_range(placement->fd, (off_t)start, (off_t)*bytes, SYNC_FILE_RANGE_WRITE));
    return is_disk_fault(rc) ? error_system(error, rc, "cannot write the output") : 0;
}

int slab_compare(const struct tensor *left, const struct tensor *right, const struct dtype *dtype,
                 struct slab_buffers buffers[2], struct error *error)
{
    /* Its slabs fit a buffer in either type. */
    const struct tensor *wider = left->dtype->size > right->dtype->size ? left : right;
    for (uint64_t index = 0; index < slab_count(wider); index++) {
        struct box slab = {0};
        slab_box(wider, index, &slab);
        int rc = read_slab(left, &slab, dtype, &buffers[0], error);
        if (rc == 0)
            rc = read_slab(right, &slab, dtype, &buffers[1], error);
        if (rc < 0)
            return rc;
        if (memcmp(buffers[0].slab, buffers[1].slab,
                   count_elements(wider->shape.rank, slab.sizes) * dtype->size) != 0)
            return 0;
    }
    return 1;
}
