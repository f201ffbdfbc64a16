#include "base/path.h"

#include <limits.h>
#include <string.h>

char *path_join(const char *directory, const char *name)
{
    return g_strconcat(directory, *directory && *name ? "/" : "", name, NULL);
}

char *path_parent(const char *path)
{
    const char *slash = strrchr(path, '/');
    return g_strndup(path, slash ? (size_t)(slash - path) : 0);
}

const char *path_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool path_within(const char *path, const char *ancestor)
{
    size_t length = strlen(ancestor);
    return length == 0 ||
           (strncmp(path, ancestor, length) == 0 && (path[length] == '/' || !path[length]));
}

const char *path_below(const char *path, const char *ancestor)
{
    return path + strlen(ancestor) + (*ancestor != '\0');
}

bool path_overlaps(const char *left, const char *right)
{
    return path_within(left, right) || path_within(right, left);
}

bool path_is_plain(const char *path)
{
    for (;; path++) {
        size_t length = strcspn(path, "/");
        if (length > NAME_MAX || (length <= 2 && strspn(path, ".") == length))
            return false;
        path += length;
        if (!*path)
            return true;
    }
}

const char *path_or_dot(const char *path)
{
    return *path ? path : ".";
}

int path_compare(const char *left, const char *right)
{
    const unsigned char *first = (const unsigned char *)left;
    const unsigned char *second = (const unsigned char *)right;
    while (*first && *first == *second)
        first++, second++;
    return (*first == '/' ? 1 : *first * 2) - (*second == '/' ? 1 : *second * 2);
}

static int compare_keys(const void *left, const void *right, void *unused G_GNUC_UNUSED)
{
    return path_compare(left, right);
}

GTree *path_tree_new(GDestroyNotify free_value)
{
    return g_tree_new_full(compare_keys, NULL, g_free, free_value);
}

void path_tree_remove(GTree *tree, const char *path)
{
    for (GTreeNode *at;
         (at = g_tree_lower_bound(tree, path)) && path_within(g_tree_node_key(at), path);)
        g_tree_remove(tree, g_tree_node_key(at));
}
