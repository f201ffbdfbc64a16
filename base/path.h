/* Relative paths: "a/b/c", with "" for the root. Returned strings are the caller's. */
#pragma once

#include <glib.h>
#include <stdbool.h>

char *path_join(const char *directory, const char *name);
char *path_parent(const char *path);
/* Points into `path`. */
const char *path_name(const char *path);
/* Whether `path` is `ancestor` or lies below it. */
bool path_within(const char *path, const char *ancestor);
/* What follows `ancestor` in a path that lies below it. Points into `path`. */
const char *path_below(const char *path, const char *ancestor);
/* Whether one is within the other. */
bool path_overlaps(const char *left, const char *right);
/* Not empty or absolute, and no part is empty, "." or "..", or longer than a file name can be. */
bool path_is_plain(const char *path);
/* For the *at() calls, which name the root ".". */
const char *path_or_dot(const char *path);
/* The order of a walk through sorted directories: a path comes just before all that is below it. */
int path_compare(const char *left, const char *right);

/* A GTree in that order, which owns its keys. */
GTree *path_tree_new(GDestroyNotify free_value);
/* Removes the keys at and below `path`. */
void path_tree_remove(GTree *tree, const char *path);

/* Visits the GTreeNodes at and below `path`. The tree must not change meanwhile. */
#define FOR_EACH_WITHIN(node, tree, path)                     \
    for (GTreeNode * (node) = g_tree_lower_bound(tree, path); \
         (node) && path_within(g_tree_node_key(node), path); (node) = g_tree_node_next(node))
