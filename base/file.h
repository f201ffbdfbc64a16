/* File primitives. All return 0 (or a descriptor, which the caller closes) or a negative errno. */
#pragma once

#include <glib.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* openat() that follows no symlink and never leaves `root_fd`. "" opens the root itself. */
int file_open_beneath(int root_fd, const char *path, int flags, mode_t mode);
/* Opens the file behind `fd` again, with its own offset and flags, even if it was unlinked. */
int file_reopen(int fd, int flags);
/* Gives the file behind `fd` another name, or its first if it was made with O_TMPFILE. */
int file_link(int fd, int directory_fd, const char *name);
/* Follows no symlink. */
int file_chmod(int root_fd, const char *path, mode_t mode);

/* -ENODATA if the file ends first. */
int file_read_exactly(int fd, void *buffer, size_t length, uint64_t offset);
int file_write_exactly(int fd, const void *buffer, size_t length, uint64_t offset);
/* Reports, once for each open file, a failure of the kernel to write the file's pages to the disk.
 * It writes nothing and does not wait. */
int file_check_writeback(int fd);
/* Makes the empty file `to` a copy of `from`: a reflink where the filesystem has them. */
int file_copy(int from, int to);

/* Whether a negative errno says that the disk, or a quota on it, is full. */
bool file_is_full(int rc);
/* Whether it says that a path leads nowhere, as opposed to a fault on the way. */
bool file_is_missing(int rc);

struct dirent;
typedef void file_visitor(void *context, int directory_fd, const struct dirent *entry);
/* Visits a directory's entries, without "." and "..". */
int file_visit(int root_fd, const char *path, file_visitor *visit, void *context);
/* Their names, sorted. The caller unrefs `*names`. */
int file_list(int root_fd, const char *path, GPtrArray **names);
/* Like rm -rf: follows no symlink, and a missing path is no error. */
int file_remove_tree(int root_fd, const char *path);
