/* .weights/ has a directory for each type of export, which shows the tree with each save as the
 * directory that `ckptfs export` would make of it. Other files are left out. */
#include <dirent.h>
#include <fcntl.h>

#include "base/file.h"
#include "base/path.h"
#include "base/text.h"
#include "cache/model/members.h"
#include "cache/model/series.h"
#include "cache/seal/assign.h"
#include "cache/vfs/call.h"
#include "cache/vfs/exporter.h"
#include "cache/vfs/local.h"
#include "cache/vfs/view.h"
#include "formats/classify.h"
#include "formats/match.h"
#include "formats/names.h"

#define POLL (50 * MILLISECOND)
/* Past those of .tiers/. */
#define FIRST_INODE_SET 8
#define INODE_SHIFT 60
#define DIRECTORY_INODE_SHIFT 44
/* verl saves these two models side by side, and export takes one at a time. */
#define INNER_MODEL "actor|critic"

static const char *const dtypes[] = {"keep", "bf16", "fp16", NULL};

struct place {
    int dtype;              /* -1 for .weights/ itself */
    char *source;           /* in the tree: a save, or a directory or symlink outside any */
    const char *inner;      /* the path in the save's export, or NULL outside a save */
    struct stat attributes; /* of the source */
};

static void place_clear(struct place *place)
{
    g_free(place->source);
}
#define auto_place __attribute__((cleanup(place_clear)))

static const char *target(const char *path)
{
    path += strcspn(path, "/");
    return path + (*path == '/');
}

/* Without a unit of its own, a save is another tool's or a peer's, and only its name tells. */
static bool is_save(struct cache *cache, const char *path, mode_t mode)
{
    {
        LOCK_SCOPE(&cache->lock);
        const struct unit *unit = g_hash_table_lookup(cache->members, path);
        const struct unit *in_place = unit_find(cache, path, SAVE_IN_PLACE, KIND_UNNUMBERED);
        if (unit && unit_is_save(unit))
            return !g_str_equal(unit->name, SAVE_IN_PLACE);
        if (unit && unit->kind == KIND_DIRECTORY && !unit->foreign && !unit_is_provisional(unit))
            return in_place && in_place->members->len > 0 && !series_any_in(cache, path);
    }
    g_autofree char *parent = path_parent(path);
    auto_close int fd = open_as_owner(cache->disk->tree_fd, parent, O_RDONLY | O_DIRECTORY);
    auto_classification struct classification class = {0};
    auto_numbering struct numbering numbering = {0};
    if (fd >= 0 && classify_entry(cache->classifier, fd, path_name(path), &class) == 0)
        return (class.role == ROLE_CHECKPOINT || class.role == ROLE_UNNUMBERED) &&
               !g_str_equal(class.save, SAVE_IN_PLACE);
    return S_ISDIR(mode) ? name_number(path_name(path), true, &numbering)
                         : S_ISREG(mode) && name_is_tensor_file(path_name(path));
}

/* Goes down one name. */
static int descend(struct cache_call *call, struct place *place, const char **rest)
{
    g_autofree char *name = g_strndup(*rest, strcspn(*rest, "/"));
    g_autofree char *path = path_join(place->source, name);
    struct stat attributes;
    int rc = cache_is_view(path) ? -ENOENT : cache_stat(call, path, &attributes);
    if (rc < 0)
        return rc;
    place->attributes = attributes;
    g_free(place->source);
    place->source = g_steal_pointer(&path);
    *rest = target(*rest);
    return 0;
}

static int catch_up(struct cache_call *call, const char *path G_GNUC_UNUSED)
{
    assign_changes(call->cache);
    call->caught_up = true;
    return 0;
}

static int locate(struct cache_call *call, const char *path, struct place *place)
{
    g_autofree char *dtype = g_strndup(path, strcspn(path, "/"));
    *place = (struct place){.dtype = text_index(dtypes, dtype), .source = g_strdup("")};
    if (place->dtype < 0 && *path)
        return -ENOENT;
    if (!call->caught_up)
        return call_defer(call, catch_up, path);
    int rc = cache_stat(call, "", &place->attributes);
    const char *rest = target(path);
    while (rc == 0 && *rest && !place->inner) {
        rc = descend(call, place, &rest);
        if (rc == 0 && is_save(call->cache, place->source, place->attributes.st_mode))
            place->inner = rest;
    }
    if (rc == 0 && place->inner && match_whole("(" INNER_MODEL ")(/.*)?", rest) &&
        S_ISDIR(place->attributes.st_mode) && (rc = descend(call, place, &place->inner)) == -ENOENT)
        rc = 0;
    mode_t mode = place->attributes.st_mode;
    call->fleeting = true;
    return rc == 0 && !place->inner && !S_ISDIR(mode) && !S_ISLNK(mode) ? -ENOENT : rc;
}

/* Locked. The save that the place is in, if this node has it. */
static struct unit *unit_of(struct cache *cache, const struct place *place)
{
    struct unit *unit = members_owner(cache, place->source);
    return unit && unit_is_save(unit)
               ? unit
               : unit_find(cache, place->source, SAVE_IN_PLACE, KIND_UNNUMBERED);
}

static struct export_order order_for(struct cache *cache, const struct place *place)
{
    g_autofree char *parent = path_parent(place->source);
    struct stat run = {0};
    (void)fstatat(cache->disk->tree_fd, path_or_dot(parent), &run, 0);
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = unit_of(cache, place);
    uint64_t version =
        unit ? GPOINTER_TO_SIZE(unit) + (unit->touches << 32) + unit_is_dirty(unit) : 0;
    return (struct export_order){place->source, dtypes[place->dtype], version,
                                 clock_from_timespec(run.st_mtim)};
}

/* Waits while the save settles. Returns why it cannot be shown, which the caller frees, or NULL. */
static char *await_sealed(struct cache_call *call, const struct place *place)
{
    struct cache *cache = call->cache;
    struct fetch_patience patience = call_patience(call);
    int64_t deadline = clock_steady() + 2 * state_long_quiet(cache) + cache->config->store.timeout;
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit;
    while ((unit = unit_of(cache, place)) && unit->state.tree == TREE_CHANGED &&
           clock_steady() < deadline && patience.check(patience.context) == 0)
        clock_wait(&cache->progress, &cache->lock, POLL);
    if (!unit || !(unit_is_dirty(unit) || unit_is_torn(unit)))
        return NULL;
    return g_strconcat(unit_is_torn(unit) ? "it is torn" : "it is not sealed yet",
                       unit->waiting_for ? ": " : NULL, unit->waiting_for, NULL);
}

/* `argument` is the type, a slash and the save's path. */
static int start_exporter(struct cache_call *call, const char *argument)
{
    g_autofree char *dtype = g_strndup(argument, strcspn(argument, "/"));
    const struct place place = {text_index(dtypes, dtype), (char *)target(argument), "", {0}};
    g_autofree char *why = await_sealed(call, &place);
    struct export_order order = order_for(call->cache, &place);
    if (!why)
        return exporter_start(call, &order);
    exporter_refuse(call, &order, why);
    return -EIO;
}

static int need_exporter(struct cache_call *call, const struct place *place,
                         struct exporter **exporter)
{
    struct export_order order = order_for(call->cache, place);
    int rc = exporter_find(call, &order, exporter);
    g_autofree char *argument = rc == -EAGAIN ? path_join(order.dtype, place->source) : NULL;
    return argument ? call_defer(call, start_exporter, argument) : rc;
}

/* The names in a directory of the export, each with whether it is a directory itself. */
static GHashTable *entries_of(const struct exporter *exporter, const char *directory)
{
    GHashTable *entries = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    const char *path;
    const json_t *size;
    json_object_foreach ((json_t *)exporter_files(exporter), path, size) {
        if (!path_within(path, directory) || g_str_equal(path, directory))
            continue;
        const char *rest = path_below(path, directory);
        g_hash_table_insert(entries, g_strndup(rest, strcspn(rest, "/")), strchr(rest, '/'));
    }
    return entries;
}

static ino_t inode_of(const struct place *place, const char *inner)
{
    return place->attributes.st_ino ^ (ino_t)(FIRST_INODE_SET + 1 + place->dtype) << INODE_SHIFT ^
           (ino_t)(inner && *inner ? (uint16_t)g_str_hash(inner) | 1 : 0) << DIRECTORY_INODE_SHIFT;
}

static int stat_entry(struct cache_call *call, const char *path, struct stat *attributes)
{
    auto_place struct place place;
    g_autoptr(Exporter) exporter = NULL;
    int rc = locate(call, path, &place);
    if (rc == 0 && place.inner && *place.inner &&
        (rc = need_exporter(call, &place, &exporter)) == 0) {
        g_autoptr(GHashTable) entries = entries_of(exporter, place.inner);
        if (g_hash_table_size(entries) == 0)
            return exporter_stat(exporter, place.inner, attributes);
    }
    if (rc < 0)
        return rc;
    *attributes = place.attributes;
    attributes->st_ino = inode_of(&place, place.inner);
    attributes->st_nlink = 1;
    attributes->st_blocks = 0;
    mode_t readable = attributes->st_mode & 0444;
    if (S_ISREG(attributes->st_mode))
        attributes->st_mode = S_IFDIR | readable | readable >> 2;
    if (S_ISDIR(attributes->st_mode)) {
        attributes->st_mode &= S_IFDIR | 0555;
        attributes->st_size = 0;
    }
    return 0;
}

static int list_export(struct cache_call *call, const struct place *place, GByteArray *entries)
{
    g_autoptr(Exporter) exporter = NULL;
    int rc = need_exporter(call, place, &exporter);
    g_autoptr(GHashTable) names = rc == 0 ? entries_of(exporter, place->inner) : NULL;
    g_autoptr(GList) keys = names ? g_hash_table_get_keys(names) : NULL;
    for (const GList *key = keys; key; key = key->next) {
        g_autofree char *inner = path_join(place->inner, key->data);
        struct stat attributes = {.st_ino = inode_of(place, inner), .st_mode = S_IFDIR};
        if (!g_hash_table_lookup(names, key->data))
            rc = rc ?: exporter_stat(exporter, inner, &attributes);
        view_add_entry(entries, key->data, attributes.st_ino, attributes.st_mode);
    }
    return rc;
}

static int list_folder(struct cache_call *call, const struct place *place, GByteArray *entries)
{
    /* In a shared run, this lacks the saves of which only other nodes have files. */
    auto_close int fd = local_opendir(call, place->source);
    int rc = MIN(fd, 0);
    g_autoptr(GPtrArray) names = NULL;
    if (rc < 0 || (rc = file_list(fd, "", &names)) < 0)
        return rc;
    FOR_EACH (char, name, names) {
        auto_place struct place child = {place->dtype, path_join(place->source, name), NULL, {0}};
        mode_t *mode = &child.attributes.st_mode;
        if (fstatat(fd, name, &child.attributes, AT_SYMLINK_NOFOLLOW) == 0 &&
            !cache_is_view(child.source) &&
            (S_ISDIR(*mode) || S_ISLNK(*mode) || is_save(call->cache, child.source, *mode)))
            view_add_entry(entries, name, inode_of(&child, NULL), S_ISLNK(*mode) ? *mode : S_IFDIR);
    }
    return 0;
}

static int list(struct cache_call *call, const char *path, GByteArray *entries)
{
    auto_place struct place place;
    int rc = locate(call, path, &place);
    if (rc < 0)
        return rc;
    view_add_entry(entries, ".", inode_of(&place, place.inner), S_IFDIR);
    view_add_entry(entries, "..", place.attributes.st_ino, S_IFDIR);
    if (place.dtype >= 0)
        return (place.inner ? list_export : list_folder)(call, &place, entries);
    for (place.dtype = 0; dtypes[place.dtype]; place.dtype++)
        view_add_entry(entries, dtypes[place.dtype], inode_of(&place, NULL), S_IFDIR);
    return 0;
}

static int hold(struct cache_call *call, const char *name)
{
    g_autoptr(Exporter) exporter = g_steal_pointer(&call->exporter);
    int rc = exported_open(exporter, name, &call->exported);
    return rc == -ESTALE && call->stale_exports++ < 2 ? 0 : rc;
}

static int open_entry(struct cache_call *call, const char *path, struct exported **file)
{
    if (call->exported) {
        *file = g_steal_pointer(&call->exported);
        return 0;
    }
    auto_place struct place place;
    int rc = locate(call, path, &place);
    if (rc == 0)
        rc = place.inner && *place.inner ? need_exporter(call, &place, &call->exporter) : -ESTALE;
    return rc ?: call_defer(call, hold, place.inner);
}

const struct view weights_view = {".weights", target, stat_entry, list, open_entry};
