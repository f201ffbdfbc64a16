/* Kernel passthrough, and the other kernel features that libfuse knows only from 3.17 on. There is
 * one mount in a process, so the state is static. Set it up in the order of these declarations. */
#pragma once

#include <stdbool.h>

#include "fs/libfuse.h"

/* After mounting, before the INIT request is read. */
void passthrough_attach(struct fuse_session *session, bool wanted);
/* From the INIT handler. */
void passthrough_negotiate(struct fuse_conn_info *connection);
/* After the reply to INIT: tries a registration with a file in `directory`. */
void passthrough_probe(const char *directory);

bool passthrough_in_use(void);
/* Why passthrough is or is not in use, as text for the user. */
const char *passthrough_reason(void);
/* Whether a file opened for direct I/O can have a shared mapping. */
bool passthrough_direct_io_maps(void);

/* A backing id for the file behind `fd`, or a negative errno. */
int passthrough_register(int fd);
void passthrough_unregister(int backing_id);

/* fuse_reply_open(), or fuse_reply_create() if there is an `entry`. A `backing_id` of 0 is none. */
int passthrough_reply_open(fuse_req_t req, const struct fuse_entry_param *entry,
                           struct fuse_file_info *info, int backing_id);
