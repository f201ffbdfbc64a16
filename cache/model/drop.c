#include "cache/model/drop.h"

#include <stdio.h>

#include "base/log.h"
#include "cache/disk/tree.h"
#include "cache/disk/writeback.h"
#include "cache/model/dropped.h"
#include "cache/model/install.h"

static int take_out(struct cache *cache, struct unit *unit, GPtrArray *doomed)
{
    dropped_add(cache, unit);
    int rc = install_undo(cache, unit, doomed, -1);
    if (rc < 0)
        return rc;
    if (unit->aside) {
        g_ptr_array_add(doomed, g_strdup(unit->aside));
        if (renameat(cache->disk->held_fd, unit->aside, cache->disk->work_fd, unit->aside) < 0 &&
            errno != ENOENT)
            return -errno;
        unit_forget(cache, unit);
    } else {
        unit_abandon_upload(cache, unit);
        unit_set_sealed(cache, unit, NULL);
    }
    return 0;
}

int drop_unit(struct cache *cache, struct unit *unit,
              bool (*allowed)(struct cache *, struct unit *), const char *why)
{
    CHECK_UNLOCKED(cache);
    g_autoptr(GPtrArray) doomed = g_ptr_array_new_with_free_func(g_free);
    g_autofree char *path = NULL;
    int rc;
    {
        EXCLUSIVE_SCOPE(cache->disk);
        LOCK_SCOPE(&cache->lock);
        if (unit_is_forgotten(unit) || unit->task.busy || !allowed(cache, unit))
            return UNIT_CHANGED;
        path = unit_path(cache, unit);
        rc = take_out(cache, unit, doomed);
    }
    if (rc < 0)
        state_report(cache, "cannot drop %s: %s", path, g_strerror(-rc));
    else if (why)
        log_info("dropped %s: %s", path, why);
    tree_delete(cache->disk, doomed);
    writeback_sweep(cache->disk);
    LOCK_SCOPE(&cache->lock);
    cache->releases += rc == 0;
    return rc;
}
