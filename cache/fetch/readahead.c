#include "cache/fetch/readahead.h"

#include <glib.h>

enum {
    MARK_READ = 1,
    MARK_GUESSED = 2,
    MARK_END = 4,
    MARK_EDGE = 8,
};

/* Reading this many blocks earns one block of read-ahead. */
#define PRICE 4
/* Around a page fault, the kernel itself reads up to this many blocks more at either end. */
#define KERNEL_SLACK 3

/* Adjacent blocks that have been read. */
struct run {
    uint64_t start;
    uint64_t end;
};

void ahead_init(struct ahead *ahead, uint64_t count, uint64_t widest)
{
    *ahead = (struct ahead){.count = count, .widest = widest, .span = 1, .marks = g_malloc0(count)};
}

void ahead_clear(struct ahead *ahead)
{
    g_clear_pointer(&ahead->marks, g_free);
}

void ahead_note_end(struct ahead *ahead, uint64_t block)
{
    if (block < ahead->count)
        ahead->marks[block] |= MARK_END;
}

void ahead_note_edge(struct ahead *ahead, uint64_t block)
{
    if (block < ahead->count)
        ahead->marks[block] |= MARK_EDGE;
}

uint64_t ahead_span(uint64_t longest, uint64_t blocks)
{
    uint64_t span = 1;
    while (2 * span <= MIN(longest, blocks / 2))
        span *= 2;
    return span;
}

bool ahead_wants(const struct ahead *ahead, uint64_t block)
{
    return ahead->marks[block] & (MARK_READ | MARK_GUESSED);
}

uint64_t ahead_bequest(const struct ahead *ahead)
{
    return MIN(ahead->loan + ahead->count / PRICE, ahead->widest);
}

/* Limits the search in each direction to the length that earns the widest window. */
static struct run find_run(const struct ahead *ahead, uint64_t block)
{
    uint64_t reach = PRICE * ahead->widest;
    struct run run = {block, block + 1};
    while (run.start > 0 && block - run.start < reach && ahead->marks[run.start - 1] & MARK_READ)
        run.start--;
    while (run.end < ahead->count && run.end - block < reach && ahead->marks[run.end] & MARK_READ)
        run.end++;
    return run;
}

static uint64_t earned_window(const struct ahead *ahead, struct run run)
{
    uint64_t length = run.end - run.start;
    /* Short runs get less. A small read can span two blocks, and a small mapped tensor six, without
     * being the start of a long read. */
    uint64_t unearned = length > 6 ? AHEAD_FREE : MIN(length - MIN(length, 2), AHEAD_FREE - 1);
    uint64_t window = MAX(unearned, (ahead->toured ? ahead->read : length) / PRICE);
    return MIN(run.start == 0 ? window + ahead->loan : window, ahead->widest);
}

static uint64_t end_of_window(const struct ahead *ahead, struct run run)
{
    uint64_t window = earned_window(ahead, run);
    uint64_t end = run.end + window;
    return end >= ahead->count ? ahead->count : end - end % ahead_span(ahead->span, window);
}

/* If the run may be a read of a single tensor, ends its window soon after that tensor. */
static uint64_t stop_at_tensor(const struct ahead *ahead, struct run run, uint64_t end)
{
    for (uint64_t block = run.start + KERNEL_SLACK; block < end; block++)
        if (ahead->marks[block] & MARK_END)
            return run.end > block + KERNEL_SLACK ? end : MIN(end, block + 1 + AHEAD_FREE);
    return end;
}

/* Chooses the blocks in [`first`, `end`) for read-ahead, until the file has too many that are
 * unread. Returns the block where it stopped. */
static uint64_t guess(struct ahead *ahead, uint64_t first, uint64_t end)
{
    uint64_t allowance = AHEAD_FREE + ahead->read / PRICE + ahead->loan;
    for (uint64_t block = first; block < end; block++) {
        if (ahead_wants(ahead, block))
            continue;
        if (ahead->guessed >= allowance)
            return block;
        ahead->marks[block] |= MARK_GUESSED;
        ahead->guessed++;
    }
    return end;
}

/* Detects a *tour*: to map a file, safetensors first touches the start of every tensor in turn. */
static bool is_tour(const struct ahead *ahead, struct run run, uint64_t block)
{
    if (!(ahead->marks[block] & MARK_EDGE) || run.end - run.start > KERNEL_SLACK)
        return false;
    unsigned visited = 0;
    for (uint64_t at = run.start; at-- > 1 && visited < 2;)
        if (ahead->marks[at] & MARK_END) {
            if (!(ahead->marks[at] & MARK_READ))
                return false;
            visited++;
        }
    return visited == 2;
}

/* Chooses the next blocks at the starts of tensors, as many as have been read so far. Returns the
 * block after the last. */
static uint64_t guess_edges(struct ahead *ahead, uint64_t first)
{
    uint64_t block = first;
    for (uint64_t left = MIN(ahead->read, ahead->widest); left > 0 && block < ahead->count;
         block++) {
        if (!(ahead->marks[block] & MARK_EDGE))
            continue;
        left--;
        ahead->guessed += !ahead_wants(ahead, block);
        ahead->marks[block] |= MARK_GUESSED;
    }
    return block;
}

void ahead_note_read(struct ahead *ahead, struct ahead_credit *credit, uint64_t block,
                     uint64_t *first, uint64_t *end)
{
    *first = *end = block + 1;
    if (ahead->marks[block] & MARK_READ)
        return;
    ahead->guessed -= (ahead->marks[block] & MARK_GUESSED) != 0;
    ahead->marks[block] |= MARK_READ;
    ahead->read++;

    struct run run = find_run(ahead, block);
    if (run.start == 0 && run.end > 1 && ahead->loan == 0) {
        ahead->loan = MIN(credit->blocks, ahead->widest);
        credit->blocks -= ahead->loan;
    }
    if (ahead->read == ahead->count)
        credit->blocks = MIN(credit->blocks + ahead_bequest(ahead), ahead->widest);

    *first = run.end;
    if (is_tour(ahead, run, block)) {
        ahead->toured = true;
        *end = guess_edges(ahead, run.end);
    } else {
        *end = guess(ahead, run.end, stop_at_tensor(ahead, run, end_of_window(ahead, run)));
    }
    ahead->window = 0;
    for (uint64_t at = *first; at < *end; at++)
        ahead->window += (ahead->marks[at] & (MARK_READ | MARK_GUESSED)) == MARK_GUESSED;
}
