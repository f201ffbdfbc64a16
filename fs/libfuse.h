/* libfuse's low-level API, from 3.10 on. */
#pragma once

#define FUSE_USE_VERSION 312
#include <fuse_lowlevel.h>

#define LIBFUSE_AT_LEAST(minor) (FUSE_MAJOR_VERSION > 3 || FUSE_MINOR_VERSION >= (minor))

/* The name that the kernel gives a file opened with O_TMPFILE. */
#define LIBFUSE_NO_NAME "/"

#if LIBFUSE_AT_LEAST(14)
/* Has a mounted session read and write its device through `hooks`. It still splices replies. */
void libfuse_hook(struct fuse_session *session, struct fuse_custom_io hooks);
#endif

/* A libfuse 3.18 that was built for an old glibc never answers a STATX request, and its caller
 * hangs for good. After one refusal the kernel asks with GETATTR. */
void libfuse_refuse_statx(struct fuse_session *session);
