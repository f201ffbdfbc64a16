/* Copying an object that has left standard storage would thaw it, and bill the rest of its minimum
 * duration. So after a rename it stays at its key and in its record, the *owner*, and the new
 * record's entry *refers* to it. The owner lists each reference, and keeps the object while any is
 * left.
 *
 * An intent names an entry's owner before the reference is made, and garbage names it until the
 * reference has been dropped. So whatever is interrupted leaves no reference behind. All of these
 * block on the store. */
#pragma once

#include "backends/archive/archive.h"

/* The name of the record that a loose file has if it refers to an object, or owns one that is
 * referred to. The caller frees it. */
char *reference_loose_name(const char *name);
/* Gives that record to the loose file that `seen` describes, unless it has one. */
int reference_record_loose(struct store *store, const struct record *seen, struct error *error);

/* 1 if the origin's object is to be referred to, and 0 if it may be copied or is gone. */
int reference_is_needed(struct store *store, const struct origin *origin, struct error *error);
/* Makes `entry` refer to it. Only reference_make() tells the owner. */
void reference_assign(struct entry *entry, const struct origin *origin);
/* For those of `entries` that refer to an object, and are in an intent of `*record`. OBJECT_GONE if
 * an owner has given its object up. */
int reference_make(struct store *store, struct record **record, const GPtrArray *entries,
                   GHashTable *origins, struct error *error);
/* For those of the record's `garbage` that name an owner. It deletes each object that nothing else
 * needs. */
int reference_drop(struct store *store, const GPtrArray *garbage, struct error *error);
