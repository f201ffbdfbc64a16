#pragma once

#include "base/error.h"
#include "formats/pickle.h"

/* Whether a file of torch.save holds its pickle and every storage that this names. No storage is
 * read. Results as in document.h; only -EBADMSG sets `error`, to words that can follow the file's
 * name. On success the caller frees `*pickle`. */
int torch_zip_check(int fd, struct pickle **pickle, struct error *error);
