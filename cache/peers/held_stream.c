#include "cache/peers/held_stream.h"

#include <fcntl.h>

#include "base/file.h"
#include "cache/fetch/fetch.h"

struct held_stream {
    struct cache *cache;
    struct token content;
    uint64_t offset;
    int fd;
    struct stub *stub;
};

/* A writer removes the mark before it changes a byte, so checking after the read rules out a mix.
 */
static int read_held(void *context, uint64_t offset, char *buffer, size_t length)
{
    const struct held_stream *held = context;
    struct mark mark;
    offset += held->offset;
    int rc = held->stub ? fetch_exactly(held->cache, held->stub, offset, length, NULL, NULL) : 0;
    if (rc == 0)
        rc = file_read_exactly(held->fd, buffer, length, offset);
    if (rc == 0)
        rc = mark_read(held->fd, &mark);
    return rc < 0 || token_equal(&mark.content, &held->content) ? rc : -ESTALE;
}

static void close_held(void *context)
{
    g_autofree struct held_stream *held = context;
    fetch_close(held->cache, held->stub);
    close(held->fd);
}

int held_stream_open(struct cache *cache, const struct token *content, uint64_t offset,
                     uint64_t length, struct peer_stream *stream)
{
    auto_close int fd = open_as_owner(cache->disk->held_fd, content->text, O_RDONLY);
    struct held_stream held = {cache, *content, offset, fd, NULL};
    int rc = fd < 0 ? fd : fetch_open(cache, fd, &held.stub);
    if (rc < 0)
        return rc;
    held.fd = steal_fd(&fd);
    *stream = (struct peer_stream){length, g_memdup2(&held, sizeof held), read_held, close_held};
    return 0;
}
