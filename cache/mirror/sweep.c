#include "cache/mirror/sweep.h"

#include <stdio.h>

#include "base/file.h"
#include "cache/disk/ctime.h"
#include "cache/disk/held.h"
#include "cache/disk/tree.h"
#include "cache/fetch/fetch.h"
#include "cache/model/contents.h"
#include "cache/model/persist.h"
#include "cache/model/replicas.h"

/* Moves the link to work/, since deleting a large file takes too long to do under the lock. */
static bool take_if_unused(struct cache *cache, const struct token *content,
                           const struct token *doomed)
{
    LOCK_SCOPE(&cache->disk->mark_lock);
    LOCK_SCOPE(&cache->lock);
    struct held held = held_look(cache->disk, content);
    if (contents_are_sealed(cache, content, false) || held.names > 0 ||
        fetch_is_open(cache, content))
        return false;
    int rc =
        or_errno(renameat(cache->disk->held_fd, content->text, cache->disk->work_fd, doomed->text));
    if (file_is_full(rc))
        rc = or_errno(unlinkat(cache->disk->held_fd, content->text, 0));
    if (rc == 0 || rc == -ENOENT)
        held_forget_candidate(cache->disk, content);
    if (rc == 0)
        ctime_forget(cache->disk, held.inode);
    return rc == 0;
}

void sweep_held(struct cache *cache)
{
    {
        LOCK_SCOPE(&cache->lock);
        replicas_sweep(cache);
    }
    g_autoptr(GPtrArray) candidates = held_candidates(cache->disk);
    g_autoptr(GPtrArray) unsealed = g_ptr_array_new();
    FOR_EACH (struct token, content, candidates) {
        LOCK_SCOPE(&cache->lock);
        if (contents_are_sealed(cache, content, false))
            held_forget_candidate(cache->disk, content);
        else
            g_ptr_array_add(unsealed, content);
    }
    /* Flush first, or after a power cut an older index could still refer to these files. On a full
     * disk, delete them anyway, since that frees the space that the index needs. */
    int rc = unsealed->len > 0 ? persist_flush(cache, NULL) : 0;
    if (rc < 0 && !file_is_full(rc))
        return;
    FOR_EACH (struct token, content, unsealed) {
        struct token doomed = token_new();
        if (take_if_unused(cache, content, &doomed)) {
            tree_delete_one(cache->disk, doomed.text);
            fetch_forget(cache, content->text);
        }
    }
}
