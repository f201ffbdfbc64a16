#include "plan.h"

#include <stdlib.h>
#include <string.h>

static int by_position(const void *left, const void *right)
{
    const struct ckptfs_gpu_range *a = left, *b = right;
    if (a->fd != b->fd)
        return a->fd < b->fd ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static bool can_take(const struct piece *piece, uint64_t offset, size_t capacity)
{
    return offset >= piece->offset && offset - piece->offset < capacity &&
           offset - piece->offset <= piece->needed + PLAN_MAX_GAP;
}

static struct piece *piece_for(struct plan *plan, int fd, uint64_t offset, size_t capacity)
{
    struct piece *piece = &plan->pieces[plan->piece_count];
    if (plan->piece_count == 0 || piece[-1].fd != fd)
        plan->file_count++;
    else if (can_take(&piece[-1], offset, capacity))
        return &piece[-1];
    plan->piece_count++;
    *piece = (struct piece){.fd = fd,
                            .file = plan->file_count - 1,
                            .offset = offset - offset % ALIGNMENT,
                            .first_copy = plan->copy_count};
    return piece;
}

static void add_range(struct plan *plan, const struct ckptfs_gpu_range *range, size_t capacity)
{
    for (uint64_t done = 0; done < range->length;) {
        struct piece *piece = piece_for(plan, range->fd, range->offset + done, capacity);
        size_t at = range->offset + done - piece->offset;
        size_t length = MIN(range->length - done, capacity - at);
        plan->copies[plan->copy_count++] =
            (struct copy){(char *)range->destination + done, at, length};
        piece->copy_count++;
        piece->needed = MAX(piece->needed, at + length);
        piece->bytes += length;
        done += length;
    }
}

int plan_make(struct plan *plan, const struct ckptfs_gpu_range *ranges, size_t count,
              size_t capacity)
{
    *plan = (struct plan){0};
    if (count == 0)
        return 0;
    /* An upper bound: each range needs its full buffers, plus a partial one at each end. */
    size_t most = 0;
    for (size_t i = 0; i < count; i++)
        if (__builtin_add_overflow(most, ranges[i].length / capacity + 2, &most))
            return -ENOMEM;
    plan->pieces = calloc(most, sizeof *plan->pieces);
    plan->copies = calloc(most, sizeof *plan->copies);
    struct ckptfs_gpu_range *sorted = calloc(count, sizeof *sorted);
    bool allocated = plan->pieces && plan->copies && sorted;
    if (allocated) {
        qsort(memcpy(sorted, ranges, count * sizeof *sorted), count, sizeof *sorted, by_position);
        for (size_t i = 0; i < count; i++)
            add_range(plan, &sorted[i], capacity);
    }
    free(sorted);
    return allocated ? 0 : -ENOMEM;
}

void plan_clear(struct plan *plan)
{
    free(plan->pieces);
    free(plan->copies);
}
