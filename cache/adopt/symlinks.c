#include "cache/adopt/symlinks.h"

#include "base/path.h"

static void apply(struct candidate *candidate, const char *directory, const char *name,
                  const struct store_node *link)
{
    struct manifest *manifest = candidate->manifest;
    if (manifest->kind != KIND_CHECKPOINT || !path_within(link->target, candidate->directory))
        return;
    FOR_EACH (struct entry, entry, manifest->entries) {
        g_autofree char *path = path_join(candidate->directory, entry->path);
        if (!g_str_equal(path, link->target))
            continue;
        struct entry pointer = {.path = (char *)name,
                                .type = ENTRY_SYMLINK,
                                .mode = 0777,
                                .uid = link->uid,
                                .gid = link->gid,
                                .mtime = link->modified,
                                .target = entry->path};
        if (g_str_equal(directory, candidate->directory) && !strchr(entry->path, '/'))
            g_ptr_array_add(manifest->pointers, entry_copy(&pointer));
        else
            manifest->pinned = true;
    }
}

static void add_with_parents(GHashTable *directories, const char *path)
{
    g_autofree char *parent = path_parent(path);
    if (g_hash_table_add(directories, g_strdup(path)) && *path)
        add_with_parents(directories, parent);
}

int symlinks_apply(struct store *store, const GPtrArray *candidates, struct error *error)
{
    g_autoptr(GHashTable) directories =
        g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    FOR_EACH (struct candidate, candidate, candidates)
        add_with_parents(directories, candidate->directory);
    FOR_EACH_VALUE (char, directory, directories) {
        g_autoptr(GHashTable) nodes = NULL;
        int rc = store_list_nodes(store, directory, &nodes, error);
        if (rc < 0)
            return rc;
        GHashTableIter at;
        void *name;
        void *node;
        for (g_hash_table_iter_init(&at, nodes); g_hash_table_iter_next(&at, &name, &node);)
            if (*((struct store_node *)node)->target && g_utf8_validate(name, -1, NULL))
                FOR_EACH (struct candidate, candidate, candidates)
                    apply(candidate, directory, name, node);
    }
    return 0;
}
