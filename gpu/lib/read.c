#include "read.h"

#include <string.h>
#include <unistd.h>

/* Small enough to stay in the processor's cache between the read and the copy. */
#define WINDOW ((size_t)256 << 10)

/* Asks for `length` bytes, which the end of the file may cut down to `needed`. */
static int read_span(int fd, char *buffer, uint64_t offset, size_t needed, size_t length,
                     uint64_t *transferred)
{
    for (size_t done = 0; done < needed;) {
        ssize_t got =
            TEMP_FAILURE_RETRY(pread(fd, buffer + done, length - done, (off_t)(offset + done)));
        if (got <= 0)
            return got < 0 ? -errno : -ENODATA;
        done += (size_t)got;
        *transferred += (size_t)got;
    }
    return 0;
}

/* Packs the rows, so that one copy takes them all to the GPU. Rows share a read only if no whole
 * block lies between them. */
static int gather(int fd, size_t alignment, const struct piece *piece, char *buffer,
                  uint64_t *transferred)
{
    _Alignas(ALIGNMENT) char window[WINDOW];
    const struct ckptfs_gpu_rows *rows = piece->rows;
    const uint64_t last = piece->skipped + piece->bytes - 1;
    bool are_close = rows->stride - rows->length < ALIGNMENT;
    for (uint64_t at = piece->skipped; at <= last;) {
        uint64_t start = rows_locate(rows, at) / alignment * alignment;
        uint64_t row_end = at - at % rows->length + rows->length - 1;
        uint64_t end = rows_locate(rows, are_close ? last : MIN(last, row_end)) + 1;
        size_t needed = MIN(end - start, WINDOW);
        int rc = read_span(fd, window, start, needed, roundup(needed, alignment), transferred);
        if (rc < 0)
            return rc;
        for (uint64_t from; at <= last && (from = rows_locate(rows, at) - start) < needed;) {
            size_t length = MIN(rows->length - at % rows->length, needed - from);
            memcpy(buffer + (at - piece->skipped), window + from, length);
            at += length;
        }
    }
    return 0;
}

int read_piece(int fd, bool direct, const struct piece *piece, char *buffer, uint64_t *transferred)
{
    return piece->rows ? gather(fd, direct ? ALIGNMENT : 1, piece, buffer, transferred)
                       : read_span(fd, buffer, piece->offset, piece->needed,
                                   roundup(piece->needed, ALIGNMENT), transferred);
}
