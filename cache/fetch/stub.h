/* Shared by fetch.c, which waits for blocks, fetcher.c, which gets them, and stub.c, which uses the
 * disk. */
#pragma once

#include "cache/fetch/fetch.h"
#include "cache/fetch/readahead.h"
#include "cache/fetch/source.h"

/* The most blocks that one request fetches. */
#define MAX_SPAN 4

enum block_state {
    BLOCK_ABSENT,
    BLOCK_QUEUED,
    BLOCK_URGENT, /* queued, and a reader waits for it */
    BLOCK_RUNNING,
    BLOCK_FAILED,
    BLOCK_PRESENT, /* verified, and not written again unless the disk loses it */
};

struct stub {
    /* Fixed. */
    struct mark mark;
    struct source *source;
    uint64_t block_count;
    /* The files beside it in its save whose names differ only in numbers; "" where it has none. */
    struct token previous_shard;
    struct token next_shard;

    int fd;       /* for writing; closed by the thread that completes the file */
    int watch_fd; /* only receives reports of failed write-backs, under the fetcher's lock */
    pthread_mutex_t writing;
    atomic_bool complete;

    /* Under the fetcher's lock. */
    unsigned users;
    unsigned references; /* users, queued blocks, and threads at work on it */
    uint8_t *blocks;     /* enum block_state */
    uint64_t present;
    unsigned losses; /* how many times the disk has failed to store its blocks */
    bool unsaved;
    bool saving;
    bool finishing;
    bool unattended;        /* its queued blocks are fetched even with no user */
    int64_t unsynced_since; /* 0 unless it is in the fetcher's queue of that name */
    bool in_turn; /* its reading began when all earlier shards had been read whole, in order */
    bool ran_on;  /* read-ahead has gone on into the next shard */
    struct ahead ahead;
    int failure;
    char *failure_message;
    int64_t failed_at;
    pthread_cond_t changed;
};

/* Not locked. Finds the stub's source, and loads the list of blocks that were fetched earlier. */
int stub_new(struct cache *cache, int fd, const struct mark *mark, struct stub **stub);
void stub_free(struct stub *stub);

/* The file's first block must be present. Returns an array of the uint64_t offsets at which its
 * tensors end, which is empty unless that block holds a whole safetensors header. The caller unrefs
 * it. */
GArray *stub_tensor_ends(const struct stub *stub);
/* With the fetcher's lock, or on a new stub. */
void stub_note_ends(struct stub *stub, const GArray *ends);
/* With the fetcher's lock. Marks every block as absent unless the index records it as durable. */
void stub_forget_unsynced(struct cache *cache, struct stub *stub);
/* After a sync: records that the file has the blocks that `blocks` shows as present. */
void stub_save(struct cache *cache, const struct stub *stub, const uint8_t *blocks);
/* After a sync: makes the file an ordinary one. */
int stub_finish(struct cache *cache, struct stub *stub);
/* Tells the units that have this content that some of it is on the disk again. */
void stub_note_fetched(struct cache *cache, const struct stub *stub);
