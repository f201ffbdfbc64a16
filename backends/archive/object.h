/* Single data objects: telling whose they are, reading them verified, and copying them. All block
 * on the store and are thread-safe. */
#pragma once

#include "backends/archive/manifest.h"
#include "backends/archive/record.h"
#include "backends/store.h"

/* How many requests one operation keeps in flight. */
#define ARCHIVE_WIDTH 16

/* Every object is written with a note that holds its entry's id. The caller frees it. */
char *object_note(const struct entry *entry);
/* The note of an object as JSON, the caller's; NULL if another tool wrote the object. */
json_t *object_parse_note(const struct store_object *object);
bool object_has_id(const struct store_object *object, const struct token *id);

/* Call after a write that returned `rc`. Returns 0 and sets `*etag` if the object was stored
 * despite a failure, as happens when a reply is lost. */
int object_check_written(struct store *store, int rc, const char *key, const struct token *id,
                         char **etag);

/* Fetches one block and checks it, writing it at its offset in `fd` unless that is negative. After
 * a failure, that range of `fd` has undefined contents. -EBADMSG if it does not match its
 * checksum. */
int object_read_block(struct store *store, const struct entry *entry, uint64_t block, int fd,
                      struct error *error);

/* Whether the entry's object is in the store. OBJECT_GONE if it is missing or is another one. */
int object_confirm(struct store *store, const struct entry *entry, struct error *error);
/* The same for every file of a manifest. */
int object_confirm_all(struct store *store, const struct manifest *manifest, struct error *error);

/* Copies the object of `from` to `key` inside the store, as the object with `id`. OBJECT_GONE if
 * the source is not there; -ESTALE if a condition of `write` is false. */
int object_copy(struct store *store, const struct entry *from, const char *key,
                const struct token *id, const struct store_write *write, char **etag,
                struct error *error);
