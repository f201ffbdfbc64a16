/* The numbered changes of a shared run. Rank 0's log has those that some node has yet to make.
 * Every node's log has its position: the number of the last change that it has made.
 *
 * The file is written, but synced only when it is closed. So it outlasts a crash of the daemon, and
 * must be deleted after one of the machine. If a write fails, the log goes on in memory, and the
 * file is refused by the next open. Not thread-safe. */
#pragma once

#include <glib.h>
#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct change_log {
    int64_t position;
    GQueue changes;     /* JSON, the oldest first; the last has the number `position` */
    json_t *unfinished; /* a change that the last daemon began, or NULL */

    int fd;
    off_t size;
    off_t intended_size; /* 0 unless a change is being made */
    bool incomplete;     /* the file lacks some change */
};

/* The caller closes the log, even after a failure. -EBADMSG if the file cannot be trusted. */
int change_log_open(int directory_fd, const char *name, bool fresh, struct change_log *log);
void change_log_close(struct change_log *log);

/* The number of the last change that has left the log. */
static inline int64_t change_log_trimmed(const struct change_log *log)
{
    return log->position - log->changes.length;
}

/* Call it before making a change, and change_log_finish() afterwards. The log keeps a copy of
 * a change that was `made`. */
void change_log_intend(struct change_log *log, const json_t *change);
void change_log_finish(struct change_log *log, json_t *change, bool made);
/* Forgets the changes up to `position`. */
void change_log_trim(struct change_log *log, int64_t position);
/* For the other ranks. The first makes the next change `unfinished`, until the second is called. */
void change_log_begin(struct change_log *log, json_t *change);
void change_log_set_position(struct change_log *log, int64_t position);
