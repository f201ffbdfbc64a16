/* A file of the checkpoint. It stays open from its first use, so that a rotation which deletes it
 * meanwhile does no harm. Errors name it. */
#pragma once

#include <stdint.h>
#include <sys/stat.h>

#include "formats/export/export.h"

struct source {
    char *path;
    int fd; /* -1 until it is opened */
    uint64_t size;
    int64_t mtime;
};

struct source *source_new(const char *path);
void source_free(struct source *source);
typedef struct source Source;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Source, source_free)

/* Does nothing the second time. EXPORT_DAMAGED if it is missing. */
int source_open(struct source *source, struct error *error);
/* For one that has been open: opens it again if need be. -ESTALE if another file has its path. */
int source_reopen(struct source *source, struct error *error);
/* Thread-safe. EXPORT_DAMAGED if the file ends first. */
int source_read(const struct source *source, void *buffer, size_t length, uint64_t offset,
                struct error *error);
/* Opens it and reads all of it. EXPORT_UNSUPPORTED past `limit`. The caller unrefs `*bytes`. */
int source_read_whole(struct source *source, size_t limit, GBytes **bytes, struct error *error);
/* -EBUSY if it has been written since it was opened. Unless `afresh`, the kernel may answer from
 * its cache, and miss a write that is still going on. */
int source_check_unchanged(const struct source *source, bool afresh, struct error *error);

/* openat() that raises the soft limit on descriptors if it must: there is a file for each rank. */
int open_one_of_many(int directory_fd, const char *path, int flags);
/* The sorted names in it. The caller unrefs them. */
int list_directory(const char *directory, GPtrArray **names, struct error *error);
