/* Sends local files to the store, the parts of all of them in parallel and streamed from disk. */
#pragma once

#include "backends/archive/manifest.h"
#include "backends/store.h"

/* Where the bytes come from and progress is kept. All are called from several threads at once. */
struct upload_source {
    void *context;
    /* Opens the file that has the entry's bytes. Returns a descriptor that the caller closes, or a
     * negative errno. If that file is going to be changed, this must first start returning another
     * file with the original bytes. */
    int (*open)(void *context, const struct entry *entry);

    /* The journal, which lets an upload resume after a restart. `recall` gives NULL or a string
     * that the caller frees. `remember` is durable on return, as far as the disk allows. */
    char *(*recall)(void *context, const char *name);
    void (*remember)(void *context, const char *name, const char *value);
    void (*forget)(void *context, const char *prefix);

    void (*advance)(void *context, uint64_t bytes);
    const atomic_bool *cancelled; /* once true, the upload fails with -ECANCELED; may be NULL */
};

struct upload {
    /* Names the key. Its ETag and, unless it has them, its checksums are filled in. If it has an
     * ETag already, the object is there and only the checksums are wanted. */
    struct entry *entry;
    struct store_write write;
};

/* On success every object is durable. -ESTALE if a condition was false. */
int upload_files(struct store *store, const struct upload_source *source,
                 const struct upload *uploads, size_t count, struct error *error);

/* Aborts the entry's unfinished upload, if the journal has one. */
int upload_abandon(struct store *store, const struct upload_source *source,
                   const struct entry *entry, struct error *error);
