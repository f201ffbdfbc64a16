#include "cache/commands/latest_foreign.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/disk/tree.h"
#include "cache/fetch/tier.h"
#include "cache/model/members.h"
#include "cache/seal/draft.h"
#include "formats/classify.h"

static bool is_outside_saves(struct cache *cache, const char *path)
{
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = members_owner(cache, path);
    return unit && !unit_is_save(unit);
}

static bool looks_whole(struct cache *cache, const char *run, int run_fd, const char *save)
{
    struct unit place = {.directory = (char *)run};
    auto_draft struct draft draft = {
        .cache = cache,
        .unit = &place,
        .manifest = manifest_new(KIND_CHECKPOINT),
        .marks.stubs = g_hash_table_new(NULL, NULL),
    };
    if (classify_members(cache->classifier, run_fd, save, &draft.names) < 0)
        return false;
    FOR_EACH (char, name, draft.names)
        if (tree_describe(cache->disk, run, name, true, draft.manifest->entries, &draft.marks) < 0)
            return false;
    auto_inspection struct inspection inspection = {0};
    return draft_inspect(&draft, NULL, &inspection) == 0 &&
           (inspection.verdict == VERDICT_COMPLETE || inspection.verdict == VERDICT_UNMARKED);
}

char *foreign_newest(struct cache *cache, const char *run)
{
    g_autoptr(GPtrArray) names = NULL;
    auto_close int fd = open_as_owner(cache->disk->tree_fd, run, O_RDONLY | O_DIRECTORY);
    if (fd < 0 || file_list(fd, "", &names) < 0)
        return NULL;
    char *newest = NULL;
    int64_t step = -1;
    FOR_EACH (char, name, names) {
        g_autofree char *path = path_join(run, name);
        auto_classification struct classification class = {0};
        if (!is_outside_saves(cache, path) ||
            classify_entry(cache->classifier, fd, name, &class) < 0 ||
            class.role != ROLE_CHECKPOINT || class.step <= step ||
            !looks_whole(cache, run, fd, class.save) || tier_of_path(cache, path) == TIER_COLD)
            continue;
        g_free(newest);
        newest = g_steal_pointer(&path);
        step = class.step;
    }
    return newest;
}
