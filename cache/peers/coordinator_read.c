/* Rank 0's answers to questions about names. */
#include <dirent.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/peers/coordinator.h"
#include "cache/peers/describe.h"
#include "cache/vfs/call.h"
#include "cache/vfs/local.h"
#include "peer/registry.h"

int coordinator_find(struct shared_run *run, struct cache_call *call, const char *path,
                     bool with_text, struct peer_file **file)
{
    g_autofree char *parent = path_parent(path);
    struct stat attributes;
    int rc = run->coordinator->registry ? describe_stat(run, parent, &attributes) : -EIO;
    if (rc < 0 || !S_ISDIR(attributes.st_mode))
        return rc < 0 ? rc : -ENOENT;
    rc = local_stat(call, path, &attributes);
    if (rc < 0 && rc != -ENOENT)
        return rc;
    struct peer_file *listed = registry_find(run->coordinator->registry, path);
    if (!listed || (rc == 0 && S_ISDIR(attributes.st_mode) && !call->fleeting) ||
        (listed->archived && describe_has_committed(run, listed)))
        return describe_file(run, path, with_text, file);
    *file = peer_file_ref(listed);
    return 0;
}

static int read_tree(struct question *question,
                     int (*read)(struct question *, struct cache_call *, const char *))
{
    struct shared_run *run = question->run;
    const char *path = peer_path(question->request, "path", run->path);
    if (!path || cache_is_view(path))
        return -EPROTO;
    struct cache_call call = run_call(run);
    int rc;
    do {
        SHARED_SCOPE(run->cache->disk);
        rc = read(question, &call, path);
    } while (cache_should_retry(&call, &rc));
    return rc;
}

static void note_unsure(struct question *question)
{
    if (!question->sure)
        json_object_set_new(question->reply, "unsure", json_true());
}

/* A node that is out of touch can create and write files, but cannot remove a directory. */
static int look(struct question *question, struct cache_call *call, const char *path)
{
    g_autoptr(peer_file) file = NULL;
    int rc = coordinator_find(question->run, call, path, question->rank > 0, &file);
    if (rc == -ENOENT || (rc == 0 && !S_ISDIR(file->mode)))
        note_unsure(question);
    if (rc == 0)
        json_object_set_new(question->reply, "file", peer_file_to_json(file));
    return rc;
}

int answer_look(struct question *question)
{
    return read_tree(question, look);
}

struct listing {
    GTree *registry;
    const char *path;
    json_t *names;
};

static void add_name(void *context, int directory_fd G_GNUC_UNUSED, const struct dirent *entry)
{
    const struct listing *listing = context;
    g_autofree char *path = path_join(listing->path, entry->d_name);
    if (!registry_find(listing->registry, path))
        json_array_append_new(listing->names, json_pack("[siI]", entry->d_name, entry->d_type,
                                                        (json_int_t)entry->d_ino));
}

static int list(struct question *question, struct cache_call *call, const char *path)
{
    struct shared_run *run = question->run;
    g_autoptr(peer_file) directory = NULL;
    int rc = coordinator_find(run, call, path, false, &directory);
    if (rc < 0 || !S_ISDIR(directory->mode))
        return rc < 0 ? rc : -ENOTDIR;
    auto_close int fd = local_opendir(call, path);
    json_auto_t *names = json_array();
    struct listing listing = {run->coordinator->registry, path, names};
    if (fd < 0 || (rc = file_visit(fd, "", add_name, &listing)) < 0)
        return fd < 0 ? fd : rc;
    FOR_EACH_WITHIN (at, listing.registry, path) {
        const struct peer_file *file = ((struct registry_item *)g_tree_node_value(at))->file;
        const char *name = path_below(file->path, path);
        if (!g_str_equal(file->path, path) && !strchr(name, '/'))
            json_array_append_new(names, json_pack("[siI]", name, DT_REG, (json_int_t)file->inode));
    }
    note_unsure(question);
    json_object_set(question->reply, "names", names);
    return 0;
}

int answer_list(struct question *question)
{
    return read_tree(question, list);
}
