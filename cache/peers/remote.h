/* Reading a peer's file. The reader gets a stub that has no name, and whose source is the peer. It
 * is kept for a while, so that opening the file again fetches nothing. The peer keeps no state. */
#pragma once

#include "cache/fetch/source.h"
#include "cache/peers/run.h"
#include "cache/vfs.h"
#include "peer/server.h"

extern const struct source_ops peer_source;

/* Returns a read-only descriptor of a stub or a copy, which the caller closes. It asks nobody. */
int remote_open(struct shared_run *run, struct peer_file *file);
void remote_note_renamed(struct shared_run *run, const char *from, const char *to);
/* Deletes the stubs that have not been opened for `idle`, and are not being read. */
void remote_expire(struct shared_run *run, int64_t idle);

/* The other end: fills in `stream` for a peer's request, or returns an errno. -ESTALE if this node
 * no longer has that version of the file. */
int remote_serve(struct shared_run *run, json_t *request, struct peer_stream *stream);
