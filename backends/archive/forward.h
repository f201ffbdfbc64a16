/* A rename copies objects to new keys and deletes the old ones, perhaps while another node reads
 * them. So it leaves a *forwarding note* under the old name, which gives the new one. A note is
 * only a hint: the reader checks the bytes against its own checksums. Both calls block on the
 * store.
 */
#pragma once

#include "backends/archive/record.h"

#define FORWARD_FOLDER ARCHIVE_OWN "/moved"

/* `loose` tells whether the new name is a loose file's, rather than a save's. */
int forward_note(struct store *store, const char *from_directory, const char *from_name,
                 const char *directory, const char *name, bool loose, struct error *error);

/* Follows the notes from a name to an object, other than `tried`, that has the size and checksums
 * of `entry`. Returns its key, which the caller frees, or NULL. */
char *forward_find(struct store *store, const char *directory, const char *name,
                   const struct entry *entry, const char *tried);
