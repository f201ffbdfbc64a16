/* A process that makes a plan, and then gives any range of its output to the one that started it.
 * It reads the checkpoint by its path, as any other program would.
 *
 * It is started as `ckptfs SERVE_COMMAND CHECKPOINT DTYPE [UID GID GROUP...]`. Descriptor
 * SERVE_FIRST_FD is memory with SERVE_BYTES for each channel, and those after it are the channels:
 * sockets that take one request at a time. It ends when they are closed, or when it has been
 * unused for SERVE_IDLE_SECONDS.
 *
 * Its first reply, on channel 0, answers no request. The channel's memory then has the JSON {files:
 * {name: size}, mode, uid, gid, mtime, warnings}. */
#pragma once

#include <stdint.h>

#include "base/error.h"

#define SERVE_COMMAND "--serve-weights"
#define SERVE_FIRST_FD 3
#define SERVE_CHANNELS 8
#define SERVE_BYTES ((size_t)1 << 20)
#define SERVE_IDLE_SECONDS 60

enum serve_verb {
    SERVE_HOLD, /* keeps the checkpoint's files open; -ESTALE if they are no longer the same */
    SERVE_RELEASE,
    SERVE_READ,           /* only while they are held */
    SERVE_READ_CAREFULLY, /* slower, but safe while they may be written */
};

struct serve_request {
    uint32_t verb;
    uint32_t file; /* its place among `files` */
    uint64_t offset;
    uint64_t length;
};

struct serve_reply {
    int32_t code;
    struct error error;
};

/* `words` are those after SERVE_COMMAND. */
_Noreturn void serve_weights(char *const *words);
