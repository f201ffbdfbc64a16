/* Records for objects that another tool wrote. These block on the store, and change no object's
 * bytes. `*record` is the caller's, and is the latest version seen even after a failure. */
#pragma once

#include "backends/archive/record.h"

/* Tags the objects of `manifest`, and makes it current under `name`. Each file must have its key
 * and ETag, and gains its `note_id`. Nothing happens if the name has a current manifest already.
 * OBJECT_GONE if an object has changed, and -EEXIST if the record has another use for its key. */
int archive_adopt(struct store *store, const char *directory, const char *name,
                  struct manifest *manifest, char **tags, struct record **record,
                  struct error *error);

/* Gives the record's files that have no checksums those of the same objects in `read`. */
int archive_add_checksums(struct store *store, struct record **record, const struct manifest *read,
                          struct error *error);
