#include "backends/archive/object.h"

#include <errno.h>

#include "backends/archive/blocks.h"
#include "backends/archive/download.h"
#include "backends/archive/record.h"
#include "base/parallel.h"

char *object_note(const struct entry *entry)
{
    return g_strdup_printf("{\"version\":%d,\"id\":\"%s\"}", ARCHIVE_VERSION, entry->id.text);
}

json_t *object_parse_note(const struct store_object *object)
{
    return object->note ? json_loads(object->note, 0, NULL) : NULL;
}

bool object_has_id(const struct store_object *object, const struct token *id)
{
    json_auto_t *note = object_parse_note(object);
    return g_strcmp0(json_string_value(json_object_get(note, "id")), id->text) == 0;
}

int object_check_written(struct store *store, int rc, const char *key, const struct token *id,
                         char **etag)
{
    if (rc != -ESTALE && rc != -ENOENT)
        return rc;
    auto_object struct store_object object = {0};
    struct error ignored;
    if (store->ops->head(store, key, &object, &ignored) < 0 || !object_has_id(&object, id))
        return rc;
    *etag = g_steal_pointer(&object.etag);
    return 0;
}

int object_read_block(struct store *store, const struct entry *entry, uint64_t block, int fd,
                      struct error *error)
{
    return download_blocks(store, entry, &(struct download){.block = block, .fd = fd}, error);
}

/* `*etag` is the object's ETag now. */
static int identify(struct store *store, const struct entry *entry, char **etag,
                    struct error *error)
{
    auto_object struct store_object object = {0};
    int rc = store->ops->head(store, entry->key, &object, error);
    if (rc == -ENOENT)
        return error_set(error, OBJECT_GONE, "%s/%s is missing", store->location, entry->key);
    if (rc < 0)
        return rc;

    bool same = object.size == entry->size;
    if (same && g_strcmp0(object.etag, entry->etag) != 0) {
        /* ETags change when an archive is copied, so compare the bytes with their checksums. */
        same = entry->crcs != NULL;
        for (uint64_t block = 0; same && block < blocks_count(entry); block++) {
            rc = object_read_block(store, entry, block, -1, error);
            same = rc != -EBADMSG;
            if (rc < 0 && same)
                return rc;
        }
    }
    if (!same)
        return error_set(error, OBJECT_GONE, "%s/%s was replaced by something else",
                         store->location, entry->key);
    *etag = g_steal_pointer(&object.etag);
    return 0;
}

int object_confirm(struct store *store, const struct entry *entry, struct error *error)
{
    g_autofree char *etag = NULL;
    return identify(store, entry, &etag, error);
}

struct confirmation {
    struct store *store;
    const struct manifest *manifest;
};

static int confirm_entry(void *context, size_t index, struct error *error)
{
    const struct confirmation *confirmation = context;
    const struct entry *entry = confirmation->manifest->entries->pdata[index];
    return entry->type == ENTRY_FILE ? object_confirm(confirmation->store, entry, error) : 0;
}

int object_confirm_all(struct store *store, const struct manifest *manifest, struct error *error)
{
    struct confirmation confirmation = {store, manifest};
    return parallel_run(manifest->entries->len, ARCHIVE_WIDTH, confirm_entry, &confirmation, error);
}

int object_copy(struct store *store, const struct entry *from, const char *key,
                const struct token *id, const struct store_write *write, char **etag,
                struct error *error)
{
    g_autofree char *before = NULL;
    int rc = identify(store, from, &before, error);
    if (rc < 0)
        return rc;
    g_autofree char *written = NULL;
    rc = store->ops->copy(store, from->key, from->size, key, write, &written, error);
    rc = object_check_written(store, rc, key, id, &written);
    if (rc < 0)
        return rc == -ENOENT ? OBJECT_GONE : rc;

    /* The source may have been overwritten with other bytes of the same size during the copy. If it
     * has changed, verify the copy. */
    auto_object struct store_object after = {0};
    if (!g_str_equal(from->key, key) && (store->ops->head(store, from->key, &after, error) < 0 ||
                                         !g_str_equal(after.etag, before))) {
        struct entry copy = *from;
        copy.key = (char *)key;
        copy.etag = NULL;
        rc = from->crcs
                 ? object_confirm(store, &copy, error)
                 : error_set(error, OBJECT_GONE, "%s changed while it was copied", from->key);
        if (rc < 0) {
            struct error ignored;
            (void)store->ops->remove(store, key, written, &ignored);
            return rc;
        }
    }
    *etag = g_steal_pointer(&written);
    return 0;
}
