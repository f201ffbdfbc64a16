#include "cache/seal/damage.h"

#include <fcntl.h>

#include "base/path.h"
#include "cache/disk/mark.h"
#include "cache/model/contents.h"

bool damage_forgive(const struct draft *draft)
{
    struct cache *cache = draft->cache;
    const struct entry *entry = manifest_first(draft->manifest);
    if (draft->manifest->kind != KIND_LOOSE || g_hash_table_size(draft->marks.stubs) > 0 ||
        draft->marks.lost)
        return false;
    LOCK_SCOPE(&cache->disk->mark_lock);
    LOCK_SCOPE(&cache->lock);
    if (!draft_is_current(draft) || contents_fit_size(cache, &entry->content, entry->size) ||
        contents_source(cache, &entry->content))
        return false;
    auto_close int fd =
        open_as_owner(cache->disk->tree_fd, draft->unit->members->pdata[0], O_RDONLY);
    if (fd < 0 || mark_write(fd, &(struct mark){0}) < 0)
        return false;
    (void)unlinkat(cache->disk->held_fd, entry->content.text, 0);
    unit_set_sealed(cache, draft->unit, NULL);
    return true;
}

/* A loose file is sealed before it is synced, so its sealed generation may be the lost one. */
static char *note_lost(const struct draft *draft)
{
    struct unit *unit = draft->unit;
    LOCK_SCOPE(&draft->cache->lock);
    if (draft_is_current(draft) && unit->kind == KIND_LOOSE && unit->sealed &&
        !unit_is_archived(unit)) {
        struct manifest *archived = unit_current(unit);
        /* If the sealed generation was renamed away, restoring it here would make the old and the
         * new name hard links to one file. */
        bool renamed =
            archived && contents_succession(draft->cache, unit, archived) != SUCCESSION_NONE;
        unit_set_sealed(draft->cache, unit, renamed ? NULL : archived);
    }
    return g_strdup_printf("the disk failed to store %s: %s", path_name(draft->marks.lost->path),
                           g_strerror(-draft->marks.failure));
}

char *damage_find(const struct draft *draft)
{
    struct cache *cache = draft->cache;
    if (draft->marks.lost)
        return note_lost(draft);
    char *why = NULL;
    FOR_EACH (struct entry, entry, draft->manifest->entries) {
        LOCK_SCOPE(&cache->lock);
        if (!entry->content.text[0] || !draft_is_current(draft) ||
            contents_fit_size(cache, &entry->content, entry->size))
            continue;
        g_free(why);
        why = g_strdup_printf("%s has the wrong size on this disk", path_name(entry->path));
        (void)unlinkat(cache->disk->held_fd, entry->content.text, 0);
        if (!contents_source(cache, &entry->content)) {
            draft->unit->base = (struct token){""};
            unit_set_sealed(cache, draft->unit, NULL);
        }
    }
    return why;
}
