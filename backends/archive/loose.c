/* Loose files: one object each, with no record. One that has to do with a reference is the
 * exception, and is committed like a save. */
#include <errno.h>

#include "backends/archive/archive.h"
#include "backends/archive/blocks.h"
#include "backends/archive/object.h"
#include "backends/archive/reference.h"
#include "base/clock.h"
#include "base/json.h"
#include "base/path.h"
#include "base/scope.h"

/* As many checksums as fit in a note. Larger files get larger blocks. */
#define NOTE_MAX_BLOCKS 256
/* The file's key has an object that will stay there for long. */
#define KEY_HELD (-EADDRINUSE)

static struct record *record_of(const char *directory, struct manifest *manifest,
                                enum manifest_state state)
{
    const struct entry *entry = manifest_first(manifest);
    struct record *record = record_new(directory, entry->path);
    record->etag = g_strdup(entry->etag);
    manifest->state = state;
    g_ptr_array_add(record->manifests, manifest_ref(manifest));
    return record;
}

static struct record *view(const struct record *stored, const struct manifest *manifest)
{
    auto_manifest struct manifest *copy = manifest_copy(manifest);
    return record_of(stored->directory, copy, manifest->state);
}

struct record *archive_view_loose(const struct record *stored)
{
    const struct manifest *current = record_find(stored, MANIFEST_CURRENT);
    return current ? view(stored, current) : NULL;
}

static char *write_note(const struct manifest *manifest, const struct entry *entry)
{
    json_auto_t *note = json_pack(
        "{si ss ss si sI sI sI sI so*}", "version", ARCHIVE_VERSION, "id", entry->id.text, "writer",
        manifest->writer.text, "mode", (int)entry->mode, "uid", (json_int_t)entry->uid, "gid",
        (json_int_t)entry->gid, "mtime", (json_int_t)entry->mtime, "block_size",
        (json_int_t)entry->block_size, "crc32c", json_from_bytes(entry->crcs));
    return json_dumps(note, JSON_COMPACT);
}

static uint64_t note_block_size(uint64_t size)
{
    return MAX(1, divide_up(size, NOTE_MAX_BLOCKS * BLOCK_BYTES)) * BLOCK_BYTES;
}

/* If the note is missing or is not a loose file's, `entry` is left as it is. */
static void read_note(json_t *note, struct manifest *manifest, struct entry *entry)
{
    const char *id;
    const char *writer;
    int mode;
    json_int_t uid;
    json_int_t gid;
    json_int_t mtime;
    json_int_t block_size;
    if (json_unpack(note, "{ss ss si sI sI sI sI}", "id", &id, "writer", &writer, "mode", &mode,
                    "uid", &uid, "gid", &gid, "mtime", &mtime, "block_size", &block_size) < 0 ||
        block_size < (json_int_t)BLOCK_BYTES_MIN || block_size > (INT64_C(1) << 40))
        return;
    if (!token_parse(id, &entry->id))
        entry->id = token_new();
    token_parse(writer, &manifest->writer);
    entry->mode = (mode_t)mode & 01777;
    entry->uid = (uid_t)uid;
    entry->gid = (gid_t)gid;
    entry->mtime = mtime;
    entry->block_size = (uint64_t)block_size;
    entry->crcs = json_to_bytes(json_object_get(note, "crc32c"));

    /* The object's size no longer matches the checksums in its note. Use checksums of zero, so that
     * reading it fails. */
    if (entry->crcs && g_bytes_get_size(entry->crcs) != blocks_count(entry) * sizeof(uint32_t)) {
        entry->block_size = note_block_size(entry->size);
        size_t expected = blocks_count(entry) * sizeof(uint32_t);
        g_bytes_unref(entry->crcs);
        entry->crcs = g_bytes_new_take(g_malloc0(expected), expected);
    }
}

int archive_describe_loose(const struct store_object *object, struct record **record,
                           struct error *error)
{
    json_auto_t *note = object_parse_note(object);
    if (json_integer_value(json_object_get(note, "version")) > ARCHIVE_VERSION)
        return error_set(error, -EPROTONOSUPPORT,
                         "%s has a format version newer than this ckptfs reads; upgrade ckptfs",
                         object->key);

    auto_manifest struct manifest *manifest = manifest_new(KIND_LOOSE);
    struct entry *entry = g_new(struct entry, 1);
    *entry = (struct entry){
        .path = g_strdup(path_name(object->key)),
        .mode = 0644,
        .uid = geteuid(),
        .gid = getegid(),
        .mtime = object->modified,
        .size = object->size,
        .id = token_new(),
        .key = g_strdup(object->key),
        .etag = g_strdup(object->etag),
        .block_size = BLOCK_BYTES,
        .cold = object->cold,
    };
    g_ptr_array_add(manifest->entries, entry);
    read_note(note, manifest, entry);
    g_autofree char *directory = path_parent(object->key);
    *record = record_of(directory, manifest, MANIFEST_CURRENT);
    return 0;
}

static int checksum(const struct upload_source *source, struct entry *entry, struct error *error)
{
    entry->block_size = note_block_size(entry->size);
    size_t size = blocks_count(entry) * sizeof(uint32_t);
    uint32_t *crcs = g_malloc(size);
    g_bytes_unref(entry->crcs);
    entry->crcs = g_bytes_new_take(crcs, size);
    auto_close int fd = source->open(source->context, entry);
    int rc = fd < 0 ? fd : blocks_checksum(fd, 0, entry->size, entry->block_size, crcs);
    return rc < 0 ? error_set(error, SOURCE_SPOILED, "cannot read %s: %s", entry->path,
                              g_strerror(-rc))
                  : 0;
}

static int write_object(struct store *store, const struct commit *commit, struct manifest *manifest,
                        struct store_write write, struct error *error)
{
    struct entry *entry = manifest_first(manifest);
    const struct origin *found = g_hash_table_lookup(commit->origins, entry->id.text);
    const struct entry *origin = found ? found->entry : NULL;
    g_clear_pointer(&entry->etag, g_free);
    write.tags = commit->tags;
    int rc = OBJECT_GONE;
    if (origin && (!origin->crcs || blocks_count(origin) <= NOTE_MAX_BLOCKS)) {
        g_bytes_unref(entry->crcs);
        entry->crcs = origin->crcs ? g_bytes_ref(origin->crcs) : NULL;
        entry->block_size = origin->block_size;
        g_autofree char *note = write_note(manifest, entry);
        write.note = note;
        rc = object_copy(store, origin, entry->key, &entry->id, &write, &entry->etag, error);
    }
    if (rc != OBJECT_GONE && rc != STORE_COLD)
        return rc;

    rc = checksum(commit->source, entry, error);
    if (rc < 0)
        return rc;
    g_autofree char *note = write_note(manifest, entry);
    write.note = note;
    return upload_files(store, commit->source, &(struct upload){entry, write}, 1, error);
}

/* After a conditional write was refused, decides what to do about the object that is already at the
 * key. */
static int judge_rival(struct store *store, const struct commit *commit, const char *key,
                       char **etag, struct error *error)
{
    auto_object struct store_object rival = {0};
    int rc = store->ops->head(store, key, &rival, error);
    if (rc < 0)
        return rc == -ENOENT ? 0 : rc;
    json_auto_t *note = object_parse_note(&rival);
    const char *writer = json_string_value(json_object_get(note, "writer"));
    if (json_object_get(note, "id") && !writer)
        return error_set(error,
                         rival.storage != STORE_STANDARD || store_moves_are_dear(store) ? KEY_HELD
                                                                                        : -EBUSY,
                         "its key still holds a file of an earlier save");
    bool is_base = commit->base && object_has_id(&rival, &manifest_first(commit->base)->id);
    if (!commit->overrule && !is_base && g_strcmp0(writer, commit->manifest->writer.text) != 0)
        return -EEXIST;
    *etag = g_steal_pointer(&rival.etag);
    return 0;
}

static int commit_object(struct store *store, const struct commit *commit, struct record **record,
                         struct error *error)
{
    auto_manifest struct manifest *manifest = manifest_copy(commit->manifest);
    struct entry *entry = manifest_first(manifest);
    g_free(entry->key);
    entry->key = path_join(commit->directory, commit->name);
    entry->stays = false;
    g_clear_pointer(&entry->owner, g_free);

    const struct entry *base = commit->base ? manifest_first(commit->base) : NULL;
    struct store_write write = {.if_absent = !base, .if_match = base ? base->etag : NULL};
    int rc = write_object(store, commit, manifest, write, error);
    g_autofree char *etag = NULL;
    if (rc == -ESTALE && (rc = judge_rival(store, commit, entry->key, &etag, error)) == 0)
        rc = write_object(store, commit, manifest,
                          (struct store_write){.if_absent = !etag, .if_match = etag}, error);

    enum manifest_state state = rc == -EEXIST ? MANIFEST_CONFLICT : MANIFEST_CURRENT;
    if (state == MANIFEST_CONFLICT) {
        g_autofree char *own = entry->key;
        entry->key = g_strjoin("/", CONFLICT_FOLDER, manifest->writer.text, own, NULL);
        rc = write_object(store, commit, manifest, (struct store_write){0}, error);
    }
    if (rc == 0)
        *record = record_of(commit->directory, manifest, state);
    return rc;
}

/* The cache has fetched whatever it still needs of an earlier version. */
static int tidy(struct store *store, struct record **stored, const struct token *writer,
                struct error *error)
{
    int rc = archive_tidy(store, stored, &(struct tidying){*writer, .now = clock_wall()}, error);
    return rc == -EBUSY ? 0 : rc;
}

static int commit_record(struct store *store, const struct commit *commit, const char *name,
                         struct record **record, struct error *error)
{
    auto_record struct record *base = record_new(commit->directory, commit->name);
    if (commit->base)
        g_ptr_array_add(base->manifests, manifest_copy(commit->base));
    struct commit recorded = *commit;
    recorded.name = name;
    recorded.trash_replaced = false;
    recorded.trash_expires = 0;
    auto_record struct record *stored = NULL;
    int rc = reference_record_loose(store, base, error)
                 ?: archive_commit(store, &recorded, &stored, error)
                 ?: tidy(store, &stored, &commit->manifest->writer, error);
    const struct manifest *manifest = record_find_id(stored, &commit->manifest->id);
    if (rc < 0 || !manifest)
        return rc ?: error_set(error, -EAGAIN, "another node changed it during the upload");
    *record = view(stored, manifest);
    return 0;
}

int archive_commit_loose(struct store *store, const struct commit *commit, struct record **record,
                         struct error *error)
{
    g_autofree char *name = reference_loose_name(commit->name);
    const struct origin *origin =
        g_hash_table_lookup(commit->origins, manifest_first(commit->manifest)->id.text);
    auto_record struct record *stored = NULL;
    int rc = record_load(store, commit->directory, name, &stored, error);
    if (rc == 0)
        rc = stored->etag ? 1 : reference_is_needed(store, origin, error);
    if (rc == 0)
        rc = commit_object(store, commit, record, error);
    return rc > 0 || rc == KEY_HELD ? commit_record(store, commit, name, record, error) : rc;
}

static int remove_record(struct store *store, struct record **stored, const struct entry *entry,
                         struct error *error)
{
    auto_record struct record *seen = record_ref(*stored);
    int rc = 0;
    FOR_EACH (struct manifest, manifest, seen->manifests) {
        const struct entry *file = manifest_first(manifest);
        if (rc == 0 && g_str_equal(file->key, entry->key) &&
            g_strcmp0(file->etag, entry->etag) == 0)
            rc = archive_shift(store, stored, &manifest->id, manifest->state, MANIFEST_REPLACED, 0,
                               error);
    }
    return rc ?: tidy(store, stored, &(struct token){""}, error);
}

int archive_remove_loose(struct store *store, const char *directory, const struct entry *entry,
                         struct error *error)
{
    g_autofree char *name = reference_loose_name(entry->path);
    auto_record struct record *stored = NULL;
    int rc = record_load(store, directory, name, &stored, error);
    if (rc < 0 || entry->owner || (stored->etag && !path_within(entry->key, CONFLICT_FOLDER)))
        return rc ?: remove_record(store, &stored, entry, error);

    /* Some stores ignore a condition on deleting, so it is checked here as well. */
    auto_object struct store_object object = {0};
    rc = store->ops->head(store, entry->key, &object, error);
    if (rc == 0 && (object_has_id(&object, &entry->id) ||
                    (!object.note && g_str_equal(object.etag, entry->etag))))
        rc = store->ops->remove(store, entry->key, object.etag, error);
    return rc == -ENOENT || rc == -ESTALE ? 0 : rc;
}
