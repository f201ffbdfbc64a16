/* Zip files, of which only the directory is read. Results as in document.h; only -EBADMSG sets
 * `error`, to words that can follow the file's name. */
#pragma once

#include <glib.h>
#include <zip.h>

#include "base/error.h"

#define ZIP_FILE_MAX_ENTRIES 500000

G_DEFINE_AUTOPTR_CLEANUP_FUNC(zip_t, zip_discard)

/* The caller discards `*zip`, and still owns `fd`. */
int zip_file_open(int fd, zip_t **zip, struct error *error);
/* As the end of the file gives it; UINT64_MAX if it gives none. */
uint64_t zip_file_directory_start(int fd);
/* At most ZIP_FILE_MAX_ENTRIES. */
int zip_file_entry_count(zip_t *zip);
/* Never NULL. */
const char *zip_file_entry_name(zip_t *zip, int index);

/* Whether a model of Keras or Stable-Baselines3 has the entry that its writer adds last. A sound
 * zip of anything else gives -ENOTSUP: Python closes a zip properly even on an exception. */
int zip_file_check(int fd, const char *name, struct error *error);
