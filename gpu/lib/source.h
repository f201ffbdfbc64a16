/* Chooses the path for each piece, reads it, and falls back when a path fails. */
#pragma once

#include "loader.h"

/* Allocates `job->sources` from `job->plan`. 0 or -ENOMEM. */
int sources_make(struct job *job);
void sources_free(struct job *job);

/* Once for each, before its first piece. It cannot fail, since the caller's descriptor remains. */
void source_open(struct job *job, struct source *source);
/* Reads the slot's piece into one of its buffers and counts it in the report. Thread-safe. */
int source_fill(struct job *job, struct slot *slot, struct ckptfs_gpu_error *error);
