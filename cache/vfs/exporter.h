/* An exporter is a child process that serves one checkpoint's export to one user, with that user's
 * permissions. formats/export/serve.h has its side. It reads through the mount, so nothing that
 * waits for it may be called locked or inside cache_enter(). All are thread-safe. */
#pragma once

#include "cache/model/state.h"
#include "cache/vfs.h"

struct exporters *exporters_new(void);
/* After every file has been closed. */
void exporters_free(struct exporters *exporters);

struct exporter;
void exporter_unref(struct exporter *exporter);
typedef struct exporter Exporter;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Exporter, exporter_unref)

struct export_order {
    const char *checkpoint; /* in the tree */
    const char *dtype;
    uint64_t version; /* another one needs another exporter */
    int64_t beside;   /* when a name last came or went beside the checkpoint, as a config might */
};

/* Does not wait. Gives a reference to the caller's exporter once it has its plan, and -EAGAIN if
 * exporter_start() is needed first. For a while after a failure, it gives that errno again. */
int exporter_find(const struct cache_call *call, const struct export_order *order,
                  struct exporter **exporter);
/* Waits for the plan. It fails only if the call is interrupted. */
int exporter_start(struct cache_call *call, const struct export_order *order);
/* Reports why the checkpoint cannot be exported, and has exporter_find() give -EIO for a while. */
void exporter_refuse(const struct cache_call *call, const struct export_order *order,
                     const char *why);

/* Borrowed: the size of each file, by its path. */
const json_t *exporter_files(const struct exporter *exporter);
/* Does not wait. -ENOENT unless `name` is one of those. */
int exporter_stat(struct exporter *exporter, const char *name, struct stat *attributes);

/* A file of the export. Its bytes stay those of one generation until it is closed. */
struct exported;

/* -ESTALE if the checkpoint has changed, after which exporter_find() needs a new exporter. */
int exported_open(struct exporter *exporter, const char *name, struct exported **file);
void exported_close(struct exported *file);
int exported_stat(const struct exported *file, struct stat *attributes);
/* A new descriptor of a file that has its size and inode number, but none of its bytes. */
int exported_placeholder(const struct exported *file);
/* As cache_file_read(). */
int exported_read(struct cache_call *call, struct exported *file, uint64_t offset, size_t length,
                  cache_sink *sink, void *context);
