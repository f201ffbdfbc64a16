/* Symlinks and pointer files that name checkpoints. They protect their targets. One that lies
 * beside its target is a *pointer*: it is archived inside that checkpoint's manifest, never on its
 * own, so that no node sees it without the checkpoint. */
#pragma once

#include "cache/model/unit.h"

struct link {
    char *path;
    char *target;        /* relative to the mount */
    struct entry *entry; /* NULL unless it lies beside its target */
    int64_t made_at;
    int64_t gone_at; /* 0 while it exists */
};

void link_free(struct link *link);

/* Not locked. Reads the symlink or pointer file at `path`. Called as soon as one is written, since
 * the next save may rewrite it before the sealer comes by. */
void links_note(struct cache *cache, const char *path);
/* Not locked. Puts back the newest pointers of the checkpoints that a directory shows. */
void links_restore(struct cache *cache, const char *directory);

/* The rest are called locked. */

void links_note_gone(struct cache *cache, const char *path);
/* Call it before links_note_gone(). A link that is renamed soon after it was made had only a
 * temporary name, which no checkpoint keeps. */
void links_note_renamed(struct cache *cache, const char *path);
/* Whether a pointer beside the unit names it, and was written after the files of `save`. */
bool links_prove(struct cache *cache, const struct unit *unit, const struct manifest *save);
/* The checkpoint that the newest pointer in `directory` names, unless that is one to a best or to
 * some other chosen checkpoint; or NULL. `*name` is then the pointer's. Both are borrowed. */
struct unit *links_find_latest(struct cache *cache, const char *directory, const char **name);
bool links_is_pointer(struct cache *cache, const char *path);
/* Attaches a pointer to a sealed checkpoint, or with a NULL entry detaches it. */
void links_set_pointer(struct cache *cache, struct unit *unit, const char *name,
                       const struct entry *entry);
/* Brings the manifests of sealed checkpoints into line with the pointers seen. */
void links_attach(struct cache *cache);
