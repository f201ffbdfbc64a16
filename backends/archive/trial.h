/* Shows that a store can hold an archive, by doing to a small checkpoint what a mount does. */
#pragma once

#include "backends/store.h"

/* Commits, overwrites, renames, reads and removes it. It blocks on the store. All of its keys are
 * in TRIAL_FOLDER, where no mount sees them, and `gc` purges those that a crash leaves. */
int archive_try(struct store *store, struct error *error);
