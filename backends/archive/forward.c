#include "backends/archive/forward.h"

#include "backends/archive/archive.h"
#include "base/crc32c.h"
#include "base/path.h"
#include "base/scope.h"

#define NOTE_MAX_SIZE 8192
/* Notes can form a circle, when something is renamed and then renamed back. */
#define MAX_HOPS 16

static char *note_key(const char *directory, const char *name)
{
    g_autofree char *path = path_join(directory, name);
    return record_hashed_key(FORWARD_FOLDER, path, ".json");
}

int forward_note(struct store *store, const char *from_directory, const char *from_name,
                 const char *directory, const char *name, bool loose, struct error *error)
{
    json_auto_t *note = json_pack("{si ss ss sb}", "version", ARCHIVE_VERSION, "directory",
                                  directory, "name", name, "loose", loose);
    g_autofree char *text = json_dumps(note, JSON_COMPACT);
    g_autofree char *key = note_key(from_directory, from_name);
    g_autofree char *etag = NULL;
    struct store_body body = {.data = text, .length = strlen(text)};
    body.crc32c = crc32c_extend(0, text, body.length);
    return store->ops->put(store, key, &body, &(struct store_write){0}, &etag, error);
}

static json_t *read_note(struct store *store, const char *directory, const char *name)
{
    g_autofree char *key = note_key(directory, name);
    g_autoptr(GBytes) data = NULL;
    g_autofree char *etag = NULL;
    if (store->ops->get(store, key, NOTE_MAX_SIZE, &data, &etag, &(struct error){""}) < 0)
        return NULL;
    return json_loadb(g_bytes_get_data(data, NULL), g_bytes_get_size(data), 0, NULL);
}

static struct record *read_record(struct store *store, const char *directory, const char *name,
                                  bool loose)
{
    struct record *record = NULL;
    struct error ignored;
    g_autofree char *key = path_join(directory, name);
    auto_object struct store_object object = {0};
    if (!loose)
        (void)record_load(store, directory, name, &record, &ignored);
    else if (path_is_plain(key) && store->ops->head(store, key, &object, &ignored) == 0)
        (void)archive_describe_loose(&object, &record, &ignored);
    return record;
}

static char *find_copy(const struct record *record, const struct entry *wanted, const char *tried)
{
    if (record)
        FOR_EACH (struct manifest, manifest, record->manifests)
            FOR_EACH (struct entry, entry, manifest->entries)
                if (entry->etag && entry->crcs && entry->size == wanted->size &&
                    g_bytes_equal(entry->crcs, wanted->crcs) && !g_str_equal(entry->key, tried))
                    return g_strdup(entry->key);
    return NULL;
}

char *forward_find(struct store *store, const char *directory, const char *name,
                   const struct entry *entry, const char *tried)
{
    json_auto_t *note = NULL;
    char *key = NULL;
    for (int hop = 0; entry->crcs && !key && hop < MAX_HOPS; hop++) {
        G_GNUC_UNUSED json_auto_t *previous = note;
        note = read_note(store, directory, name);
        int version;
        int loose;
        if (json_unpack(note, "{si ss ss sb}", "version", &version, "directory", &directory, "name",
                        &name, "loose", &loose) < 0 ||
            version != ARCHIVE_VERSION)
            break;
        auto_record struct record *record = read_record(store, directory, name, loose);
        key = find_copy(record, entry, tried);
    }
    return key;
}
