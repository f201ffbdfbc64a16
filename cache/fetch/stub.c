#include "cache/fetch/stub.h"

#include <fcntl.h>
#include <inttypes.h>

#include "backends/archive/blocks.h"
#include "base/file.h"
#include "base/parallel.h"
#include "cache/model/contents.h"
#include "formats/document.h"

#define BLOCKS_PREFIX "fetched/"

/* A page fault reads this far to either side: half of the mount's read-ahead. */
#define FAULT_REACH (UINT64_C(2) << 20)

/* The index holds the stub's nonce, then a 0 or a 1 for each block. */
static char *saved_prefix(const struct stub *stub)
{
    return g_strdup_printf("%08" PRIx32 ":%" PRIu64 ":", stub->mark.nonce,
                           stub->source->entry->block_size);
}

static void load_blocks(struct cache *cache, struct stub *stub)
{
    g_autofree char *key = g_strconcat(BLOCKS_PREFIX, stub->mark.content.text, NULL);
    g_autofree char *saved = index_get(cache->index, key);
    g_autofree char *prefix = saved_prefix(stub);
    size_t start = strlen(prefix);
    if (!saved || !g_str_has_prefix(saved, prefix) || strlen(saved) != start + stub->block_count)
        return;
    for (uint64_t block = 0; block < stub->block_count; block++)
        if (saved[start + block] == '1' && stub->blocks[block] == BLOCK_ABSENT) {
            stub->blocks[block] = BLOCK_PRESENT;
            stub->present++;
        }
}

void stub_forget_unsynced(struct cache *cache, struct stub *stub)
{
    for (uint64_t block = 0; block < stub->block_count; block++)
        if (stub->blocks[block] == BLOCK_PRESENT)
            stub->blocks[block] = BLOCK_ABSENT;
    stub->present = 0;
    stub->unsaved = false;
    stub->losses++;
    load_blocks(cache, stub);
}

void stub_save(struct cache *cache, const struct stub *stub, const uint8_t *blocks)
{
    g_autofree char *key = g_strconcat(BLOCKS_PREFIX, stub->mark.content.text, NULL);
    g_autofree char *prefix = saved_prefix(stub);
    g_autoptr(GString) value = g_string_new(prefix);
    for (uint64_t block = 0; block < stub->block_count; block++)
        g_string_append_c(value, blocks[block] == BLOCK_PRESENT ? '1' : '0');
    index_put(cache->index, key, value->str);
}

void fetch_forget(struct cache *cache, const char *content)
{
    g_autofree char *key = g_strconcat(BLOCKS_PREFIX, content, NULL);
    g_autofree char *saved = index_get(cache->index, key);
    if (saved)
        index_put(cache->index, key, NULL);
}

GArray *stub_tensor_ends(const struct stub *stub)
{
    GArray *ends = g_array_new(false, false, sizeof(uint64_t));
    uint64_t length = 0;
    if (stub->block_count <= 2 * AHEAD_FREE ||
        !g_str_has_suffix(stub->source->entry->path, ".safetensors") ||
        file_read_exactly(stub->fd, &length, sizeof length, 0) < 0)
        return ends;
    length = GUINT64_FROM_LE(length);
    if (length == 0 || length > stub->source->entry->block_size - sizeof length)
        return ends;

    g_autofree char *text = g_try_malloc(length);
    json_auto_t *header = NULL;
    if (!text || file_read_exactly(stub->fd, text, length, sizeof length) < 0 ||
        document_parse_json(text, length, &header) < 0)
        return ends;
    const char *name = NULL;
    json_t *tensor = NULL;
    json_object_foreach (header, name, tensor) {
        const json_t *offset = json_array_get(json_object_get(tensor, "data_offsets"), 1);
        uint64_t end = sizeof length + length + (uint64_t)json_integer_value(offset);
        g_array_append_val(ends, end);
    }
    return ends;
}

void stub_note_ends(struct stub *stub, const GArray *ends)
{
    uint64_t size = stub->source->entry->block_size;
    for (guint i = 0; i < ends->len; i++) {
        uint64_t end = g_array_index(ends, uint64_t, i);
        ahead_note_end(&stub->ahead, (end - 1) / size);
        ahead_note_edge(&stub->ahead, (end - FAULT_REACH) / size);
        ahead_note_edge(&stub->ahead, (end + FAULT_REACH - 1) / size);
    }
}

static char *name_without_digits(const char *name)
{
    g_auto(GStrv) words = g_strsplit_set(name, "0123456789", -1);
    return g_strjoinv("", words);
}

static struct token shard_at(const struct holder *holder, guint index)
{
    const GPtrArray *entries = holder->manifest->entries;
    const struct entry *other = index < entries->len ? entries->pdata[index] : NULL;
    if (!other || other->size <= BLOCK_BYTES)
        return (struct token){""};
    g_autofree char *own_shape = name_without_digits(holder->entry->path);
    g_autofree char *other_shape = name_without_digits(other->path);
    return g_str_equal(own_shape, other_shape) ? other->content : (struct token){""};
}

/* A manifest has the files of a directory in the order of their names. */
static void find_shards(struct cache *cache, struct stub *stub)
{
    LOCK_SCOPE(&cache->lock);
    const struct holder *holder = contents_source(cache, &stub->mark.content);
    guint at;
    if (!holder || !g_ptr_array_find(holder->manifest->entries, holder->entry, &at))
        return;
    stub->previous_shard = shard_at(holder, at - 1);
    stub->next_shard = shard_at(holder, at + 1);
}

int stub_new(struct cache *cache, int fd, const struct mark *mark, struct stub **stub)
{
    struct stub *made = g_new0(struct stub, 1);
    made->mark = *mark;
    made->watch_fd = reopen_as_owner(fd, O_RDONLY);
    made->fd = made->watch_fd < 0 ? made->watch_fd : reopen_as_owner(fd, O_RDWR);
    pthread_mutex_init(&made->writing, NULL);
    clock_condition_init(&made->changed);
    struct stat attributes;
    int rc = made->fd < 0 ? made->fd : or_errno(fstat(made->fd, &attributes));
    made->source = source_find(cache, &mark->content);
    if (rc == 0 && (!made->source || made->source->entry->size != (uint64_t)attributes.st_size)) {
        state_report(cache, "a stub has no known copy in the archive, so reading it fails");
        rc = -EIO;
    }
    if (rc < 0) {
        stub_free(made);
        return rc;
    }
    made->block_count = blocks_count(made->source->entry);
    made->blocks = g_malloc0(made->block_count);
    /* The widest window is a span for each connection, so that none sits idle. */
    ahead_init(&made->ahead, made->block_count,
               divide_up(BLOCK_BYTES * MAX_SPAN * parallel_connections(),
                         made->source->entry->block_size));
    if (made->block_count > 1)
        find_shards(cache, made);
    load_blocks(cache, made);
    if (made->present > 0 && made->blocks[0] == BLOCK_PRESENT) {
        g_autoptr(GArray) ends = stub_tensor_ends(made);
        stub_note_ends(made, ends);
    }
    *stub = made;
    return 0;
}

void stub_free(struct stub *stub)
{
    scope_close(&stub->fd);
    scope_close(&stub->watch_fd);
    if (stub->source)
        stub->source->ops->free(stub->source);
    g_free(stub->blocks);
    g_free(stub->failure_message);
    ahead_clear(&stub->ahead);
    pthread_mutex_destroy(&stub->writing);
    pthread_cond_destroy(&stub->changed);
    g_free(stub);
}

int stub_finish(struct cache *cache, struct stub *stub)
{
    {
        LOCK_SCOPE(&cache->disk->mark_lock);
        struct mark mark;
        int rc = mark_read(stub->fd, &mark);
        if (rc == 0)
            rc = or_errno(futimens(
                stub->fd, (struct timespec[]){{0, UTIME_OMIT}, clock_to_timespec(mark.mtime)}));
        if (rc == 0)
            rc = mark_write(stub->fd, &(struct mark){.content = mark.content, .recalled = true});
        if (rc < 0)
            return rc;
        /* If this descriptor stayed open, the sealer would see it as a writer. */
        close(steal_fd(&stub->fd));
        stub->complete = true;
    }
    fetch_forget(cache, stub->mark.content.text);
    return 0;
}

void stub_note_fetched(struct cache *cache, const struct stub *stub)
{
    g_autoptr(GPtrArray) units = g_ptr_array_new();
    LOCK_SCOPE(&cache->lock);
    const GPtrArray *holders = contents_holders(cache, &stub->mark.content);
    FOR_EACH (struct holder, holder, holders)
        if (!holder->archived &&
            (stub->source->entry->size >= SMALL_FILE || !unit_is_save(holder->unit)))
            g_ptr_array_add(units, holder->unit);
    FOR_EACH (struct unit, unit, units) {
        unit->fetched_at = clock_steady();
        unit_note_fetched(cache, unit);
    }
}
