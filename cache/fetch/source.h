/* A source is where a stub gets its bytes. It is the archive, a replica or a peer. To add a kind,
 * add a row to the table in source.c. */
#pragma once

#include "backends/archive/download.h"
#include "cache/model/state.h"

struct source {
    const struct source_ops *ops;
    struct entry *entry; /* the file's size, block size and checksums; fixed */
    char *name;          /* for messages; fixed */
    bool takes_spans;    /* a request may be for several blocks; fixed */
};

struct source_ops {
    /* Locked. A new source that has this content, or NULL. */
    struct source *(*find)(struct cache *cache, const struct token *content);
    /* Not locked, and thread-safe. Does what download_blocks() does. */
    int (*read_block)(struct source *source, struct download *request, struct error *error);
    /* Any lock may be held. A count that grows for as long as the source delivers anything, so that
     * a reader can tell a slow source from a dead one. */
    uint64_t (*progress)(const struct source *source);
    void (*free)(struct source *source);
};

extern const struct source_ops archive_source;
extern const struct source_ops replica_source;

/* Not locked. The first source that has this content, or NULL. Free it with `ops->free`. */
struct source *source_find(struct cache *cache, const struct token *content);
