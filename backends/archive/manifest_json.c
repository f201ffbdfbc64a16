/* Manifests to and from JSON. */
#include <errno.h>

#include "backends/archive/blocks.h"
#include "backends/archive/manifest.h"
#include "base/json.h"
#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"

#define MAX_FILE_SIZE (INT64_C(1) << 46)

static const char *const type_names[] = {"file", "directory", "symlink", NULL};
static const char *const kind_names[] = {"checkpoint", "unnumbered", "loose",
                                         "directory",  "symlink",    NULL};
static const char *const state_names[] = {"intent", "current",  "replaced",
                                          "trash",  "conflict", NULL};
static const char *const training_names[] = {"unknown", "absent", "present", NULL};

static json_t *entry_to_json(const struct entry *entry, enum json_form form)
{
    json_t *json = json_pack("{ss ss si sI sI sI so* ss* so*}", "path", entry->path, "type",
                             type_names[entry->type], "mode", (int)entry->mode, "uid",
                             (json_int_t)entry->uid, "gid", (json_int_t)entry->gid, "mtime",
                             (json_int_t)entry->mtime, "xattrs", json_deep_copy(entry->xattrs),
                             "target", entry->target, "text", json_from_bytes(entry->text));
    if (entry->type != ENTRY_FILE || entry->text)
        return json;
    json_object_update_new(json, json_pack("{sI ss si ss* ss* sI so*}", "size",
                                           (json_int_t)entry->size, "id", entry->id.text, "part",
                                           (int)entry->part, "key", entry->key, "etag", entry->etag,
                                           "block_size", (json_int_t)entry->block_size, "crc32c",
                                           json_from_bytes(entry->crcs)));
    if (entry->stays)
        json_object_set_new(json, "stays", json_true());
    if (entry->note_id.text[0])
        json_object_set_new(json, "note_id", json_string(entry->note_id.text));
    if (entry->owner)
        json_object_set_new(json, "owner", json_string(entry->owner));
    if (form == FORM_LOCAL)
        json_object_update_new(
            json, json_pack("{ss sb}", "content", entry->content.text, "cold", entry->cold));
    return json;
}

static json_t *entries_to_json(const GPtrArray *entries, enum json_form form)
{
    json_t *array = json_array();
    FOR_EACH (struct entry, entry, entries)
        json_array_append_new(array, entry_to_json(entry, form));
    return array;
}

static void job_to_json(const struct manifest *manifest, json_t *json)
{
    const struct part_facts *part = &manifest->part;
    FOR_EACH (char, peer, manifest->peers)
        json_array_append_new(json_object_get(json, "parts"), json_pack("{ss}", "node", peer));
    json_object_update_new(
        json, json_pack("{ss* ss*}", "job", manifest->job.text[0] ? manifest->job.text : NULL,
                        "round", manifest->round.text[0] ? manifest->round.text : NULL));
    if (manifest->partial)
        json_object_set_new(json, "part",
                            json_pack("{si sb sb sb so*}", "rank", (int)part->rank, "proven",
                                      part->proven, "marked", part->marked, "resaved",
                                      part->resaved, "lists", json_deep_copy(part->lists)));
}

static void job_from_json(const json_t *json, struct manifest *manifest)
{
    const json_t *parts = json_object_get(json, "parts");
    for (size_t i = 1; i < json_array_size(parts); i++) {
        const char *node = json_string_value(json_object_get(json_array_get(parts, i), "node"));
        g_ptr_array_add(manifest->peers, g_strdup(node ? node : ""));
    }
    token_parse(json_string_value(json_object_get(json, "job")), &manifest->job);
    token_parse(json_string_value(json_object_get(json, "round")), &manifest->round);
    const json_t *part = json_object_get(json, "part");
    manifest->partial = part != NULL;
    manifest->part = (struct part_facts){
        .rank = (unsigned)json_integer_value(json_object_get(part, "rank")),
        .proven = json_is_true(json_object_get(part, "proven")),
        .marked = json_is_true(json_object_get(part, "marked")),
        .resaved = json_is_true(json_object_get(part, "resaved")),
        .lists = json_deep_copy(json_object_get(part, "lists")),
    };
}

static void facts_to_json(const struct save_facts *facts, json_t *json)
{
    json_auto_t *object = json_pack(
        "{ss* ss* so* ss* so* so*}", "lacks", facts->lacks, "part_reason", facts->part_reason,
        "vouched", facts->vouched ? json_true() : NULL, "training_state",
        facts->training_state ? training_names[facts->training_state] : NULL, "step",
        facts->step >= 0 ? json_integer(facts->step) : NULL, "epoch",
        facts->epoch >= 0 ? json_integer(facts->epoch) : NULL);
    if (json_object_size(object) > 0)
        json_object_set(json, "facts", object);
}

static int64_t count_from_json(const json_t *json, const char *key)
{
    const json_t *count = json_object_get(json, key);
    return json_is_integer(count) ? json_integer_value(count) : -1;
}

static void facts_from_json(const json_t *json, struct save_facts *facts)
{
    const char *training = json_string_value(json_object_get(json, "training_state"));
    int training_index = training ? text_index(training_names, training) : 0;
    *facts = (struct save_facts){
        .lacks = g_strdup(json_string_value(json_object_get(json, "lacks"))),
        .part_reason = g_strdup(json_string_value(json_object_get(json, "part_reason"))),
        .vouched = json_is_true(json_object_get(json, "vouched")),
        .training_state = MAX(training_index, 0),
        .step = count_from_json(json, "step"),
        .epoch = count_from_json(json, "epoch"),
    };
}

json_t *manifest_to_json(const struct manifest *manifest, enum json_form form)
{
    json_t *json = json_pack(
        "{ss ss ss sI s[{ss* ss}] ss* sI sI ss* ss* sb so so so}", "id", manifest->id.text, "kind",
        kind_names[manifest->kind], "state", state_names[manifest->state], "expires",
        (json_int_t)manifest->expires, "parts", "node", manifest->node, "writer",
        manifest->writer.text, "series", manifest->series, "step", (json_int_t)manifest->step,
        "order", (json_int_t)manifest->order, "layout", manifest->layout, "marker",
        manifest->marker, "pinned", manifest->pinned, "entries",
        entries_to_json(manifest->entries, form), "pointers",
        entries_to_json(manifest->pointers, form), "best", json_from_strings(manifest->best));
    if (manifest->adopted)
        json_object_set_new(json, "adopted", json_true());
    job_to_json(manifest, json);
    facts_to_json(&manifest->facts, json);
    return json;
}

static int object_from_json(json_t *json, enum json_form form, struct entry *entry,
                            struct error *error)
{
    const char *id;
    const char *key = NULL;
    const char *etag = NULL;
    json_int_t size;
    json_int_t block_size;
    int part;
    json_error_t problem;
    if (json_unpack_ex(json, &problem, 0, "{sI ss si s?s s?s sI}", "size", &size, "id", &id, "part",
                       &part, "key", &key, "etag", &etag, "block_size", &block_size) < 0)
        return error_set(error, -EBADMSG, "%s", problem.text);
    if (!token_parse(id, &entry->id) || part < 0 || size < 0 || size > MAX_FILE_SIZE ||
        block_size < (json_int_t)BLOCK_BYTES_MIN || block_size > MAX_FILE_SIZE)
        return error_set(error, -EBADMSG, "an id or a size is out of range");
    entry->size = (uint64_t)size;
    entry->block_size = (uint64_t)block_size;
    entry->part = (unsigned)part;
    entry->key = g_strdup(key);
    entry->etag = g_strdup(etag);
    entry->stays = json_is_true(json_object_get(json, "stays"));
    token_parse(json_get_text(json, "note_id"), &entry->note_id);
    entry->owner = g_strdup(json_get_text(json, "owner"));
    entry->crcs = json_to_bytes(json_object_get(json, "crc32c"));
    if (entry->crcs && g_bytes_get_size(entry->crcs) != blocks_count(entry) * sizeof(uint32_t))
        return error_set(error, -EBADMSG, "the checksums do not cover the file");
    if (form == FORM_LOCAL) {
        token_parse(json_string_value(json_object_get(json, "content")), &entry->content);
        entry->cold = json_is_true(json_object_get(json, "cold"));
    }
    return 0;
}

static int entry_from_json(json_t *json, enum json_form form, bool pointer, struct entry *entry,
                           struct error *error)
{
    const char *path;
    const char *type;
    const char *target = NULL;
    int mode;
    json_int_t uid;
    json_int_t gid;
    json_int_t mtime;
    json_error_t problem;
    if (json_unpack_ex(json, &problem, 0, "{ss ss si sI sI sI s?s}", "path", &path, "type", &type,
                       "mode", &mode, "uid", &uid, "gid", &gid, "mtime", &mtime, "target",
                       &target) < 0)
        return error_set(error, -EBADMSG, "%s", problem.text);
    int type_index = text_index(type_names, type);
    if (!path_is_plain(path) || strlen(path) >= PATH_MAX)
        return error_set(error, -EBADMSG, "'%s' is not a plain relative path", path);
    if (type_index < 0 || (type_index == ENTRY_SYMLINK) != (target && *target))
        return error_set(error, -EBADMSG, "'%s' has an unknown type", path);

    entry->path = g_strdup(path);
    entry->type = (enum entry_type)type_index;
    entry->mode = (mode_t)mode & 07777;
    if (form == FORM_ARCHIVE && entry->type != ENTRY_DIRECTORY)
        entry->mode &= ~(mode_t)(S_ISUID | S_ISGID);
    entry->uid = (uid_t)uid;
    entry->gid = (gid_t)gid;
    entry->mtime = mtime;
    entry->target = g_strdup(target);
    if (json_is_object(json_object_get(json, "xattrs")))
        entry->xattrs = json_deep_copy(json_object_get(json, "xattrs"));
    if (!pointer)
        return entry->type == ENTRY_FILE ? object_from_json(json, form, entry, error) : 0;

    entry->text = json_to_bytes(json_object_get(json, "text"));
    if (strchr(path, '/') || !(entry->type == ENTRY_FILE ? entry->text != NULL : target != NULL))
        return error_set(error, -EBADMSG, "'%s' is not a pointer", path);
    return 0;
}

static int entries_from_json(json_t *array, enum json_form form, bool pointers, GPtrArray *entries,
                             struct error *error)
{
    for (size_t i = 0; i < json_array_size(array); i++) {
        struct entry *entry = g_new0(struct entry, 1);
        g_ptr_array_add(entries, entry);
        int rc = entry_from_json(json_array_get(array, i), form, pointers, entry, error);
        if (rc < 0)
            return rc;
    }
    return 0;
}

/* Checks that each entry's parent is a listed directory and that no path repeats, so that nothing
 * is ever created through a symlink, or created twice. */
static int check_tree(const struct manifest *manifest, struct error *error)
{
    g_autoptr(GHashTable) seen = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct entry, entry, manifest->entries) {
        g_autofree char *parent_path = path_parent(entry->path);
        const struct entry *parent = g_hash_table_lookup(seen, parent_path);
        if (*parent_path && (!parent || parent->type != ENTRY_DIRECTORY))
            return error_set(error, -EBADMSG, "'%s' is not inside a directory", entry->path);
        if (!g_hash_table_insert(seen, entry->path, entry))
            return error_set(error, -EBADMSG, "'%s' is listed twice", entry->path);
    }
    bool single = manifest->kind != KIND_CHECKPOINT && manifest->kind != KIND_UNNUMBERED;
    if (manifest->entries->len == 0 || (single && manifest->entries->len > 1))
        return error_set(error, -EBADMSG, "it lists the wrong number of entries");
    return 0;
}

int manifest_from_json(json_t *json, enum json_form form, struct manifest **manifest,
                       struct error *error)
{
    const char *id;
    const char *kind;
    const char *state;
    const char *writer;
    const char *node = NULL;
    const char *series = NULL;
    const char *layout = NULL;
    const char *marker = NULL;
    json_int_t expires;
    json_int_t step;
    json_int_t order;
    int pinned;
    json_error_t problem;
    if (json_unpack_ex(json, &problem, 0, "{ss ss ss sI s[{s?s ss}] s?s sI sI s?s s?s sb}", "id",
                       &id, "kind", &kind, "state", &state, "expires", &expires, "parts", "node",
                       &node, "writer", &writer, "series", &series, "step", &step, "order", &order,
                       "layout", &layout, "marker", &marker, "pinned", &pinned) < 0)
        return error_set(error, -EBADMSG, "%s", problem.text);
    int kind_index = text_index(kind_names, kind);
    int state_index = text_index(state_names, state);
    if (kind_index < 0 || state_index < 0 || (kind_index == KIND_CHECKPOINT) != (series != NULL))
        return error_set(error, -EBADMSG, "its kind or state is unknown");

    auto_manifest struct manifest *parsed = manifest_new((enum manifest_kind)kind_index);
    if (!token_parse(id, &parsed->id) || order < 0 || order > INT64_MAX / 2)
        return error_set(error, -EBADMSG, "its id or order is out of range");
    token_parse(writer, &parsed->writer);
    parsed->node = g_strdup(node);
    parsed->state = (enum manifest_state)state_index;
    parsed->expires = expires;
    parsed->series = g_strdup(series);
    parsed->step = step;
    parsed->order = order;
    parsed->layout = g_strdup(layout);
    parsed->marker = g_strdup(marker);
    parsed->pinned = pinned;
    parsed->adopted = json_is_true(json_object_get(json, "adopted"));
    json_to_strings(json_object_get(json, "best"), parsed->best);
    job_from_json(json, parsed);
    facts_from_json(json_object_get(json, "facts"), &parsed->facts);

    int rc =
        entries_from_json(json_object_get(json, "entries"), form, false, parsed->entries, error);
    if (rc == 0)
        rc = entries_from_json(json_object_get(json, "pointers"), form, true, parsed->pointers,
                               error);
    if (rc == 0)
        rc = check_tree(parsed, error);
    if (rc == 0)
        *manifest = g_steal_pointer(&parsed);
    return rc;
}
