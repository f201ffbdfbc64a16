/* The parts of replica sets that this node keeps: its own, and replicas of its partners'. Their
 * files are in held/, under the same contents on every node, so two sets that share a file store it
 * once. A replica's file is a stub that has all its bytes. So whoever reads it first has them
 * checked, by fetch/source_replica.c.
 *
 * All are called locked unless noted, and what they return is borrowed. */
#pragma once

#include "cache/model/unit.h"
#include "job/statement.h"

struct kept_part {
    /* Kept in the index, once it is whole. */
    char *run;
    struct replica_set *set;
    unsigned part; /* the rank that it belonged to in the set's job */
    bool own;
    struct manifest *files;   /* NULL if rank 0 wrote nothing */
    struct manifest *outline; /* part 0 only */
    int64_t kept_at;          /* wall clock */
    bool released;            /* it stays only until its stubs have been checked */

    bool whole;
    bool safe;      /* so rank 0 says of its set, and no node is out of touch */
    bool due;       /* so rank 0 says too */
    bool carried;   /* the job that is joining takes its set over */
    bool withdrawn; /* the user has removed its save by name */
};

struct replicas *replicas_new(void);
void replicas_free(struct replicas *replicas);
/* Not locked. */
int replicas_load(struct cache *cache, struct error *error);

/* An array of struct kept_part, which includes those that are released. */
const GPtrArray *replicas_all(const struct cache *cache);
/* NULL if there is none, or it is released. */
struct kept_part *replicas_find(const struct cache *cache, const struct token *set, unsigned part);
/* The unit's sealed part, without what it has of an earlier commit: other nodes' files, and those
 * that are only in the archive. The caller unrefs it. It may have no entries. */
struct manifest *replicas_own_files(struct cache *cache, const struct unit *unit);

enum kept_as {
    KEPT_ANYHOW,
    KEPT_SAFE,
    KEPT_CARRIED,
};

/* The newest own part that has exactly those files, or NULL. */
const struct kept_part *replicas_of_unit(struct cache *cache, const struct unit *unit,
                                         enum kept_as as);

/* From now on, held/ keeps its contents unchanged. Copies what it needs from `model`. */
struct kept_part *replicas_add(struct cache *cache, const struct kept_part *model);
/* It is durable after the next flush of the index. */
void replicas_note_whole(struct cache *cache, struct kept_part *kept);
void replicas_release(struct cache *cache, struct kept_part *kept);
/* The same for those of a run, except the carried ones if `spare_carried`. */
void replicas_release_run(struct cache *cache, const char *run, bool spare_carried);
/* Forgets those that are released, or whose job is over and whose save is archived or old, so that
 * held/ can be swept. */
void replicas_sweep(struct cache *cache);
/* Releases parts until `wanted` bytes will be freed, and returns how many will. Replicas go before
 * this node's own parts, and unfinished ones first. */
uint64_t replicas_give_way(struct cache *cache, uint64_t wanted);
/* The space that only they take. */
uint64_t replicas_bytes(struct cache *cache);

bool replicas_keep(const struct cache *cache, const struct token *content);
/* The path, size and checksums of a file that was fetched as a replica, or NULL. */
const struct entry *replicas_checksums(const struct cache *cache, const struct token *content);
/* held/ now has all the bytes of this content. Takes a reference to `crcs`. */
void replicas_note_fetched(struct cache *cache, const struct token *content, GBytes *crcs);
/* Whether held/ has the bytes, checked or not. */
bool replicas_have_bytes(struct cache *cache, const struct entry *entry);
/* Releases every part that has this content, and tears the saves that have it. */
void replicas_note_damage(struct cache *cache, const struct token *content);

/* Adds the run's whole parts. For an enrolment, it checks their files and adds outlines. */
void replicas_state(struct cache *cache, const char *run, bool enrolling,
                    struct statement *statement);

/* As ledger_host.is_archived(). */
bool replicas_are_covered(struct cache *cache, const struct notice *save, int64_t saved_at,
                          bool due);
