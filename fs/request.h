/* What the FUSE handlers share. */
#pragma once

#include <errno.h>

#include "cache/vfs.h"
#include "fs/nodes.h"

struct filesystem {
    struct cache *cache;
    const char *cache_directory;
    const char *invitation;
    struct fuse_session *session;
    struct nodes nodes;
};

struct request {
    struct filesystem *fs;
    struct nodes *nodes;
    struct node *node; /* the one addressed: the parent, in a request that carries a name */
    pid_t thread;      /* the caller; 0 if it is in another PID namespace */
    int64_t began;
    struct cache_call call;
};

struct request request_begin(fuse_req_t req, fuse_ino_t id);

/* Evaluates `expression` with the tree locked, and repeats that while it returns CACHE_RETRY. */
#define IN_TREE(request, access, expression)                      \
    ({                                                            \
        int tree_rc;                                              \
        do {                                                      \
            cache_enter((request)->call.cache, access);           \
            tree_rc = (expression);                               \
            cache_leave((request)->call.cache);                   \
        } while (cache_should_retry(&(request)->call, &tree_rc)); \
        tree_rc;                                                  \
    })

/* The same, with `path` set to the path of the request's node, or of `name` in it. If the node has
 * no path, the result is -ESTALE, which makes the kernel repeat its lookup once. */
#define AT_PATH(request, access, name, expression)                                           \
    IN_TREE(request, access, ({                                                              \
                g_autofree char *path = nodes_path((request)->nodes, (request)->node, name); \
                path ? (expression) : -ESTALE;                                               \
            }))

/* For how long the kernel may keep the attributes of `node` that this request has read. */
double request_attribute_seconds(const struct request *request, const struct node *node);
/* Fills in the reply to a request that found or made `node`. */
struct fuse_entry_param request_entry(const struct request *request, const struct node *node,
                                      const struct stat *attributes);

/* Each file of handlers adds its own. */
void serve_names(struct fuse_lowlevel_ops *handlers);
void serve_attributes(struct fuse_lowlevel_ops *handlers);
void serve_xattrs(struct fuse_lowlevel_ops *handlers);
void serve_directories(struct fuse_lowlevel_ops *handlers);
void serve_files(struct fuse_lowlevel_ops *handlers);
