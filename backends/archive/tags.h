/* The tags of data objects. Records get none of them, so no lifecycle rule that filters on one can
 * reach a record. Lists are NULL-terminated "KEY=VALUE" strings, which the caller frees. */
#pragma once

#include "backends/archive/manifest.h"
#include "backends/store.h"

#define TAG_EXPERIMENT "experiment"
#define TAG_OWNER "owner"
/* Says whether a lifecycle rule may expire the object. */
#define TAG_ROLE "ckptfs"
#define TAG_ROLE_CHECKPOINT "checkpoint"
#define TAG_ROLE_KEEP "keep"
#define TAGS_AUTOMATIC 3

/* For the objects of `manifest`, which belongs to the directory `run`. May block on the user
 * database. */
char **tags_new(const char *run, const struct manifest *manifest);
/* Points into `tags`, which may be NULL; NULL if there is no such key. */
const char *tags_find(char **tags, const char *key);
/* The user's name, or else the number. The caller frees it. */
char *tags_user_name(uid_t uid);

/* Sets `*tags` to NULL, and succeeds, where the store has no tags or may not show them. */
int tags_read(struct store *store, const char *key, char ***tags, struct error *error);
/* Adds those of `tags` whose keys the object lacks, as far as there is room, and sets its role. It
 * succeeds where the store has no tags. */
int tags_add(struct store *store, const char *key, char **tags, struct error *error);
/* If `manifest` pins or unpins `before` (which may be NULL), changes the role of its objects. */
int tags_follow_pin(struct store *store, const struct manifest *before,
                    const struct manifest *manifest, struct error *error);
/* The same for those of its `entries` that refer to an object, which may have had another role. */
int tags_follow_references(struct store *store, const struct manifest *manifest,
                           const GPtrArray *entries, struct error *error);
