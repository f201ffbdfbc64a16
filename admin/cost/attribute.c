/* Works out which save and run each item belongs to. */
#include "admin/cost/inventory.h"
#include "backends/archive/record_scan.h"
#include "backends/archive/tags.h"
#include "base/path.h"
#include "base/scope.h"
#include "formats/names.h"

#define ORBAX_MARKER "_CHECKPOINT_METADATA"

struct claim {
    struct group *group;
    enum content content;
};

/* The tables own their keys. */
struct sorter {
    struct inventory *inventory;
    GHashTable *claims;      /* key to struct claim */
    GHashTable *runs;        /* a set of directories */
    GHashTable *orbax;       /* a set of directories */
    GHashTable *checkpoints; /* path to the group of one that has no record */
    GHashTable *directories; /* path to the group of the checkpoint that it lies in, or NULL */
    GHashTable *rest;        /* run to the group of its other files */
};

static GHashTable *new_table(GDestroyNotify free_value)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, g_free, free_value);
}

static struct group *add_group(struct sorter *sorter, const char *path, bool is_checkpoint)
{
    struct group *group = g_new(struct group, 1);
    *group = (struct group){.path = g_strdup(path), .is_checkpoint = is_checkpoint};
    g_ptr_array_add(sorter->inventory->groups, group);
    if (is_checkpoint) {
        group->run = path_parent(path);
        g_hash_table_add(sorter->runs, g_strdup(group->run));
    }
    return group;
}

static struct group *find_group(struct sorter *sorter, GHashTable *table, const char *path)
{
    struct group *group = g_hash_table_lookup(table, path);
    if (!group) {
        group = add_group(sorter, path, table == sorter->checkpoints);
        g_hash_table_insert(table, g_strdup(path), group);
    }
    return group;
}

static enum content content_of(const struct manifest *manifest, int64_t now)
{
    switch (manifest->state) {
    case MANIFEST_CURRENT:
        return manifest->kind == KIND_CHECKPOINT ? CONTENT_CHECKPOINTS : CONTENT_FILES;
    case MANIFEST_TRASH:
        return manifest->expires > now ? CONTENT_TRASH : CONTENT_EXPIRED;
    case MANIFEST_REPLACED:
        return CONTENT_EXPIRED;
    case MANIFEST_CONFLICT:
        return CONTENT_CONFLICTS;
    default:
        return CONTENT_UNFINISHED;
    }
}

/* An object that several generations share is counted once, under the first kind in `enum content`
 * that applies. */
static void claim(struct sorter *sorter, const char *root, const char *key, struct claim wanted)
{
    g_autofree char *full_key = path_join(root, key);
    const struct claim *earlier = g_hash_table_lookup(sorter->claims, full_key);
    if (!earlier || wanted.content < earlier->content)
        g_hash_table_insert(sorter->claims, g_steal_pointer(&full_key),
                            g_memdup2(&wanted, sizeof wanted));
}

static void claim_record(struct sorter *sorter, const struct scanned_record *found)
{
    g_autofree char *inner = record_scan_path(found->record);
    g_autofree char *path = path_join(found->root, inner);
    struct group *group = NULL;
    FOR_EACH (struct manifest, manifest, found->record->manifests) {
        group = add_group(sorter, path, manifest->kind == KIND_CHECKPOINT);
        group->pinned = manifest->pinned;
        group->owner = tags_user_name(manifest_first(manifest)->uid);
        struct claim wanted = {group, content_of(manifest, sorter->inventory->now)};
        FOR_EACH (struct entry, entry, manifest->entries)
            if (entry->key)
                claim(sorter, found->root, entry->key, wanted);
    }
    group = group ?: add_group(sorter, path, false);
    claim(sorter, "", found->key, (struct claim){group, CONTENT_RECORDS});
    FOR_EACH (struct garbage, garbage, found->record->garbage)
        if (g_strcmp0(garbage->etag, "") != 0)
            claim(sorter, found->root, garbage->key, (struct claim){group, CONTENT_EXPIRED});
}

/* The checkpoint is the outermost directory whose name has a step. A directory named for an epoch
 * counts only if there is none, since it may contain several steps. */
static struct group *checkpoint_around(struct sorter *sorter, const char *directory)
{
    g_auto(GStrv) names = g_strsplit(directory, "/", -1);
    g_autoptr(GString) path = g_string_new("");
    g_autofree char *found = NULL;
    for (char **name = names; *name; name++) {
        g_string_append_printf(path, "%s%s", name == names ? "" : "/", *name);
        auto_numbering struct numbering numbering = {0};
        bool numbered =
            g_utf8_validate(*name, -1, NULL) && (name_number(*name, true, &numbering) ||
                                                 (g_hash_table_contains(sorter->orbax, path->str) &&
                                                  name_number_bare(*name, &numbering)));
        if (numbered && !numbering.is_epoch)
            return find_group(sorter, sorter->checkpoints, path->str);
        if (numbered && !found)
            found = g_strdup(path->str);
    }
    return found ? find_group(sorter, sorter->checkpoints, found) : NULL;
}

static struct group *checkpoint_by_name(struct sorter *sorter, const char *key)
{
    g_autofree char *directory = path_parent(key);
    void *group;
    if (!g_hash_table_lookup_extended(sorter->directories, directory, NULL, &group)) {
        group = checkpoint_around(sorter, directory);
        g_hash_table_insert(sorter->directories, g_strdup(directory), group);
    }
    const char *name = path_name(key);
    auto_numbering struct numbering numbering = {0};
    if (group || !g_utf8_validate(name, -1, NULL) || !name_is_tensor_file(name) ||
        !name_number(name, false, &numbering))
        return group;
    g_autofree char *path = path_join(directory, numbering.save);
    return find_group(sorter, sorter->checkpoints, path);
}

static enum content content_of_own(const char *own_part)
{
    return path_within(own_part, ARCHIVE_OWN "/data") ? CONTENT_UNCLAIMED
           : path_within(own_part, CONFLICT_FOLDER)   ? CONTENT_CONFLICTS
                                                      : CONTENT_RECORDS;
}

/* Leaves the group NULL for a run's other files, since the runs are not all known yet. */
static struct claim identify(struct sorter *sorter, const char *key)
{
    const struct claim *claimed = g_hash_table_lookup(sorter->claims, key);
    if (claimed)
        return *claimed;
    const char *own_part = record_scan_own_part(key);
    if (own_part) {
        g_autofree char *folder = g_strndup(key, (size_t)(own_part - key) + strlen(ARCHIVE_OWN));
        struct group *group = find_group(sorter, sorter->rest, folder);
        g_hash_table_add(sorter->runs, g_steal_pointer(&folder));
        return (struct claim){group, content_of_own(own_part)};
    }
    struct group *group = checkpoint_by_name(sorter, key);
    return (struct claim){group, group ? CONTENT_CHECKPOINTS : CONTENT_FILES};
}

/* Notes two clues. A directory named by a bare number is a checkpoint if it has Orbax's marker. A
 * directory with weights/final is a run, even if it has no checkpoints left. */
static void note_landmarks(struct sorter *sorter, const char *key)
{
    if (g_str_equal(path_name(key), ORBAX_MARKER))
        g_hash_table_add(sorter->orbax, path_parent(key));
    const char *weights = strstr(key, "/weights/final/");
    if (weights)
        g_hash_table_add(sorter->runs, g_strndup(key, (size_t)(weights - key)));
}

/* The nearest run from `directory` up, or else the top directory below `scope`. */
static char *run_around(const struct sorter *sorter, const char *directory, const char *scope)
{
    g_autofree char *run = g_strdup(directory);
    while (!g_hash_table_contains(sorter->runs, run) && strlen(run) > strlen(scope)) {
        char *slash = strrchr(run, '/');
        if (!slash ||
            ((size_t)(slash - run) == strlen(scope) && !g_hash_table_contains(sorter->runs, scope)))
            break;
        *slash = '\0';
    }
    return g_steal_pointer(&run);
}

static void place(struct sorter *sorter, struct stored_data *stored_data, const char *scope)
{
    if (!stored_data->group) {
        g_autofree char *directory = path_parent(stored_data->item.key);
        g_autofree char *run = run_around(sorter, directory, scope);
        stored_data->group = find_group(sorter, sorter->rest, run);
    }
    struct group *group = stored_data->group;
    if (!group->run)
        group->run = run_around(sorter, group->path, scope);
}

static bool is_inside(const struct stored_data *stored_data, const char *scope)
{
    return path_within(stored_data->item.key, scope) ||
           (stored_data->group && path_within(stored_data->group->path, scope));
}

void inventory_sort(struct inventory *inventory, const GPtrArray *record_scan, const char *scope)
{
    g_autoptr(GHashTable) claims = new_table(g_free);
    g_autoptr(GHashTable) runs = new_table(NULL);
    g_autoptr(GHashTable) orbax = new_table(NULL);
    g_autoptr(GHashTable) checkpoints = new_table(NULL);
    g_autoptr(GHashTable) directories = new_table(NULL);
    g_autoptr(GHashTable) rest = new_table(NULL);
    struct sorter sorter = {inventory, claims, runs, orbax, checkpoints, directories, rest};
    FOR_EACH (struct scanned_record, found, record_scan)
        if (found->record)
            claim_record(&sorter, found);
    FOR_EACH (struct stored_data, stored_data, inventory->stored_data)
        note_landmarks(&sorter, stored_data->item.key);

    for (guint i = inventory->stored_data->len; i-- > 0;) {
        struct stored_data *stored_data = inventory->stored_data->pdata[i];
        struct claim found = identify(&sorter, stored_data->item.key);
        stored_data->group = found.group;
        stored_data->content = stored_data->present ? found.content : stored_data->content;
        if (!is_inside(stored_data, scope))
            g_ptr_array_remove_index_fast(inventory->stored_data, i);
    }
    FOR_EACH (struct stored_data, stored_data, inventory->stored_data)
        place(&sorter, stored_data, scope);
}
