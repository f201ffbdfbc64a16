#include "cache/seal/stamp.h"

#include "cache/model/contents.h"
#include "cache/model/membership.h"

/* Maps each content id to its entry in `manifest`, which may be NULL. */
static GHashTable *index_contents(const struct manifest *manifest)
{
    GHashTable *files = g_hash_table_new(g_str_hash, g_str_equal);
    if (manifest)
        FOR_EACH (struct entry, entry, manifest->entries)
            if (entry->content.text[0])
                g_hash_table_insert(files, entry->content.text, entry);
    return files;
}

static bool has_files(const struct manifest *manifest)
{
    FOR_EACH (struct entry, entry, manifest->entries)
        if (entry->type == ENTRY_FILE)
            return true;
    return false;
}

static bool has_new_files(const struct manifest *manifest, const struct manifest *before)
{
    g_autoptr(GHashTable) known = index_contents(before);
    FOR_EACH (struct entry, entry, manifest->entries)
        if (entry->type == ENTRY_FILE && !g_hash_table_contains(known, entry->content.text))
            return true;
    return !before;
}

/* A node that renames a whole checkpoint, or deletes files from it, acts alone. The result is still
 * a whole save and not a part. */
enum extent part_extent(const struct draft *draft, const struct manifest *before)
{
    const struct membership *membership =
        unit_is_save(draft->unit) ? membership_of(draft->cache, draft->unit) : NULL;
    if (!membership || !((before && before->partial) || has_new_files(draft->manifest, before)))
        return EXTENT_WHOLE;
    return membership->rank == 0 ? EXTENT_FIRST_PART : EXTENT_OTHER_PART;
}

bool part_leaves_out(const struct draft *draft, const struct entry *entry)
{
    if (part_extent(draft, draft->previous) != EXTENT_OTHER_PART)
        return false;
    const struct membership *membership = membership_of(draft->cache, draft->unit);
    const GPtrArray *holders = contents_holders(draft->cache, &entry->content);
    FOR_EACH (struct holder, holder, holders)
        if (holder->manifest == draft->previous)
            return holder->entry->part != membership->rank ||
                   !token_equal(&draft->previous->job, &membership->job);
    return false;
}

static void keep_stamp(struct manifest *manifest, const struct manifest *before)
{
    manifest->job = before->job;
    manifest->round = before->round;
    FOR_EACH (char, peer, before->peers)
        g_ptr_array_add(manifest->peers, g_strdup(peer));
}

static bool saves_again(const struct manifest *manifest, const struct manifest *last)
{
    if (!last || !token_equal(&last->job, &manifest->job))
        return false;
    g_autoptr(GHashTable) before = manifest_paths(last);
    FOR_EACH (struct entry, entry, manifest->entries) {
        const struct entry *earlier = g_hash_table_lookup(before, entry->path);
        if (earlier && !entry_same_file(earlier, entry))
            return true;
    }
    return last->part.resaved;
}

void part_stamp(struct draft *draft, const struct manifest *before)
{
    struct manifest *manifest = draft->manifest;
    const struct membership *membership = part_extent(draft, before) == EXTENT_WHOLE
                                              ? NULL
                                              : membership_of(draft->cache, draft->unit);
    bool same_job = !membership || (before && token_equal(&before->job, &membership->job));
    bool rewritten = has_new_files(manifest, before);
    g_autoptr(GHashTable) known = index_contents(before);
    FOR_EACH (struct entry, entry, manifest->entries) {
        const struct entry *earlier = g_hash_table_lookup(known, entry->content.text);
        entry->part = earlier      ? (same_job ? earlier->part : PART_INHERITED)
                      : membership ? membership->rank
                                   : 0;
        /* Among peers, rank 0 alone brings committed files along to a new name. */
        const struct holder *source = contents_source(draft->cache, &entry->content);
        if (membership && membership->roster && membership->rank == 0 && source)
            entry->part =
                source->unit != draft->unit || !g_str_equal(source->entry->path, entry->path) ? 0
                : earlier ? entry->part
                          : source->entry->part;
    }
    if (!membership) {
        if (!rewritten)
            keep_stamp(manifest, before);
        return;
    }

    /* What was only renamed, or had its attributes changed, has not been inspected again. */
    if (!manifest->layout && before) {
        manifest->part = before->part;
        manifest->part.lists = json_deep_copy(before->part.lists);
    }
    /* Among peers, rank 0 has every save's directory, even if only other nodes write to it. */
    manifest->part.proven |= membership->roster && membership->rank == 0 && !has_files(manifest);
    manifest->partial = true;
    manifest->job = membership->job;
    manifest->part.rank = membership->rank;
    manifest->part.resaved = saves_again(manifest, unit_manifest(draft->unit));
    if (rewritten)
        draft->unit->part =
            (struct part_state){.was_here = true, .delivered = draft->unit->part.delivered};
    membership_note_series_key(draft->cache, draft->unit);
}
