/* What to mirror, keep and discard, as pure functions: no lock, clock, disk or network. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum action {
    ACTION_KEEP,
    ACTION_MIRROR_NEWEST,
    ACTION_MIRROR_PROTECTED,
    ACTION_EVICT_LATER, /* once it is archived */
    ACTION_EVICT,
    ACTION_DROP,
    ACTION_STAY_VISIBLE, /* removed here, but kept in the archive for other nodes to resume from */
    ACTION_RETIRE,
};

struct policy_checkpoint {
    bool due;
    bool archived;  /* its present generation is in the archive */
    bool committed; /* some generation of it is in the archive */
    bool removed;
    bool forced; /* removed by `ckptfs rm` */
    bool evicted;
    bool protected;
    bool doubtful; /* so it is no reason to take an older one out of the archive */
    bool
        unsettled; /* not known to be whole, or in conflict: neither counted as kept nor given up */
};

struct policy_series {
    const struct policy_checkpoint *checkpoints; /* oldest first */
    size_t count;
    unsigned keep;
    int64_t idle;     /* since the last seal */
    int64_t interval; /* the usual time between saves */
    bool run_removed;
};

/* Fills in one action for each checkpoint. */
void policy_plan(const struct policy_series *series, enum action *actions);

/* `since_due` counts the seals after the last one that was due, this one included. */
bool policy_is_nth(unsigned since_due, unsigned mirror_every);
/* Each updates a running estimate of a series with its latest save. 0 means unknown. */
int64_t policy_usual_interval(int64_t usual, int64_t latest);
uint64_t policy_recent_largest(uint64_t largest, uint64_t latest);
/* The space to keep free for the next save. */
uint64_t policy_reserve(uint64_t largest_save);

/* In the order in which they are given up. */
enum room_class {
    ROOM_FETCHED,
    ROOM_DISCARDED, /* torn or removed, and superseded */
    ROOM_ARCHIVED,
    ROOM_TORN, /* torn and not superseded: given up only when a read finds the disk full */
    ROOM_UNARCHIVED,
};

enum room_action {
    ROOM_LEAVE,
    ROOM_EVICT,
    ROOM_DISCARD
};

struct room_candidate {
    enum room_class class;
    uint64_t bytes;
    uint64_t inodes; /* freed by discarding it; evicting frees none */
    bool stalled;    /* the archive is failing, so evicting it frees nothing soon */
    bool in_use;     /* just read: not evicted ahead of a save, but counted as soon free */
    bool skippable;  /* superseded, unprotected, and in a run that allows it */
    enum room_action action;
};

struct shortage {
    uint64_t bytes;        /* for the next save, or to get under the size limit */
    uint64_t urgent_bytes; /* for a reader */
    uint64_t inodes;
    bool urgent; /* a reader has found the disk full */
};

/* Chooses actions that end the shortage. `candidates` are oldest first. Evicting one that is not
 * archived means mirroring it first. */
void policy_make_room(struct room_candidate *candidates, size_t count,
                      const struct shortage *shortage);
