/* A unit is what is sealed and mirrored as one: a save, a loose file, a symlink, or a directory's
 * own attributes. Its key is its path, so a rename removes one unit and makes another. The new one,
 * the *heir*, is recognised by having the same contents, and takes over the old one's state.
 *
 * Everything here is called locked. A thread that unlocks keeps a reference, and checks `touches`
 * and unit_is_forgotten() when it comes back. */
#pragma once

#include "cache/model/state.h"
#include "cache/model/unit_state.h"
#include "cache/model/writers.h"
#include "cache/policy/policy.h"

/* Why a unit is, or was, due. Stored in the index by number. */
enum reason {
    REASON_NONE,
    REASON_ALWAYS,
    REASON_NTH,
    REASON_SIBLING,
    REASON_NEWEST,
    REASON_REQUESTED,
    REASON_PINNED,
    REASON_BEST,
    REASON_LINKED,
    REASON_ROOM,
    REASON_RECOVERED,
    REASON_REPLACES,
    REASON_JOB,
    /* The index stores these as REASON_ALWAYS too, for releases that do not know them. */
    REASON_DOUBTFUL,
    REASON_BROUGHT_IN,
    REASON_CURATED,
    REASON_RESUMABLE,
    REASON_COUNT,
};

#define TIDY_NOW 1

/* How a save of many nodes stands on this one. */
struct part_state {
    bool was_here;      /* rank 0 has had it, and so tells the others when it goes */
    bool unfinished;    /* it went because it was set aside or renamed */
    bool seen_on_board; /* the board has shown it as unsettled since this part was sealed */
    bool resting;       /* nothing is to be done about it for now */
    bool delivered;     /* the submitted part needs no more sending */
    bool stalled;
    unsigned requests;
    int64_t request_at; /* not before this is rank 0 asked for it again */
    int64_t settle_at;  /* nor the outcome of its submission looked up again */
};

/* What the name of a unit's member says about its future. */
enum naming {
    NAME_FINAL,
    NAME_PROVISIONAL, /* it may yet turn out to be a save, so it gets the long quiet time */
    NAME_TEMPORARY,   /* a save that its writer has yet to rename */
};

/* For a checkpoint that was copied in with its source's times. Both are 0 for any other. */
struct arrival {
    int64_t written_at; /* the last mtime of its files */
    int64_t arrived_at; /* when the first of them was made here */
};

/* The sealer's notes. Times are on the steady clock. */
struct unit_sealing {
    int64_t dirty_since;
    int64_t blocked_at;     /* when it was last found TREE_BLOCKED */
    int64_t look_after;     /* the sealer has nothing to learn before this */
    int64_t classify_after; /* until then, changes below its members do not classify them again */
    bool check_now;         /* look at once, in case it is only a new name for something sealed */
    double resent;          /* the bytes that a growing file had sent twice and not paid off */
    int64_t resent_at;      /* when that was */
    bool hurry;             /* someone is waiting, so the short quiet time will do */
};

/* What the scheduler has decided. */
struct unit_plan {
    enum action action;
    enum reason protection;
    GHashTable *named; /* the result of its census, or NULL; see contents.h */
    bool rests;        /* it may be among its series' resting units */
    bool evict_wanted;
    bool occupied; /* a removed directory with something below it still to leave the archive */
    bool overrule; /* its next commit wins a conflict */
};

/* The task that a worker is running for it, and how the last ones went. */
struct unit_task {
    bool busy; /* while it is, only that thread changes `record` and `sending` */
    _Atomic uint64_t sent;
    atomic_bool upload_cancelled;
    uint64_t synced; /* cache->syncs when the last task ended */
    unsigned setbacks;
    unsigned failures;
    int failure;
    char *failure_message;
    int64_t failing_since;
    int64_t failed_at;
    int64_t retry_at;
};

struct unit {
    char *key;
    char *directory;
    char *name; /* of its record */
    enum manifest_kind kind;
    const struct unit_state state;

    /* Kept in the index. */
    struct manifest *sealed;    /* the newest whole generation */
    struct manifest *sending;   /* the generation whose upload has started */
    struct manifest *abandoned; /* one whose unfinished upload is yet to be cleaned up */
    struct record *record;      /* the archive's, as last seen */
    struct token base; /* the manifest that this node last committed, or took, as current */
    enum reason reason;
    bool trash_base;  /* the next commit puts what it replaces in the trash */
    bool foreign;     /* a directory that only another tool's objects imply */
    char *aside;      /* for a torn save that was set aside, its folder in held/ */
    char *aside_path; /* and where it was */

    /* What the tree holds now. */
    GPtrArray *members; /* paths */
    char *series_name;
    int64_t step;
    enum naming naming;
    uint64_t touches;
    uint64_t rewrites;        /* touches that may have changed bytes in place */
    uint64_t sealed_rewrites; /* how many there had been when it was sealed */
    int64_t touched_at;
    int64_t saved_order;
    int64_t sealed_at;
    int64_t fetched_at;
    int disk_failure;        /* the errno with which the disk failed to store it, if that tore it */
    char *part_reason;       /* if it is torn and plainly one part of several, why; for people */
    char *waiting_for;       /* why it is not sealed, for people */
    struct writers *writers; /* NULL unless it is a save that was written through this mount */
    bool outlived; /* one of its writers has gone on to a later save, and so was not killed in this
                      one */
    bool curated;  /* a name in `sealed` has a score or says "best" */
    struct arrival arrival;
    bool examined; /* it is foreign, and has been found not to be in a save that can be adopted */
    bool stubless; /* no large file of `sealed` is a stub, so its tier can be told without the disk
                    */
    bool anticipated; /* its small files have been asked for */

    struct series *series; /* that `sealed`, or else its archived manifest, belongs to */
    int64_t rank;          /* that manifest's order */
    int64_t tidy_at;       /* its record needs tidying: wall clock, TIDY_NOW, or 0 for never */
    struct unit_sealing sealing;
    struct unit_plan plan;
    struct unit_task task;

    /* In a job of many nodes. */
    struct part_state part;
    bool commit_hook_pending; /* this node has committed it for all, and has yet to show it */
    bool owns_tidying;        /* this node made the last change to its record */
    char *awaited;            /* what its part is waiting for, for people */
    char *former_series_key;  /* if the part was renamed */
    bool superseded; /* a loose file that left the tree for a peer's version, and so is not retired
                      */

    bool stored; /* the index has an entry for it */
    GPtrArray
        *indexed; /* the manifests whose entries are in cache->contents; replaced, not changed */
    guint indexed_local; /* how many of them, at the start, are not from `record` */
    unsigned returns;    /* counts the times that it was made PRESENT */
};

/* `name` is a save's, or else the entry's own. */
char *unit_key(const char *directory, const char *name, enum manifest_kind kind);
struct unit *unit_find(struct cache *cache, const char *directory, const char *name,
                       enum manifest_kind kind);
/* Finds or makes it. */
struct unit *unit_get(struct cache *cache, const char *directory, const char *name,
                      enum manifest_kind kind);
/* The same for the unit that a record belongs to; NULL if `make` is false and there is none. */
struct unit *unit_of_record(struct cache *cache, const struct record *record, bool make);
/* Drops it from the cache and the index. */
void unit_forget(struct cache *cache, struct unit *unit);

/* These need no lock. A new unit is not in the cache. */
struct unit *unit_new(const char *directory, const char *name, enum manifest_kind kind);
struct unit *unit_ref(struct unit *unit);
void unit_unref(struct unit *unit);
GPtrArray *unit_array_new(void);

static inline void unit_release(struct unit *const *unit)
{
    unit_unref(*unit);
}
#define auto_unit __attribute__((cleanup(unit_release)))

/* Makes it `busy`. Waits until it can have the unit to itself, or returns
 * false if the unit was forgotten. */
bool unit_claim(struct cache *cache, struct unit *unit);
void unit_unclaim(struct cache *cache, struct unit *unit);

/* Call after changing any field that the index keeps. */
void unit_changed(struct cache *cache, struct unit *unit);
/* These take their own references, accept NULL, and call unit_changed(). A record is copied, and
 * its entries are given the contents that the unit knows for them. */
void unit_set_sealed(struct cache *cache, struct unit *unit, struct manifest *manifest);
void unit_set_record(struct cache *cache, struct unit *unit, const struct record *record);
/* Whether something else has been sealed under the name of this removed save. */
bool unit_is_supplanted(struct cache *cache, const struct unit *unit);
/* Has the save that `newcomer` supplants, if any, move its trash out of the way. */
void unit_note_supplanted(struct cache *cache, const struct unit *newcomer);
/* Gives up on `sending`, if there is any. */
void unit_abandon_upload(struct cache *cache, struct unit *unit);
/* Seals a changed copy of `sealed` under a new id, to be mirrored if the old one was. */
void unit_revise(struct cache *cache, struct unit *unit, struct manifest *revised);
/* Has the local files sent again, because the archive's objects are missing or damaged. */
void unit_renew(struct cache *cache, struct unit *unit);
/* Does nothing if it is archived already. */
void unit_make_due(struct cache *cache, struct unit *unit, enum reason reason);

static inline bool unit_is_dirty(const struct unit *unit)
{
    return unit->state.tree >= TREE_CHANGED && unit->state.tree <= TREE_BLOCKED;
}

static inline bool unit_has_writer(const struct unit *unit)
{
    return unit->state.tree == TREE_OPEN;
}

static inline bool unit_is_blocked(const struct unit *unit)
{
    return unit->state.tree == TREE_BLOCKED;
}

static inline bool unit_is_torn(const struct unit *unit)
{
    return unit->state.tree == TREE_TORN;
}

static inline bool unit_is_orphan(const struct unit *unit)
{
    return unit->state.tree == TREE_ORPHAN;
}

/* True also once some of it has been fetched again. */
static inline bool unit_is_evicted(const struct unit *unit)
{
    return unit->state.bytes != BYTES_LOCAL;
}

static inline bool unit_is_removed_by_name(const struct unit *unit)
{
    return unit->state.presence == REMOVED_BY_NAME;
}

static inline bool unit_is_removed(const struct unit *unit)
{
    return unit->state.presence == REMOVED || unit_is_removed_by_name(unit);
}

static inline bool unit_is_forgotten(const struct unit *unit)
{
    return unit->state.presence == FORGOTTEN;
}

static inline bool unit_is_due(const struct unit *unit)
{
    return unit->state.due;
}

static inline bool unit_is_temporary(const struct unit *unit)
{
    return unit->naming == NAME_TEMPORARY;
}

static inline bool unit_is_provisional(const struct unit *unit)
{
    return unit->naming == NAME_PROVISIONAL;
}

static inline bool unit_is_save(const struct unit *unit)
{
    return unit->kind == KIND_CHECKPOINT || unit->kind == KIND_UNNUMBERED;
}

/* Sealed, in the tree, and unchanged since. */
static inline bool unit_is_whole(const struct unit *unit)
{
    return unit->sealed && unit->state.presence == PRESENT && unit->state.tree == TREE_SETTLED;
}

/* What it has sealed is only this node's part of the save. */
static inline bool unit_is_part(const struct unit *unit)
{
    return unit->sealed && unit->sealed->partial;
}

static inline bool unit_is_submitted(const struct unit *unit)
{
    return unit->sending && unit->sending->partial;
}

/* Rank 0's part, without the marker that it would have if the save had finished. */
static inline bool unit_lacks_marker(const struct unit *unit)
{
    return unit_is_part(unit) && unit->sealed->part.rank == 0 && !unit->sealed->part.proven;
}

/* Sealed, but perhaps cut short. It displaces nothing, and nothing resumes from it. */
static inline bool unit_is_doubtful(const struct unit *unit)
{
    return unit_lacks_marker(unit) || (unit->sealed && manifest_doubt(unit->sealed));
}

/* A part whose fate rank 0 decides. */
static inline bool unit_follows(const struct unit *unit)
{
    return unit_is_part(unit) && unit->sealed->part.rank > 0;
}

static inline bool unit_needs_watching(const struct unit *unit)
{
    return !unit_is_forgotten(unit) &&
           (unit_is_dirty(unit) || (unit_is_torn(unit) && unit->members->len > 0) ||
            unit_is_part(unit) || unit_is_submitted(unit));
}

/* If `hurry`, has a dirty unit judged after the short quiet time. */
void unit_hurry(struct unit *unit, bool hurry);

/* The archive's current manifest, if it is the one that this node builds on. Borrowed. */
struct manifest *unit_current(const struct unit *unit);
/* The newest manifest that describes it, local or archived, or NULL. Borrowed. */
struct manifest *unit_manifest(const struct unit *unit);
bool unit_is_archived(const struct unit *unit);
/* Archived but for attributes, pins and pointers. */
bool unit_data_is_archived(const struct unit *unit);
bool unit_in_conflict(const struct unit *unit);
/* It was archived, and since then another node has removed or replaced it there. */
bool unit_has_diverged(const struct unit *unit);

/* The path that stands for it in messages and listings. The caller frees it. */
char *unit_path(const struct cache *cache, const struct unit *unit);
/* Whether it is at or below `path`, or `path` is inside it. */
bool unit_matches(const struct unit *unit, const char *path);
/* References to the units that match, oldest first. */
GPtrArray *unit_select(struct cache *cache, const char *path);
int64_t unit_order(const struct unit *unit);
int unit_compare_order(const void *left, const void *right);

const char *reason_text(enum reason reason);
