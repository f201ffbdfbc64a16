/* One node's part in one round. It is committed like any save, but to its own record in the round's
 * folder, so listings of the run do not show it. That record owns the part's objects until the
 * save's record names them. Every call blocks on the store. */
#pragma once

#include "backends/archive/archive.h"
#include "job/message.h"

/* Where the round's part records and answers are. The caller frees it. */
char *part_folder(const struct token *round);

/* Whether the round can still commit. It can while its intent is in the save's record. */
bool part_round_is_open(const struct record *record, const struct token *round);

/* Uploads this rank's files of `commit->manifest`, for the round that the manifest names. The
 * intent that it writes first serves as this node's answer to the round. Calling it again resumes
 * the upload. Once the round is over it does nothing. */
int part_deliver(struct store *store, const struct commit *commit, struct error *error);

/* Withdraws a part that was given to part_deliver(). If the round is still open, tells the leader
 * that the part is lost. Otherwise deletes any of its objects that were not committed. */
int part_withdraw(struct store *store, const char *directory, const char *name,
                  const struct manifest *part, struct error *error);

/* Deletes a part's record, and those of its objects that `save` does not name. `save` must have
 * been read after the round was over. */
int part_dissolve(struct store *store, struct record **part, const struct record *save,
                  struct error *error);
