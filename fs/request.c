#include "fs/request.h"

#include "base/clock.h"

static bool is_interrupted(void *context)
{
    fuse_req_t req = context;
    const struct filesystem *fs = fuse_req_userdata(req);
    return fuse_req_interrupted(req) || fuse_session_exited(fs->session);
}

struct request request_begin(fuse_req_t req, fuse_ino_t id)
{
    struct filesystem *fs = fuse_req_userdata(req);
    const struct fuse_ctx *caller = fuse_req_ctx(req);
    return (struct request){
        .fs = fs,
        .nodes = &fs->nodes,
        .node = nodes_get(&fs->nodes, id),
        .thread = caller->pid,
        .began = clock_steady(),
        .call = {.cache = fs->cache,
                 .uid = caller->uid,
                 .gid = caller->gid,
                 .thread = caller->pid,
                 .interrupted = is_interrupted,
                 .context = req},
    };
}

double request_attribute_seconds(const struct request *request, const struct node *node)
{
    return node->open.lent_until >= request->began ? 0 : KERNEL_CACHE_SECONDS;
}

struct fuse_entry_param request_entry(const struct request *request, const struct node *node,
                                      const struct stat *attributes)
{
    return (struct fuse_entry_param){
        .ino = nodes_id(request->nodes, node),
        .attr = *attributes,
        .attr_timeout = request_attribute_seconds(request, node),
        .entry_timeout = request->call.fleeting ? 0 : KERNEL_CACHE_SECONDS,
    };
}
