#include "cache/seal/assign.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/disk/mark.h"
#include "cache/disk/tree.h"
#include "cache/model/folder.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/model/part.h"
#include "cache/seal/evidence.h"
#include "cache/seal/sealer.h"
#include "formats/classify.h"
#include "formats/names.h"
#include "formats/pointer.h"
#include "formats/purpose.h"

/* Classifying a directory reads all of it. While files pour into a large one, that gets only one
 * part in this many of the time. It is always classified again before it is sealed. */
#define SPARING_FACTOR 50
#define SPARING_FROM (2 * MILLISECOND)

struct placement {
    struct cache *cache;
    GHashTable *placed;
    const char *target; /* the path that the walk from the root leads to */
    const struct change *change;
    bool provisional; /* the path or a directory above it is */
    bool sparing;     /* more changes may follow, so a costly directory can wait */
};

GHashTable *assign_placed_new(void)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
}

static void note_unowned(struct cache *cache, const char *path, const struct stat *attributes,
                         int64_t at)
{
    if (g_hash_table_contains(cache->changed, path))
        return;
    /* Unlike its mtime, a file's ctime cannot be set to the past. */
    struct change change = {at, clock_from_timespec(attributes->st_ctim), false, false, 0};
    g_hash_table_insert(cache->changed, g_strdup(path), g_memdup2(&change, sizeof change));
    pthread_cond_signal(&cache->sealer_wake);
}

/* A directory that could not be read is scanned again later. Until then, `wait` does not
 * succeed. */
static void note_unseen(struct cache *cache, const char *path, int rc)
{
    if (file_is_missing(rc))
        return;
    state_report(cache, "cannot look at /%s: %s", path, g_strerror(-rc));
    LOCK_SCOPE(&cache->lock);
    g_hash_table_add(cache->sealer->unseen, g_strdup(path));
    pthread_cond_signal(&cache->sealer_wake);
}

static void scan(struct cache *cache, const char *directory, bool deep, int64_t at)
{
    g_autoptr(GPtrArray) names = NULL;
    int rc = file_list(cache->disk->tree_fd, directory, &names);
    if (rc < 0) {
        note_unseen(cache, directory, rc);
        return;
    }
    FOR_EACH (char, name, names) {
        g_autofree char *path = path_join(directory, name);
        struct stat attributes;
        if (fstatat(cache->disk->tree_fd, path, &attributes, AT_SYMLINK_NOFOLLOW) < 0) {
            note_unseen(cache, directory, -errno);
            continue;
        }
        if (S_ISLNK(attributes.st_mode) || (name_is_best(name) && pointer_has_name(name)))
            links_note(cache, path);
        bool descend;
        {
            LOCK_SCOPE(&cache->lock);
            const struct unit *owner = g_hash_table_lookup(cache->members, path);
            if (!owner)
                note_unowned(cache, path, &attributes, at);
            descend =
                deep && owner && owner->kind == KIND_DIRECTORY && !folder_is_unfilled(cache, path);
        }
        if (descend)
            scan(cache, path, deep, at);
    }
}

void assign_directory(struct cache *cache, const char *path, bool deep)
{
    CHECK_UNLOCKED(cache);
    scan(cache, path, deep, 0);
}

static enum manifest_kind kind_of(enum role role, mode_t mode)
{
    switch (role) {
    case ROLE_CHECKPOINT:
        return KIND_CHECKPOINT;
    case ROLE_UNNUMBERED:
    case ROLE_TEMPORARY:
        return KIND_UNNUMBERED;
    case ROLE_DIRECTORY:
        return KIND_DIRECTORY;
    default:
        return S_ISLNK(mode) ? KIND_SYMLINK : KIND_LOOSE;
    }
}

/* Returns whether the path is new to its unit. */
static bool claim(struct placement *placement, const char *directory, const char *path,
                  const struct classification *class, mode_t mode)
{
    struct cache *cache = placement->cache;
    enum manifest_kind kind = kind_of(class->role, mode);
    /* A crash can come between making a directory from the archive and telling the index. */
    auto_close int fd = kind == KIND_DIRECTORY
                            ? open_as_owner(cache->disk->tree_fd, path, O_RDONLY | O_DIRECTORY)
                            : -1;
    bool unfilled = fd >= 0 ? mark_is_unfilled(fd) : kind == KIND_DIRECTORY && !file_is_missing(fd);
    LOCK_SCOPE(&cache->lock);
    struct unit *unit = unit_get(cache, directory, class->save, kind);
    unit->kind = kind;
    bool provisional = class->provisional || (placement->provisional && !unit_is_save(unit));
    unit->naming = class->role == ROLE_TEMPORARY ? NAME_TEMPORARY
                   : provisional                 ? NAME_PROVISIONAL
                                                 : NAME_FINAL;
    unit->step = kind == KIND_CHECKPOINT ? class->step : -1;
    g_free(unit->series_name);
    unit->series_name = kind == KIND_CHECKPOINT ? g_strdup(class->series) : NULL;
    if (!members_add(cache, unit, path))
        return false;
    unit->foreign = false;
    members_touch(cache, unit, placement->change->at);
    unit->saved_order = MAX(unit->saved_order, placement->change->order);
    unit->sealing.check_now = unit_is_save(unit);
    if (kind == KIND_DIRECTORY)
        folder_add(cache, path, unfilled ? FOLDER_UNFILLED : FOLDER_FRESH);
    return true;
}

/* In a job, what this node writes to a checkpoint need not look like one. The board tells,
 * or among peers, that this node has discarded its copy of it. */
static void classify_as_part(struct cache *cache, const char *directory, const char *name,
                             struct classification *class)
{
    LOCK_SCOPE(&cache->lock);
    const struct notice *notice = part_expected(cache, directory, name, class->provisional);
    const struct membership *membership = membership_sharing(cache, directory);
    auto_numbering struct numbering numbering = {0};
    g_autofree char *key = membership && name_number(name, true, &numbering)
                               ? unit_key(directory, numbering.save, KIND_CHECKPOINT)
                               : NULL;
    if (!notice && !(key && g_hash_table_contains(membership->discarded, key)))
        return;
    const char *series = notice ? notice->series : numbering.series;
    classification_clear(class);
    *class =
        (struct classification){series ? ROLE_CHECKPOINT : ROLE_UNNUMBERED,
                                g_strdup(notice ? notice->name : numbering.save), g_strdup(series),
                                notice ? notice->step : numbering.step, false};
}

/* A directory with no tensor data is a save that was cut short if it is named as the next of a
 * series, and has only files such as the last whole save's config.json. */
static void classify_as_begun(struct cache *cache, const char *directory, const char *name,
                              struct classification *class)
{
    auto_numbering struct numbering numbering = {0};
    g_autoptr(GPtrArray) precedents = NULL;
    if (!name_number(name, true, &numbering))
        return;
    {
        LOCK_SCOPE(&cache->lock);
        precedents = evidence_precedents(cache, directory, numbering.series, numbering.save);
    }
    g_autoptr(GPtrArray) entries = g_ptr_array_new_with_free_func((GDestroyNotify)entry_free);
    if (precedents->len == 0 ||
        tree_describe(cache->disk, directory, name, true, entries, NULL) < 0 ||
        !evidence_is_beginning(entries, numbering.step, precedents->pdata[0]))
        return;
    classification_clear(class);
    *class = (struct classification){ROLE_CHECKPOINT, g_steal_pointer(&numbering.save),
                                     g_steal_pointer(&numbering.series), numbering.step, false};
}

/* What a name means can change with its siblings or with the version. A sealed save keeps its
 * members, which would otherwise count as new saves. */
static void keep_sealed_grouping(struct cache *cache, const char *path,
                                 struct classification *class)
{
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = g_hash_table_lookup(cache->members, path);
    if (!unit || !unit_is_save(unit) || !unit->sealed || g_str_equal(unit->name, class->save))
        return;
    classification_clear(class);
    *class = (struct classification){
        unit->kind == KIND_CHECKPOINT ? ROLE_CHECKPOINT : ROLE_UNNUMBERED, g_strdup(unit->name),
        g_strdup(unit->series_name), unit->step, false};
}

static int classify(struct placement *placement, const char *path)
{
    struct cache *cache = placement->cache;
    g_autofree char *directory = path_parent(path);
    auto_close int fd = open_as_owner(cache->disk->tree_fd, directory, O_RDONLY | O_DIRECTORY);
    auto_classification struct classification class = {0};
    struct stat attributes;
    int rc = fd < 0 ? fd : or_errno(fstatat(fd, path_name(path), &attributes, AT_SYMLINK_NOFOLLOW));
    if (rc < 0)
        return rc;
    mode_t mode = attributes.st_mode;
    if (!S_ISREG(mode) && !S_ISDIR(mode) && !S_ISLNK(mode))
        return -ENOENT;
    rc = classify_entry(cache->classifier, fd, path_name(path), &class);
    if (rc < 0)
        return rc;

    if (class.role == ROLE_CHECKPOINT)
        keep_sealed_grouping(cache, path, &class);
    if (class.role == ROLE_DIRECTORY)
        classify_as_part(cache, directory, path_name(path), &class);
    if (class.role == ROLE_DIRECTORY && class.provisional)
        classify_as_begun(cache, directory, path_name(path), &class);
    if (claim(placement, directory, path, &class, mode) && class.role == ROLE_DIRECTORY)
        scan(cache, path, false, placement->change->at);
    if (class.role == ROLE_POINTER || S_ISLNK(mode))
        links_note(cache, path);
    return 0;
}

/* Directories that came from the archive whole keep their role: they may look empty, or hold what
 * another tool left half written. But one in which tensors are saved again becomes ours. */
static bool is_placed(const struct placement *placement, const char *path)
{
    LOCK_SCOPE(&placement->cache->lock);
    const struct unit *unit = g_hash_table_lookup(placement->cache->members, path);
    bool saved_again =
        placement->change->order != 0 && name_is_tensor_file(path_name(placement->target));
    if (unit && unit->foreign && saved_again)
        return folder_find_unfilled(placement->cache, path) != NULL;
    return unit && (unit->foreign || folder_is_unfilled(placement->cache, path) ||
                    g_hash_table_contains(placement->placed, path));
}

/* Returns whether `path` is to be classified later instead. */
static bool put_off(const struct placement *placement, const char *path)
{
    struct cache *cache = placement->cache;
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = g_hash_table_lookup(cache->members, path);
    bool changed_itself = g_str_equal(path, placement->target) && !placement->change->put_off;
    if (!placement->sparing || changed_itself || !unit || !unit_is_dirty(unit) ||
        clock_steady() >= unit->sealing.classify_after)
        return false;
    struct change change = *placement->change;
    change.put_off = true;
    const struct change *other = g_hash_table_lookup(cache->sealer->unplaced, path);
    if (!other || other->at < change.at)
        g_hash_table_insert(cache->sealer->unplaced, g_strdup(path),
                            g_memdup2(&change, sizeof change));
    return true;
}

/* Locked. */
static void note_missing(struct cache *cache, const char *path)
{
    const struct unit *unit = g_hash_table_lookup(cache->members, path);
    if (unit && unit->kind == KIND_DIRECTORY)
        members_note_subtree_gone(cache, path);
    else
        members_note_gone(cache, path);
}

/* Returns whether what lies below `path` is placed on its own. */
static bool place_one(struct placement *placement, const char *path, bool last)
{
    struct cache *cache = placement->cache;
    int64_t began = clock_steady();
    bool placed = is_placed(placement, path) || put_off(placement, path);
    int rc = placed ? 0 : classify(placement, path);
    int64_t cost = clock_steady() - began;
    if (rc < 0 && !file_is_missing(rc)) {
        g_autofree char *directory = path_parent(path);
        note_unseen(cache, directory, rc);
        LOCK_SCOPE(&cache->lock);
        g_hash_table_insert(cache->sealer->unplaced, g_strdup(placement->target),
                            g_memdup2(placement->change, sizeof *placement->change));
        return false;
    }

    LOCK_SCOPE(&cache->lock);
    if (rc < 0)
        note_missing(cache, path);
    struct unit *unit = g_hash_table_lookup(cache->members, path);
    /* A path can be removed while it is being assigned, and then be claimed just afterwards. If its
     * directory has gone too, the walk ends above that member, so remove the member here. */
    if (!last && (!unit || unit->kind != KIND_DIRECTORY) &&
        g_hash_table_contains(cache->members, placement->target))
        note_missing(cache, placement->target);
    if (!unit)
        return false;
    if (!placed && cost >= SPARING_FROM)
        unit->sealing.classify_after = began + SPARING_FACTOR * cost;
    if (unit->kind == KIND_DIRECTORY || !last)
        g_hash_table_add(placement->placed, g_strdup(path));
    if (unit->kind == KIND_DIRECTORY && !last) {
        placement->provisional |= unit_is_provisional(unit);
        return true;
    }
    if (placement->change->has_writer && unit_is_save(unit))
        writers_add(&unit->writers, placement->change->writer);
    if (placement->change->at > unit->touched_at)
        members_touch(cache, unit, placement->change->at);
    unit->saved_order = MAX(unit->saved_order, placement->change->order);
    return false;
}

static void place(struct cache *cache, const char *path, const struct change *change,
                  GHashTable *placed, bool sparing)
{
    struct placement placement = {cache, placed, path, change, false, sparing};
    SHARED_SCOPE(cache->disk);
    for (size_t length = strcspn(path, "/");; length += 1 + strcspn(path + length + 1, "/")) {
        g_autofree char *prefix = g_strndup(path, length);
        if (!place_one(&placement, prefix, !path[length]))
            return;
    }
}

/* Returns whether a directory was new, so that its entries are waiting for their turn. */
static bool place_batch(struct cache *cache)
{
    g_autoptr(GHashTable) batch = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    int64_t began = clock_steady();
    {
        LOCK_SCOPE(&cache->lock);
        GHashTable *empty = batch;
        batch = cache->changed;
        cache->changed = empty;
        cache->assigning = true;
    }
    g_autoptr(GHashTable) placed = assign_placed_new();
    GHashTableIter at;
    void *path;
    void *change;
    for (g_hash_table_iter_init(&at, batch); g_hash_table_iter_next(&at, &path, &change);)
        place(cache, path, change, placed, true);

    LOCK_SCOPE(&cache->lock);
    cache->assigning = false;
    FOR_EACH_VALUE (struct change, waiting, cache->changed)
        if (waiting->at < began)
            return true;
    return false;
}

/* A change keeps its time, because `wait` answers only for those made before it began. */
static gboolean retry_change(void *path, void *change, void *context)
{
    struct cache *cache = context;
    if (!g_hash_table_contains(cache->changed, path))
        g_hash_table_insert(cache->changed, g_strdup(path),
                            g_memdup2(change, sizeof(struct change)));
    return true;
}

void assign_changes(struct cache *cache)
{
    CHECK_UNLOCKED(cache);
    LOCK_SCOPE(&cache->sealer->lock);
    g_autoptr(GPtrArray) unseen = g_ptr_array_new_with_free_func(g_free);
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH_VALUE (char, path, cache->sealer->unseen)
            g_ptr_array_add(unseen, g_strdup(path));
        g_hash_table_remove_all(cache->sealer->unseen);
        g_hash_table_foreach_remove(cache->sealer->unplaced, retry_change, cache);
    }
    FOR_EACH (char, path, unseen)
        scan(cache, path, true, clock_steady());
    while (place_batch(cache))
        continue;
}

void assign_unit(struct cache *cache, struct unit *unit, GHashTable *placed)
{
    CHECK_UNLOCKED(cache);
    LOCK_SCOPE(&cache->sealer->lock);
    g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);
    struct change change;
    bool save;
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH (char, member, unit->members)
            g_ptr_array_add(paths, g_strdup(member));
        change = (struct change){.at = unit->touched_at};
        save = unit_is_save(unit);
    }

    g_autoptr(GPtrArray) names = NULL;
    auto_close int fd =
        save ? open_as_owner(cache->disk->tree_fd, unit->directory, O_RDONLY | O_DIRECTORY) : -1;
    if (fd >= 0 && classify_members(cache->classifier, fd, unit->name, &names) == 0)
        FOR_EACH (char, name, names) {
            g_autofree char *path = path_join(unit->directory, name);
            if (!g_ptr_array_find_with_equal_func(paths, path, g_str_equal, NULL))
                g_ptr_array_add(paths, g_steal_pointer(&path));
        }
    FOR_EACH (char, path, paths) {
        g_hash_table_remove(placed, path);
        place(cache, path, &change, placed, false);
    }
}
