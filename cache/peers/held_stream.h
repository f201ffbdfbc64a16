#pragma once

#include "cache/model/state.h"
#include "peer/server.h"

/* Not locked. Answers a peer with a range of a content in held/. What a stub lacks of the range is
 * fetched or checked first. The stream is cut if the file is opened for writing meanwhile. */
int held_stream_open(struct cache *cache, const struct token *content, uint64_t offset,
                     uint64_t length, struct peer_stream *stream);
