/* The part of tidying that needs no mount: it only deletes. archive.h has the rest. */
#pragma once

#include "backends/archive/record.h"

/* Takes the `doomed` manifests out of `*record`, and deletes their objects and its garbage. If the
 * record has changed since it was read, they stay. `*record` becomes the latest version seen. */
int archive_purge(struct store *store, struct record **record, GPtrArray *doomed,
                  struct error *error);
/* Deletes its garbage. `copied` is as in struct tidying. */
int archive_sweep(struct store *store, struct record **record, GHashTable *copied,
                  struct error *error);
