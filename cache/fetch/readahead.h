/* Chooses which blocks of one file to fetch before they are read. Pure: no lock, disk or network.
 *
 * Read-ahead grows with what has been read. A *run* of adjacent blocks that were read gets a window
 * of a quarter of its length. Blocks that were fetched ahead and not read are limited to about a
 * quarter of those read. So a reader that wants part of a file downloads little more than that
 * part, and any number of runs can share one file. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The window, in blocks, that a run gets while it is too short to earn a larger one. */
#define AHEAD_FREE 3

/* What the files of one mount share. */
struct ahead_credit {
    uint64_t blocks; /* added by files that were read whole, to give the next file a head start */
};

struct ahead {
    uint64_t count;  /* of blocks */
    uint64_t widest; /* the largest window, in blocks */
    uint64_t span;   /* up to this many blocks are chosen at a time, to share a request */
    uint8_t *marks;
    uint64_t read;
    uint64_t guessed; /* blocks chosen for read-ahead, and not read yet */
    uint64_t loan;    /* blocks taken from the credit */
    uint64_t window;  /* how many blocks are wanted ahead of the latest read */
    bool toured;      /* a reader has gone from the start of one tensor to the next */
};

void ahead_init(struct ahead *ahead, uint64_t count, uint64_t widest);
void ahead_clear(struct ahead *ahead);

/* Notes that a tensor ends in this block. A reader that wants only that tensor stops there. */
void ahead_note_end(struct ahead *ahead, uint64_t block);

/* Notes that a page fault at the start of a tensor would read from this block. */
void ahead_note_edge(struct ahead *ahead, uint64_t block);

/* Notes that `block` is being read. The caller should also fetch each block in [`*first`, `*end`)
 * for which ahead_wants() is true. */
void ahead_note_read(struct ahead *ahead, struct ahead_credit *credit, uint64_t block,
                     uint64_t *first, uint64_t *end);
bool ahead_wants(const struct ahead *ahead, uint64_t block);
/* The blocks that the next file will get for a head start, if the rest of this one is read. */
uint64_t ahead_bequest(const struct ahead *ahead);
/* How many of `blocks` one request should take, so that there are at least two requests. */
uint64_t ahead_span(uint64_t longest, uint64_t blocks);
