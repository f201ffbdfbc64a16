/* The descriptors of backing files that this process has in place of the mount's.
 *
 * Each has a *shadow*: the mount's own descriptor, moved to a high number. The shadow answers every
 * call that is not about the file's bytes, holds the locks, and tells the daemon of the close.
 * fork() copies both. exec() closes the shadow, and the daemon then watches the other by itself.
 *
 * A descriptor can be closed unseen, so each record is checked before it is used. These calls take
 * no lock, allocate nothing, and leave errno alone. */
#pragma once

/* If the daemon agrees, makes `fd` a descriptor of the backing file. It has just been opened with
 * `flags`. Returns `fd`, which may be negative. */
int loan_take(int fd, int flags);
/* The shadow of `fd`, or else `fd`. */
int loan_shadow(int fd);
/* The same, and gives the shadow the offset of `fd`, from which a lock's range may count. */
int loan_lock(int fd);
/* Call when `copy` has just been made a duplicate of `fd`. Returns `copy`, which may be negative.
 */
int loan_share(int fd, int copy);

/* To close `fd`: call the first, close it, and give the result of the first to the second. That
 * returns 0, or the errno that the mount gave for the close. */
int loan_detach(int fd);
int loan_end(int shadow);

struct descriptor_path {
    char text[sizeof "/proc/self/fd/2147483647"];
};

const char *descriptor_path(int fd, struct descriptor_path *space);
/* `path`, or if that names a lent descriptor in /proc or /dev/fd, its shadow's name in `space`. */
const char *loan_path(const char *path, struct descriptor_path *space);
