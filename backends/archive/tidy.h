/* The part of tidying that needs no mount: it only deletes. archive.h has the rest. */
#pragma once

#include "backends/archive/record.h"

/* Takes the `doomed` manifests out of `*record`, and deletes their objects and its garbage. If the
 * record has changed since it was read, they stay. `*record` becomes the latest version seen. */
int archive_purge(struct store *store, struct record **record, GPtrArray *doomed,
                  struct error *error);
/* Whether the objects of a save stay at their own paths when it goes to the trash. */
bool archive_leaves_in_place(const struct store *store, const struct record *record,
                             const struct manifest *manifest);
