#include "backends/archive/manifest.h"

#include "base/scope.h"
#include "base/text.h"

static GBytes *share_bytes(GBytes *bytes)
{
    return bytes ? g_bytes_ref(bytes) : NULL;
}

struct entry *entry_copy(const struct entry *entry)
{
    struct entry *copy = g_memdup2(entry, sizeof *entry);
    copy->path = g_strdup(entry->path);
    copy->xattrs = json_deep_copy(entry->xattrs);
    copy->target = g_strdup(entry->target);
    copy->text = share_bytes(entry->text);
    copy->key = g_strdup(entry->key);
    copy->etag = g_strdup(entry->etag);
    copy->owner = g_strdup(entry->owner);
    copy->crcs = share_bytes(entry->crcs);
    return copy;
}

void entry_free(struct entry *entry)
{
    if (!entry)
        return;
    g_free(entry->path);
    json_decref(entry->xattrs);
    g_free(entry->target);
    g_bytes_unref(entry->text);
    g_free(entry->key);
    g_free(entry->etag);
    g_free(entry->owner);
    g_bytes_unref(entry->crcs);
    g_free(entry);
}

void entry_set_object(struct entry *entry, const struct entry *from)
{
    g_free(entry->key);
    g_free(entry->etag);
    g_free(entry->owner);
    g_bytes_unref(entry->crcs);
    entry->key = g_strdup(from->key);
    entry->etag = g_strdup(from->etag);
    entry->owner = g_strdup(from->owner);
    entry->crcs = share_bytes(from->crcs);
    entry->block_size = from->block_size;
    entry->cold = from->cold;
    entry->stays = from->stays;
    entry->note_id = from->note_id;
}

bool entry_same_file(const struct entry *left, const struct entry *right)
{
    return g_str_equal(left->path, right->path) && left->type == right->type &&
           token_equal(&left->content, &right->content);
}

bool entry_same(const struct entry *left, const struct entry *right)
{
    return entry_same_file(left, right) && left->mode == right->mode && left->uid == right->uid &&
           left->gid == right->gid && left->mtime == right->mtime &&
           g_strcmp0(left->target, right->target) == 0 &&
           (left->xattrs == right->xattrs || json_equal(left->xattrs, right->xattrs)) &&
           (left->text && right->text ? g_bytes_equal(left->text, right->text)
                                      : left->text == right->text);
}

struct manifest *manifest_new(enum manifest_kind kind)
{
    struct manifest *manifest = g_atomic_rc_box_new0(struct manifest);
    manifest->id = token_new();
    manifest->kind = kind;
    manifest->step = manifest->facts.step = manifest->facts.epoch = -1;
    manifest->entries = g_ptr_array_new_with_free_func((GDestroyNotify)entry_free);
    manifest->pointers = g_ptr_array_new_with_free_func((GDestroyNotify)entry_free);
    manifest->best = g_ptr_array_new_with_free_func(g_free);
    manifest->peers = g_ptr_array_new_with_free_func(g_free);
    return manifest;
}

static void *copy_entry_item(const void *entry, void *unused G_GNUC_UNUSED)
{
    return entry_copy(entry);
}

struct manifest *manifest_copy(const struct manifest *manifest)
{
    struct manifest *copy = g_atomic_rc_box_dup(sizeof *manifest, (struct manifest *)manifest);
    copy->node = g_strdup(manifest->node);
    copy->series = g_strdup(manifest->series);
    copy->layout = g_strdup(manifest->layout);
    copy->marker = g_strdup(manifest->marker);
    copy->facts.lacks = g_strdup(manifest->facts.lacks);
    copy->facts.part_reason = g_strdup(manifest->facts.part_reason);
    copy->entries = g_ptr_array_copy(manifest->entries, copy_entry_item, NULL);
    copy->pointers = g_ptr_array_copy(manifest->pointers, copy_entry_item, NULL);
    copy->best = text_array_copy(manifest->best);
    copy->peers = text_array_copy(manifest->peers);
    copy->part.lists = json_deep_copy(manifest->part.lists);
    return copy;
}

struct manifest *manifest_ref(struct manifest *manifest)
{
    return g_atomic_rc_box_acquire(manifest);
}

static void clear_manifest(void *box)
{
    struct manifest *manifest = box;
    g_free(manifest->node);
    g_free(manifest->series);
    g_free(manifest->layout);
    g_free(manifest->marker);
    g_free(manifest->facts.lacks);
    g_free(manifest->facts.part_reason);
    g_ptr_array_unref(manifest->entries);
    g_ptr_array_unref(manifest->pointers);
    g_ptr_array_unref(manifest->best);
    g_ptr_array_unref(manifest->peers);
    json_decref(manifest->part.lists);
}

void manifest_unref(struct manifest *manifest)
{
    if (manifest)
        box_release(manifest, clear_manifest);
}

GPtrArray *manifest_array_new(void)
{
    return g_ptr_array_new_with_free_func((GDestroyNotify)manifest_unref);
}

static bool entry_matches(const struct entry *left, const struct entry *right,
                          enum entry_match match)
{
    switch (match) {
    case MATCH_FILE:
        return entry_same_file(left, right);
    case MATCH_ID:
        return token_equal(&left->id, &right->id);
    case MATCH_KEY:
        return g_strcmp0(left->key, right->key) == 0;
    case MATCH_INNER_PATH:
        return g_strcmp0(strchr(left->path, '/'), strchr(right->path, '/')) == 0;
    default:
        return entry_same(left, right);
    }
}

bool manifest_matches(const struct manifest *left, const struct manifest *right,
                      enum entry_match match)
{
    if (!left || !right || left->entries->len != right->entries->len)
        return false;
    for (guint i = 0; left != right && i < left->entries->len; i++)
        if (!entry_matches(left->entries->pdata[i], right->entries->pdata[i], match))
            return false;
    return true;
}

void manifest_set_facts(struct manifest *manifest, const struct save_facts *facts)
{
    struct save_facts before = manifest->facts;
    manifest->facts = *facts;
    manifest->facts.lacks = g_strdup(facts->lacks);
    manifest->facts.part_reason = g_strdup(facts->part_reason);
    g_free(before.lacks);
    g_free(before.part_reason);
}

int64_t manifest_saved_at(const struct manifest *manifest)
{
    int64_t saved = manifest->order;
    if (manifest->kind != KIND_CHECKPOINT)
        FOR_EACH (struct entry, entry, manifest->entries)
            saved = MAX(saved, entry->mtime);
    return saved;
}

uint64_t manifest_bytes(const struct manifest *manifest)
{
    uint64_t bytes = 0;
    FOR_EACH (struct entry, entry, manifest->entries)
        bytes += entry->size;
    return bytes;
}

GHashTable *manifest_paths(const struct manifest *manifest)
{
    GHashTable *paths = g_hash_table_new(g_str_hash, g_str_equal);
    if (manifest)
        FOR_EACH (struct entry, entry, manifest->entries)
            g_hash_table_insert(paths, entry->path, entry);
    return paths;
}
