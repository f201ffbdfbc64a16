/* Which open files are lent to the preloaded library, and what the mount owes them meanwhile.
 *
 * The kernel sees none of the writes through a lent descriptor. So while one can write, the kernel
 * caches neither the file's attributes nor its pages, and its handle stays open, even after the
 * kernel has released it. There is one mount in a process, so the state is static.
 *
 * The tree must not be locked during these calls. */
#pragma once

#include <jansson.h>

#include "fs/handles.h"

void loans_start(void);
/* Once no request is served any more. The handles that are still lent stay open. */
void loans_stop(void);

/* Whether to lend the file that `handle` has just opened with `flags`. */
bool loan_is_offered(const struct request *request, struct handle *handle, int flags);
/* A descriptor, the caller's, with the handle's access mode. A guest gets none that can write. */
int loan_make(const struct request *request, struct handle *handle, bool to_guest);
/* Whether a FLUSH comes from the swap itself, and not from the program's close. */
bool loan_is_swapping(struct handle *handle);
/* Ends the loans of `node` if nothing can write through them any more. */
void loans_collect(struct node *node);

/* For `status`: {files_read, files_written, writing}. */
json_t *loans_describe(void);
