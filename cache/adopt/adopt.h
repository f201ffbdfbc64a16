/* Makes other tools' saves ckptfs's own, where they lie. None of these is called locked unless it
 * says so. They block on the archive, and can be stopped and repeated. */
#pragma once

#include "cache/fetch/fetch.h"
#include "cache/model/unit.h"

enum outcome {
    OUTCOME_ADOPTED,
    OUTCOME_DOUBTFUL, /* adopted, but nothing resumes from it */
    OUTCOME_TORN,     /* this one and the next are left alone */
    OUTCOME_FAILED,
};

/* A save that has no record. */
struct candidate {
    char *directory;
    char *name;                /* of its record */
    char *path;                /* for people */
    struct manifest *manifest; /* its files have their objects */
    enum outcome outcome;
    char *why; /* for people, or NULL */
};

struct adoption {
    struct cache *cache;
    const char *path; /* the save that this is in is adopted */
    bool deep;        /* and so are those below it */
    bool dry_run;
    bool even_torn; /* a torn save is adopted as doubtful */
    const struct fetch_patience *patience;
    /* Told of each save once it has its outcome, and of the bytes of all. May be NULL. */
    void (*report)(void *context, const struct candidate *candidate, uint64_t total);
    void *context;
    bool waits; /* for files that were added to a save through the mount */
};

/* Fails only if it cannot go on. A save's own failure is in its outcome. */
int adopt_run(const struct adoption *adoption, struct error *error);

/* Locked. False if nothing at, above or below `path` is another tool's. */
bool adopt_is_possible(struct cache *cache, const char *path);

/* For the steps. */

/* Adds to `candidates`, an array from candidates_new(), in the order of directory and step. */
int candidates_find(const struct adoption *adoption, GPtrArray *candidates, struct error *error);
GPtrArray *candidates_new(void);

/* Removing, renaming or setting attributes through the mount adopts the save first. Otherwise its
 * files would count as new, and it would lose its place in its series, or skip the trash. */

/* Locked. Whether `path`, or with `deep` something below it, may be in such a save. */
bool adopt_is_pending(struct cache *cache, const char *path, bool deep);
/* On success that is no longer so. */
int adopt_before_change(struct cache *cache, const char *path, bool deep,
                        const struct fetch_patience *patience);
