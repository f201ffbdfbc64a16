/* Deleting a record's garbage. It blocks on the store, and can be stopped and repeated. */
#pragma once

#include "backends/archive/record.h"

/* From this many files on, a save costs too many requests to handle each of them separately. */
#define MANY_FILES 256

/* Deletes the garbage of `*record`, which becomes the latest version seen. `copied` is as in struct
 * tidying. `fresh` says that the caller itself has just made all of it garbage, so that no other
 * object can have come to those keys. */
int archive_sweep(struct store *store, struct record **record, GHashTable *copied, bool fresh,
                  struct error *error);
