#include "peer/registry.h"

#include "base/path.h"
#include "base/scope.h"

static struct registry_item *item_new(struct peer_file *file, int64_t pass)
{
    return g_memdup2(&(struct registry_item){peer_file_ref(file), pass},
                     sizeof(struct registry_item));
}

static void item_free(void *pointer)
{
    g_autofree struct registry_item *item = pointer;
    peer_file_unref(item->file);
}

GTree *registry_new(void)
{
    return path_tree_new(item_free);
}

struct peer_file *registry_find(GTree *registry, const char *path)
{
    const struct registry_item *item = g_tree_lookup(registry, path);
    return item ? item->file : NULL;
}

void registry_put(GTree *registry, struct peer_file *file, int64_t pass)
{
    g_tree_replace(registry, g_strdup(file->path), item_new(file, pass));
}

void registry_remove(GTree *registry, const char *path)
{
    g_tree_remove(registry, path);
}

GPtrArray *registry_select(GTree *registry, const char *path)
{
    GPtrArray *items = g_ptr_array_new_with_free_func(item_free);
    FOR_EACH_WITHIN (at, registry, path) {
        const struct registry_item *item = g_tree_node_value(at);
        g_ptr_array_add(items, item_new(item->file, item->pass));
    }
    return items;
}

bool registry_has_below(GTree *registry, const char *path)
{
    GTreeNode *next = g_tree_upper_bound(registry, path);
    return next && path_within(g_tree_node_key(next), path);
}

void registry_move(GTree *registry, const char *from, const char *to)
{
    g_autoptr(GPtrArray) items = registry_select(registry, from);
    FOR_EACH (struct registry_item, item, items) {
        g_autofree char *path = g_strconcat(to, item->file->path + strlen(from), NULL);
        g_autoptr(peer_file) moved = peer_file_copy(item->file, path);
        registry_remove(registry, item->file->path);
        registry_put(registry, moved, item->pass);
    }
}
