/* A *mark* is an extended attribute that holds the state of a file or directory in the tree. It
 * follows the file through renames, and survives the loss of the index.
 *
 * A file's mark gives an id to its bytes, called its *content*. The mark is removed before the file
 * can be written, so a marked file has no writer and never changes. A *stub* is a marked file whose
 * bytes are in the archive. A *lost* file is one whose bytes the disk failed to store: its mark has
 * no content, and stays until the file is replaced. A directory's mark says that it has not been
 * filled in from the archive yet. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

#include "base/token.h"

struct mark {
    struct token content; /* empty if the file has no mark */
    bool stub;
    bool recalled;  /* it was a stub, and has been fetched whole */
    int lost;       /* the negative errno with which the disk failed to store it, or 0 */
    uint32_t nonce; /* distinguishes successive stubs of one content */
    int64_t mtime;  /* a stub's true mtime, since fetching changes the one on the disk */
};

static inline bool mark_exists(const struct mark *mark)
{
    return mark->content.text[0] != '\0';
}

/* All return 0 or a negative errno, and work even if the file's mode denies its owner access. A
 * mark that cannot be parsed gives -EIO, because the file might be a stub. */
int mark_read(int fd, struct mark *mark);
int mark_read_path(const char *absolute_path, struct mark *mark);
/* Removes the file's mark if `mark` has no content and is not `lost`. */
int mark_write(int fd, const struct mark *mark);

/* True also if the mark cannot be read, since listing a directory again does no harm. */
bool mark_is_unfilled(int directory_fd);
int mark_set_unfilled(int directory_fd, bool unfilled);

/* A *stamp* is a second attribute, which tells peers one version of a file from the next. It is the
 * wall time at which the file was last opened for writing in a shared run, or 0 for none. */
int64_t mark_read_stamp(int fd);
int mark_write_stamp(int fd, int64_t stamp);

/* Corrects a stub's attributes to those of the file that it stands for. */
void mark_apply(const struct mark *mark, struct stat *attributes);

/* Like file_open_beneath() and file_reopen(), for the daemon's own use. If the file's mode denies
 * its owner access, they add that permission for the duration of the call. */
int open_as_owner(int root_fd, const char *path, int flags);
int reopen_as_owner(int fd, int flags);
