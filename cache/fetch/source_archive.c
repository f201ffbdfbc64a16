/* The archive as a stub's source. An object can move while it is being read: to make way for a new
 * generation, into the trash, or because another node renamed it. */
#include "backends/archive/blocks.h"
#include "backends/archive/forward.h"
#include "cache/fetch/cold.h"
#include "cache/fetch/source.h"
#include "cache/model/folder.h"

/* An object can move to a spare key, then to its final key, and then be renamed. */
#define MAX_MOVES 3

struct archived_file {
    struct source source;
    struct cache *cache;
    struct token content;
    char *directory; /* of its record */
    char *name;
    bool loose;

    pthread_mutex_t lock;
    struct entry *found; /* the object, where it was last found */
};

static struct source *find(struct cache *cache, const struct token *content)
{
    const struct holder *holder = contents_source(cache, content);
    if (!holder)
        return NULL;
    struct archived_file *file = g_new(struct archived_file, 1);
    *file = (struct archived_file){
        .source = {&archive_source, entry_copy(holder->entry), g_strdup(holder->entry->key),
                   holder->entry->block_size == BLOCK_BYTES &&
                       !cache->peers->share_downloads(cache, holder->unit->directory)},
        .cache = cache,
        .content = *content,
        .directory = g_strdup(holder->unit->directory),
        .name = g_strdup(holder->unit->name),
        .loose = holder->unit->kind == KIND_LOOSE,
        .found = entry_copy(holder->entry),
    };
    pthread_mutex_init(&file->lock, NULL);
    return &file->source;
}

static void free_source(struct source *source)
{
    struct archived_file *file = (struct archived_file *)source;
    entry_free(source->entry);
    g_free(source->name);
    g_free(file->directory);
    g_free(file->name);
    entry_free(file->found);
    pthread_mutex_destroy(&file->lock);
    g_free(file);
}

static struct entry *copy_if_elsewhere(const struct entry *entry, const struct entry *tried)
{
    bool same = g_str_equal(entry->key, tried->key) &&
                (tried->crcs || g_strcmp0(entry->etag, tried->etag) == 0);
    return same ? NULL : entry_copy(entry);
}

/* Another object that should have the same bytes, which the caller frees, or NULL. */
static struct entry *relocate(const struct archived_file *file, const struct entry *tried)
{
    struct cache *cache = file->cache;
    const struct entry *wanted = file->source.entry;
    auto_record struct record *record = NULL;
    struct error ignored;
    if (!file->loose &&
        record_load(cache->store, file->directory, file->name, &record, &ignored) == 0)
        FOR_EACH (struct manifest, manifest, record->manifests)
            FOR_EACH (struct entry, entry, manifest->entries)
                if (entry->etag && token_equal(&entry->id, &wanted->id))
                    return copy_if_elsewhere(entry, tried);

    g_autofree char *forwarded =
        forward_find(cache->store, file->directory, file->name, wanted, tried->key);
    LOCK_SCOPE(&cache->lock);
    folder_request(cache, file->directory);
    const struct holder *holder = contents_source(cache, &file->content);
    return forwarded ? entry_copy(&(struct entry){.key = forwarded})
           : holder  ? copy_if_elsewhere(holder->entry, tried)
                     : NULL;
}

static int read_block(struct source *source, struct download *request, struct error *error)
{
    struct archived_file *file = (struct archived_file *)source;
    struct entry entry = *source->entry;
    if (request->more == 0 &&
        file->cache->peers->fetch(file->cache, file->directory, file->name, &entry, request))
        return 0;
    struct entry *object;
    {
        LOCK_SCOPE(&file->lock);
        object = entry_copy(file->found);
    }
    int rc = 0;
    for (int moves = 0; object; moves++) {
        entry.key = object->key;
        entry.etag = object->etag;
        rc = download_blocks(file->cache->store, &entry, request, error);
        if (rc == 0 && moves > 0) {
            LOCK_SCOPE(&file->lock);
            entry_free(file->found);
            file->found = entry_copy(object);
        }
        bool moved = (rc == -ENOENT || rc == -ESTALE || rc == -EBADMSG) && moves < MAX_MOVES;
        struct entry *elsewhere = moved ? relocate(file, &entry) : NULL;
        entry_free(object);
        object = elsewhere;
    }
    cold_note_failure(file->cache, &file->content, rc);
    return rc;
}

static uint64_t progress(const struct source *source)
{
    const struct cache *cache = ((const struct archived_file *)source)->cache;
    return cache->store->bytes_received + cache->swarm_bytes;
}

const struct source_ops archive_source = {find, read_block, progress, free_source};
