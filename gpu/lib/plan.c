#include "plan.h"

#include <stdlib.h>
#include <string.h>

static int by_position(const void *left, const void *right)
{
    const struct ckptfs_gpu_rows *a = left, *b = right;
    if (a->fd != b->fd)
        return a->fd < b->fd ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static bool can_take(const struct piece *piece, uint64_t offset, size_t capacity)
{
    return !piece->rows && offset >= piece->offset && offset - piece->offset < capacity &&
           offset - piece->offset <= piece->needed + PLAN_MAX_GAP;
}

static struct piece *add_piece(struct plan *plan, int fd, uint64_t offset)
{
    struct piece *piece = &plan->pieces[plan->piece_count++];
    plan->file_count += piece == plan->pieces || piece[-1].fd != fd;
    *piece = (struct piece){.fd = fd,
                            .file = plan->file_count - 1,
                            .offset = offset - offset % ALIGNMENT,
                            .first_copy = plan->copy_count};
    return piece;
}

static void add_copy(struct plan *plan, struct piece *piece, struct copy copy)
{
    plan->copies[plan->copy_count++] = copy;
    piece->copy_count++;
    piece->needed = MAX(piece->needed, copy.at + copy.length);
    piece->bytes += copy.length;
}

static void add_range(struct plan *plan, const struct ckptfs_gpu_rows *range, size_t capacity)
{
    for (uint64_t done = 0, total = range->length * range->count; done < total;) {
        uint64_t offset = range->offset + done;
        struct piece *piece = plan->piece_count ? &plan->pieces[plan->piece_count - 1] : NULL;
        if (!piece || piece->fd != range->fd || !can_take(piece, offset, capacity))
            piece = add_piece(plan, range->fd, offset);
        size_t at = offset - piece->offset;
        size_t length = MIN(total - done, capacity - at);
        add_copy(plan, piece, (struct copy){(char *)range->destination + done, at, length});
        done += length;
    }
}

static void add_rows(struct plan *plan, const struct ckptfs_gpu_rows *rows, size_t capacity)
{
    for (uint64_t done = 0, total = rows->length * rows->count; done < total; done += capacity) {
        struct piece *piece = add_piece(plan, rows->fd, rows_locate(rows, done));
        piece->rows = rows;
        piece->skipped = done;
        add_copy(plan, piece,
                 (struct copy){(char *)rows->destination + done, 0, MIN(total - done, capacity)});
    }
}

int plan_make(struct plan *plan, const struct ckptfs_gpu_rows *rows, size_t count, size_t capacity)
{
    *plan = (struct plan){0};
    if (count == 0)
        return 0;
    /* An upper bound: each needs its full buffers, plus a partial one at each end. */
    size_t most = 0;
    for (size_t i = 0; i < count; i++)
        if (__builtin_add_overflow(most, rows[i].length * rows[i].count / capacity + 2, &most))
            return -ENOMEM;
    plan->pieces = calloc(most, sizeof *plan->pieces);
    plan->copies = calloc(most, sizeof *plan->copies);
    plan->sorted = calloc(count, sizeof *rows);
    if (!plan->pieces || !plan->copies || !plan->sorted)
        return -ENOMEM;
    qsort(memcpy(plan->sorted, rows, count * sizeof *rows), count, sizeof *rows, by_position);
    for (rows = plan->sorted; rows < plan->sorted + count; rows++)
        (rows->count > 1 && rows->stride > rows->length ? add_rows : add_range)(plan, rows,
                                                                                capacity);
    return 0;
}

void plan_clear(struct plan *plan)
{
    free(plan->pieces);
    free(plan->copies);
    free(plan->sorted);
}
