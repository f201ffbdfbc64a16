#include "fs/nodes.h"

#include "base/path.h"
#include "base/scope.h"
#include "cache/vfs.h"

/* A directory entry. It holds a reference to its parent, and none to its node. */
struct name {
    struct node *parent;
    struct node *node;
    char text[];
};

static struct node *new_node(struct nodes *nodes)
{
    struct node *node = g_new0(struct node, 1);
    pthread_mutex_init(&node->opening, NULL);
    g_hash_table_add(nodes->all, node);
    return node;
}

static void free_node(void *pointer)
{
    struct node *node = pointer;
    g_slist_free_full(node->names, g_free);
    g_clear_pointer(&node->children, g_hash_table_unref);
    pthread_mutex_destroy(&node->opening);
    g_free(node);
}

void nodes_init(struct nodes *nodes)
{
    pthread_mutex_init(&nodes->lock, NULL);
    nodes->all = g_hash_table_new_full(NULL, NULL, free_node, NULL);
    nodes->hard_links = g_hash_table_new(g_int64_hash, g_int64_equal);
    nodes->root = new_node(nodes);
}

void nodes_clear(struct nodes *nodes)
{
    g_hash_table_unref(nodes->hard_links);
    g_hash_table_unref(nodes->all);
    pthread_mutex_destroy(&nodes->lock);
}

struct node *nodes_get(const struct nodes *nodes, fuse_ino_t id)
{
    return id == FUSE_ROOT_ID ? nodes->root : GSIZE_TO_POINTER(id);
}

fuse_ino_t nodes_id(const struct nodes *nodes, const struct node *node)
{
    return node == nodes->root ? FUSE_ROOT_ID : GPOINTER_TO_SIZE(node);
}

static struct name *find_name(const struct node *parent, const char *text)
{
    return parent->children ? g_hash_table_lookup(parent->children, text) : NULL;
}

static void add_name(struct node *parent, const char *text, struct node *node)
{
    size_t size = strlen(text) + 1;
    struct name *name = g_malloc(sizeof *name + size);
    name->parent = parent;
    name->node = node;
    memcpy(name->text, text, size);
    if (!parent->children)
        parent->children = g_hash_table_new(g_str_hash, g_str_equal);
    g_hash_table_insert(parent->children, name->text, name);
    parent->references++;
    node->names = g_slist_prepend(node->names, name);
}

static void unshare_inode(struct nodes *nodes, struct node *node)
{
    if (node->shared_inode)
        g_hash_table_remove(nodes->hard_links, &node->shared_inode);
    node->shared_inode = 0;
}

/* Returns the parent. The caller must drop the reference that the name held on it. */
static struct node *cut_name(struct node *node, struct name *name)
{
    struct node *parent = name->parent;
    g_hash_table_remove(parent->children, name->text);
    node->names = g_slist_remove(node->names, name);
    g_free(name);
    return parent;
}

/* Frees the node if this was its last reference, and then any ancestor that only it kept. */
static void unreference(struct nodes *nodes, struct node *first, uint64_t count)
{
    GSList *pending = NULL;
    for (struct node *node = first; node; count = 1) {
        if (node != nodes->root && (node->references -= count) == 0) {
            while (node->names)
                pending = g_slist_prepend(pending, cut_name(node, node->names->data));
            unshare_inode(nodes, node);
            g_hash_table_remove(nodes->all, node);
        }
        node = pending ? pending->data : NULL;
        pending = g_slist_delete_link(pending, pending);
    }
}

static void drop_name(struct nodes *nodes, struct name *name)
{
    if (!name)
        return;
    struct node *node = name->node;
    struct node *parent = cut_name(node, name);
    if (!node->names)
        unshare_inode(nodes, node);
    unreference(nodes, parent, 1);
}

static char *path_through(const struct nodes *nodes, const struct name *name)
{
    g_autoptr(GString) path = g_string_new(name->text);
    while (name->parent != nodes->root) {
        if (!name->parent->names)
            return NULL;
        name = name->parent->names->data;
        g_string_prepend(g_string_prepend_c(path, '/'), name->text);
    }
    return g_string_free(g_steal_pointer(&path), false);
}

static char *path_of(const struct nodes *nodes, const struct node *node)
{
    char *path = node == nodes->root ? g_strdup("") : NULL;
    for (const GSList *at = node->names; at && !path; at = at->next)
        path = path_through(nodes, at->data);
    return path;
}

char *nodes_path(struct nodes *nodes, const struct node *node, const char *name)
{
    LOCK_SCOPE(&nodes->lock);
    g_autofree char *path = path_of(nodes, node);
    if (!path || !name)
        return g_steal_pointer(&path);
    return g_strconcat(path, *path ? "/" : "", name, NULL);
}

bool nodes_has_suffix(const struct node *node, const char *suffix)
{
    return node->names && g_str_has_suffix(((const struct name *)node->names->data)->text, suffix);
}

static bool has_hard_links(const struct stat *attributes)
{
    return !S_ISDIR(attributes->st_mode) && attributes->st_nlink > 1;
}

static struct node *record(struct nodes *nodes, struct node *node, const struct stat *attributes)
{
    node->references++;
    node->attributes = *attributes;
    node->removed = false;
    unshare_inode(nodes, node);
    if (has_hard_links(attributes) &&
        !g_hash_table_contains(nodes->hard_links, &attributes->st_ino)) {
        node->shared_inode = attributes->st_ino;
        g_hash_table_insert(nodes->hard_links, &node->shared_inode, node);
    }
    return node;
}

/* A node with one name can switch to a new backing file. One with hard links cannot. */
static bool still_fits(const struct node *node, const struct stat *attributes)
{
    return (node->attributes.st_mode & S_IFMT) == (attributes->st_mode & S_IFMT) &&
           (!node->names->next || node->attributes.st_ino == attributes->st_ino);
}

struct node *nodes_look_up(struct nodes *nodes, struct node *parent, const char *name,
                           const struct stat *attributes)
{
    LOCK_SCOPE(&nodes->lock);
    struct name *known = find_name(parent, name);
    if (known && still_fits(known->node, attributes))
        return record(nodes, known->node, attributes);
    drop_name(nodes, known);

    struct node *node = NULL;
    if (has_hard_links(attributes))
        node = g_hash_table_lookup(nodes->hard_links, &attributes->st_ino);
    if (!node)
        node = new_node(nodes);
    add_name(parent, name, node);
    return record(nodes, node, attributes);
}

struct node *nodes_add(struct nodes *nodes, struct node *parent, const char *name,
                       struct node *node, const struct stat *attributes)
{
    LOCK_SCOPE(&nodes->lock);
    if (name)
        drop_name(nodes, find_name(parent, name));
    if (!node)
        node = new_node(nodes);
    node->is_unnamed = !name;
    if (name)
        add_name(parent, name, node);
    return record(nodes, node, attributes);
}

struct node *nodes_hold(struct nodes *nodes, struct node *parent, const char *name)
{
    LOCK_SCOPE(&nodes->lock);
    const struct name *known = find_name(parent, name);
    if (!known)
        return NULL;
    known->node->references++;
    return known->node;
}

void nodes_release(struct nodes *nodes, struct node *node, uint64_t count)
{
    pthread_mutex_lock(&nodes->lock);
    struct cache_file *kept = node->references == count ? node->open.kept : NULL;
    unreference(nodes, node, count);
    pthread_mutex_unlock(&nodes->lock);
    if (kept)
        cache_file_close(kept);
}

char *nodes_hard_link_path(struct nodes *nodes, ino_t inode)
{
    LOCK_SCOPE(&nodes->lock);
    struct node *node = g_hash_table_lookup(nodes->hard_links, &inode);
    char *path = node ? path_of(nodes, node) : NULL;
    if (node && !path)
        unshare_inode(nodes, node);
    return path;
}

void nodes_drop_hard_link(struct nodes *nodes, ino_t inode)
{
    LOCK_SCOPE(&nodes->lock);
    struct node *node = g_hash_table_lookup(nodes->hard_links, &inode);
    if (node)
        unshare_inode(nodes, node);
}

static void remove_name(struct nodes *nodes, struct name *name)
{
    if (name && !name->node->names->next)
        name->node->removed = true;
    drop_name(nodes, name);
}

void nodes_remove(struct nodes *nodes, struct node *parent, const char *name)
{
    LOCK_SCOPE(&nodes->lock);
    remove_name(nodes, find_name(parent, name));
}

/* Removes a name, and returns its node for the caller to rename. The parent cannot be freed,
 * because the kernel holds it throughout a rename. */
static struct node *lift(struct nodes *nodes, struct name *name)
{
    if (!name)
        return NULL;
    struct node *node = name->node;
    unreference(nodes, cut_name(node, name), 1);
    return node;
}

void nodes_rename(struct nodes *nodes, struct node *parent, const char *name,
                  struct node *new_parent, const char *new_name, bool exchange)
{
    LOCK_SCOPE(&nodes->lock);
    struct node *moved = lift(nodes, find_name(parent, name));
    struct name *target = find_name(new_parent, new_name);
    if (!exchange)
        remove_name(nodes, target);
    else if (target)
        add_name(parent, name, lift(nodes, target));
    if (moved)
        add_name(new_parent, new_name, moved);
}

static struct node *find_path(const struct nodes *nodes, const char *path)
{
    g_auto(GStrv) parts = g_strsplit(path, "/", -1);
    struct node *node = nodes->root;
    for (char **part = parts; node && *part; part++) {
        const struct name *name = find_name(node, *part);
        node = name ? name->node : NULL;
    }
    return node;
}

bool nodes_move(struct nodes *nodes, const char *from, const char *to)
{
    g_autofree char *from_directory = path_parent(from);
    g_autofree char *to_directory = path_parent(to);
    LOCK_SCOPE(&nodes->lock);
    const struct node *parent = find_path(nodes, from_directory);
    struct node *new_parent = find_path(nodes, to_directory);
    struct name *name = parent ? find_name(parent, path_name(from)) : NULL;
    if (!name || !new_parent || find_name(new_parent, path_name(to)))
        return false;
    /* The new name comes first, since the old one may be all that keeps a common parent. */
    add_name(new_parent, path_name(to), name->node);
    drop_name(nodes, name);
    return true;
}

void nodes_displace(struct nodes *nodes, struct node *node)
{
    LOCK_SCOPE(&nodes->lock);
    while (node->names)
        unreference(nodes, cut_name(node, node->names->data), 1);
    unshare_inode(nodes, node);
}

static void report_subtree(const struct nodes *nodes, struct node *top, nodes_stale *stale,
                           void *context)
{
    GQueue pending = G_QUEUE_INIT;
    for (const struct node *node = top; node; node = g_queue_pop_head(&pending)) {
        stale(context, nodes_id(nodes, node), NULL);
        if (!node->children)
            continue;
        FOR_EACH_VALUE (struct name, name, node->children)
            g_queue_push_tail(&pending, name->node);
    }
}

void nodes_changed(struct nodes *nodes, const char *path, bool same_contents, nodes_stale *stale,
                   void *context)
{
    g_auto(GStrv) parts = g_strsplit(path, "/", -1);
    LOCK_SCOPE(&nodes->lock);
    struct node *node = nodes->root;
    struct name *name = NULL;
    for (char **part = parts; *part; part++) {
        name = find_name(node, *part);
        if (!name) {
            /* Missing entries are not cached, but the directory's own times are. */
            stale(context, nodes_id(nodes, node), NULL);
            return;
        }
        node = name->node;
    }
    report_subtree(nodes, node, stale, context);
    if (same_contents || !name)
        return;
    /* If the node is not open, dropping its name is enough: the next GETATTR gives ESTALE, which
     * forces a new lookup. So invalidate the entry only for an open node. That makes the kernel
     * wait for the directory's lock, and a daemon that is killed during the wait cannot exit. */
    if (node->open.handles.length > 0)
        stale(context, nodes_id(nodes, name->parent), name->text);
    stale(context, nodes_id(nodes, name->parent), NULL);
    drop_name(nodes, name);
}
