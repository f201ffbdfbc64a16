/* Deletes the garbage that no running mount will. It is a sequence of steps, listed in gc.c, that
 * only delete. It may run beside any number of mounts, and can be stopped and repeated. */
#pragma once

#include "backends/archive/record_scan.h"

struct gc {
    /* Set by the caller. */
    struct store *store;
    const char *scope; /* a path in the archive; "" for all of it */
    int64_t now;
    int64_t abandoned_after; /* how long an upload must have shown no sign of life */
    bool empty_trash;        /* even what has not expired */
    bool apply;              /* or else nothing is changed */

    /* Made by gc_run(). */
    GPtrArray *record_scan; /* as it was before the first step */
    json_t *items;    /* {path, kind, bytes, purge, why} for all that is or could be garbage */
    json_t *problems; /* {path, why} for what could not be judged or deleted */
};

/* Fails only if it cannot go on. The caller clears `gc`, even then. */
int gc_run(struct gc *gc, struct error *error);
void gc_clear(struct gc *gc);
#define auto_gc __attribute__((cleanup(gc_clear)))

/* For the steps, which run on one thread. */

struct gc_verdict {
    const char *kind;
    uint64_t bytes;
    bool purge;
    char why[128];
};

/* Sets `verdict->purge` if `abandoned_after` has passed since `active`, the time of the last write.
 * If that time is unknown, pass 0, and nothing is purged. */
void gc_judge_idle(const struct gc *gc, int64_t active, struct gc_verdict *verdict);
void gc_report(struct gc *gc, const char *path, const struct gc_verdict *verdict);
/* Returns `rc` if the store itself has failed. Any other failure is added to `gc->problems`, and 0
 * is returned. */
int gc_go_on(struct gc *gc, const char *path, int rc, const struct error *error);

/* Lists a folder into `*objects`, which the caller unrefs even after a failure, and raises `*time`
 * to when one of them was last written. */
int gc_last_written(struct gc *gc, const char *folder, GPtrArray **objects, int64_t *time,
                    struct error *error);

int gc_records(struct gc *gc, struct error *error);
int gc_jobs(struct gc *gc, struct error *error);
int gc_uploads(struct gc *gc, struct error *error);
