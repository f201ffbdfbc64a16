/* A replica as a stub's source. The stub has its bytes already, so a block is only checked. */
#include "backends/archive/blocks.h"
#include "cache/disk/mark.h"
#include "cache/fetch/source.h"
#include "cache/model/replicas.h"

struct replica_file {
    struct source source;
    struct cache *cache;
    _Atomic uint64_t checked;
};

static struct source *find(struct cache *cache, const struct token *content)
{
    const struct entry *entry = replicas_checksums(cache, content);
    if (!entry)
        return NULL;
    struct replica_file file = {
        {&replica_source, entry_copy(entry), g_strdup(entry->path), false}, cache, 0};
    return g_memdup2(&file, sizeof file);
}

static void free_source(struct source *source)
{
    entry_free(source->entry);
    g_free(source->name);
    g_free(source);
}

static int check_block(struct source *source, struct download *request, struct error *error)
{
    struct replica_file *file = (struct replica_file *)source;
    const struct entry *entry = source->entry;
    uint64_t offset = request->block * entry->block_size;
    uint32_t crc = 0;
    int rc = blocks_checksum(request->fd, offset, blocks_length(entry, request->block),
                             entry->block_size, &crc);
    file->checked++;
    if (rc == 0 && GUINT32_FROM_BE(crc) == blocks_crc(entry, request->block))
        return 0;
    LOCK_SCOPE(&file->cache->disk->mark_lock);
    (void)mark_write(request->fd, &(struct mark){.lost = -EIO});
    LOCK_SCOPE(&file->cache->lock);
    replicas_note_damage(file->cache, &entry->content);
    return error_set(error, -EBADMSG,
                     "its replica on this disk is damaged at byte %" G_GUINT64_FORMAT
                     "; join again to resume from another",
                     offset);
}

static uint64_t progress(const struct source *source)
{
    return ((const struct replica_file *)source)->checked;
}

const struct source_ops replica_source = {find, check_block, progress, free_source};
