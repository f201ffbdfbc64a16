/* The calls of shared.h on names and attributes. */
#include "base/json.h"
#include "base/path.h"
#include "cache/peers/contact.h"
#include "cache/peers/describe.h"
#include "cache/peers/edit.h"
#include "cache/peers/locate.h"
#include "cache/peers/remote.h"
#include "cache/peers/report.h"
#include "cache/peers/shared.h"
#include "cache/vfs/call.h"
#include "cache/vfs/local.h"
#include "cache/vfs/view.h"

#define SECTOR 512
#define PREFERRED_BLOCK 4096

static uint64_t hash_path(const char *path)
{
    g_autofree char *digest = g_compute_checksum_for_string(G_CHECKSUM_MD5, path, -1);
    digest[16] = '\0';
    return g_ascii_strtoull(digest, NULL, 16);
}

int shared_stat(struct shared_run *run, struct cache_call *call, const char *path,
                struct stat *attributes)
{
    g_autoptr(peer_file) file = NULL;
    int rc = locate(run, call, path, &file);
    if (rc < 0)
        return rc;
    if (file) {
        struct timespec time = clock_to_timespec(file->mtime);
        *attributes = (struct stat){.st_ino = locate_inode(file->owner, file->inode),
                                    .st_mode = file->mode,
                                    .st_nlink = 1,
                                    .st_uid = file->uid,
                                    .st_gid = file->gid,
                                    .st_size = (off_t)file->size,
                                    .st_blksize = PREFERRED_BLOCK,
                                    .st_blocks = (blkcnt_t)((file->size + SECTOR - 1) / SECTOR),
                                    .st_atim = time,
                                    .st_mtim = time,
                                    .st_ctim = time};
    }
    rc = file ? 0 : local_stat(call, path, attributes);
    call->fleeting = !g_str_equal(path, run->path);
    /* This node may lack some of its subdirectories. A commit replaces the directory on the disk,
     * which programs that walk a tree must not notice. */
    if (rc == 0 && S_ISDIR(attributes->st_mode)) {
        attributes->st_nlink = 1;
        attributes->st_ino = locate_inode(ROSTER_MAX_NODES, hash_path(path));
    }
    return rc;
}

int shared_readlink(struct shared_run *run, struct cache_call *call, const char *path,
                    char **target)
{
    g_autoptr(peer_file) file = NULL;
    int rc = locate(run, call, path, &file);
    if (rc < 0 || !file)
        return rc < 0 ? rc : local_readlink(call, path, target);
    *target = g_strdup(file->target);
    return *target ? 0 : -EINVAL;
}

int shared_opendir(struct shared_run *run, struct cache_call *call, const char *path)
{
    g_autoptr(peer_file) file = NULL;
    int rc = locate(run, call, path, &file);
    return rc < 0 ? rc : view_open_entries(NULL);
}

static int list(struct cache_call *call, const char *path)
{
    return view_replace(call->directory_fd, locate_list(call, path));
}

int shared_rewinddir(struct shared_run *run, struct cache_call *call, const char *path)
{
    g_autoptr(peer_file) file = NULL;
    int rc = locate(run, call, path, &file);
    return rc != 0 ? MIN(rc, 0) : call_hand_over(call, list, path);
}

int shared_getxattr(struct shared_run *run, struct cache_call *call, const char *path,
                    const char *name, void *value, size_t size)
{
    bool is_tier = g_strcmp0(name, CACHE_XATTR_PREFIX "tier") == 0;
    /* The kernel asks for a security attribute before each write, which must wait for nobody. */
    if (name && !is_tier && !xattr_is_users(name))
        return -ENODATA;
    g_autoptr(peer_file) file = NULL;
    int rc = locate(run, call, path, &file);
    if (rc < 0)
        return rc;
    if (!file)
        return name ? local_getxattr(call, path, name, value, size)
                    : local_listxattr(call, path, value, size);
    struct stat attributes;
    if (is_tier && S_ISDIR(file->mode) && describe_stat(run, path, &attributes) == 0)
        return local_getxattr(call, path, name, value, size);
    if (is_tier)
        return xattr_copy_out("peer", strlen("peer"), value, size);
    if (name) {
        g_autoptr(GBytes) bytes = json_to_bytes(json_object_get(file->xattrs, name));
        gsize length = 0;
        const char *data = bytes ? g_bytes_get_data(bytes, &length) : NULL;
        return bytes ? xattr_copy_out(data ? data : "", length, value, size) : -ENODATA;
    }
    g_autoptr(GString) names = g_string_new(NULL);
    json_t *unused;
    json_object_foreach (file->xattrs, name, unused)
        if (xattr_is_users(name))
            g_string_append_len(names, name, (gssize)strlen(name) + 1);
    return xattr_copy_out(names->str, names->len, value, size);
}

typedef int request_sender(struct shared_run *run, struct cache_call *call, json_t *request);

/* For a `prepare` function, whose argument is the request as text. */
static int carry_out(struct cache_call *call, const char *text, request_sender *send)
{
    json_auto_t *request = json_loads(text, 0, NULL);
    g_autoptr(shared_run) run = run_find(call->cache, peer_path(request, "run", ""));
    if (!run)
        return 0;
    json_object_del(request, "run");
    if (run->rank == 0)
        json_object_set_new(request, "thread", json_integer(call->thread));
    int rc = send(run, call, request);
    call->outcome = rc == PEER_UNREACHABLE ? -EIO : rc;
    call->done = true;
    return 0;
}

/* Takes `request`. */
static int defer_request(struct shared_run *run, struct cache_call *call,
                         int (*prepare)(struct cache_call *, const char *), json_t *request)
{
    G_GNUC_UNUSED json_auto_t *owned = request;
    json_object_set_new(request, "run", json_string(run->path));
    g_autofree char *text = json_dumps(request, JSON_COMPACT);
    return text ? call_defer(call, prepare, text) : -EILSEQ;
}

static int make_alone(struct shared_run *run, struct cache_call *call, const struct peer_file *file)
{
    g_autoptr(GPtrArray) parents = run_recall_parents(run, file->path);
    contact_fall_behind(run);
    EDIT_SCOPE(edit, run);
    edit.call.thread = call->thread;
    int rc = edit_make_parents(&edit, file->path, parents);
    if (rc == 0 && (rc = edit_make(&edit, file)) == 0)
        run_note_written(run, file->path, false);
    return rc;
}

static int send_make(struct shared_run *run, struct cache_call *call, json_t *request)
{
    g_autoptr(peer_file) file =
        peer_file_from_json(json_object_get(request, "file"), run->path, run->roster->nodes);
    if (!file)
        return -EINVAL;
    json_auto_t *reply = NULL;
    int64_t asked_at = clock_steady();
    /* Its parent may be among what has yet to be reported. */
    int rc = report_now(run) ? contact_insist(run, request, &reply) : PEER_UNREACHABLE;
    if (rc == 0)
        locate_learn(run, file->path, reply, asked_at);
    return rc == PEER_UNREACHABLE && !run->stopping ? make_alone(run, call, file) : rc;
}

static int prepare_make(struct cache_call *call, const char *text)
{
    return carry_out(call, text, send_make);
}

int shared_make(struct shared_run *run, struct cache_call *call, const char *path, mode_t mode,
                const char *target)
{
    if (call->done)
        return call->outcome;
    int rc = target && !g_utf8_validate(target, -1, NULL) ? -EILSEQ : call_check_name(path);
    if (rc < 0)
        return rc;
    g_autoptr(peer_file) file = peer_file_new(path);
    file->mode = target ? S_IFLNK | ACCESSPERMS : S_IFDIR | (mode & ALLPERMS);
    file->uid = call->uid;
    file->gid = call->gid;
    file->target = g_strdup(target);
    return defer_request(run, call, prepare_make,
                         json_pack("{ss so}", "verb", "make", "file", peer_file_to_json(file)));
}

/* Without rank 0, a node can still rename and remove a file that it has not reported. */
static int change_alone(struct shared_run *run, const struct peer_change *change)
{
    EDIT_SCOPE(edit, run);
    struct stat attributes;
    if (!run_has_written(run, change->path) || describe_stat(run, change->path, &attributes) < 0 ||
        S_ISDIR(attributes.st_mode) || change->no_replace)
        return -EIO;
    int rc = edit_follow(&edit, change);
    if (rc < 0)
        return rc;
    run_note_written(run, change->path, false);
    if (change->to)
        run_note_written(run, change->to, false);
    return 0;
}

/* Has all at and below the path reported, open or not, so that rank 0 knows what it moves. */
static void close_written(struct shared_run *run, const char *path)
{
    LOCK_SCOPE(&run->lock);
    FOR_EACH_WITHIN (at, run->written, path)
        ((struct written *)g_tree_node_value(at))->open = false;
}

/* A change is made once, however often it is sent: rank 0 looks for it among those that this node
 * had not made when it asked. */
static int send_change(struct shared_run *run, struct cache_call *call G_GNUC_UNUSED,
                       json_t *request)
{
    struct peer_change change;
    if (!peer_change_from_json(json_object_get(request, "change"), run->path, &change))
        return -EINVAL;
    close_written(run, change.path);
    if (change.to)
        close_written(run, change.to);
    if (!report_now(run))
        return change_alone(run, &change);

    {
        LOCK_SCOPE(&run->lock);
        g_hash_table_add(run->awaited, change.id.text);
    }
    struct attempts attempts = {0};
    json_auto_t *reply = NULL;
    int rc = 0;
    while (contact_should_try(run, &attempts, &rc)) {
        json_t *copy = json_copy(request);
        bool made;
        {
            LOCK_SCOPE(&run->lock);
            made = !g_hash_table_contains(run->awaited, change.id.text);
            json_object_set_new(copy, "position", json_integer(run->log.position));
        }
        rc = made ? (json_decref(copy), 0) : contact_ask(run, copy, &reply, NULL);
    }
    LOCK_SCOPE(&run->lock);
    g_hash_table_remove(run->awaited, change.id.text);
    path_tree_remove(run->known, change.path);
    if (change.to)
        path_tree_remove(run->known, change.to);
    return rc;
}

static int prepare_change(struct cache_call *call, const char *text)
{
    return carry_out(call, text, send_change);
}

int shared_change(struct shared_run *run, struct cache_call *call, struct peer_change *change)
{
    if (call->done) {
        call->done = false;
        return call->outcome;
    }
    g_autoptr(peer_file) file = NULL;
    int rc = change->to ? call_check_name(change->to) : 0;
    if (rc == 0)
        rc = locate(run, call, change->path, &file);
    if (rc == LOCATE_DROPPED)
        return change->type <= PEER_RMDIR ? local_unlink(call, change->path) : -ENOENT;
    if (rc < 0 || g_strcmp0(change->path, change->to) == 0)
        return rc;
    if (change->type == PEER_SET_ATTRIBUTES && !file) {
        LOCK_SCOPE(&run->lock);
        struct written *written = g_tree_lookup(run->written, change->path);
        rc = written != NULL;
        if (written)
            written->serial = ++run->serial;
    }
    if (rc > 0)
        return edit_set_attributes(call, change);

    g_autoptr(GPtrArray) parents = change->to ? run_recall_parents(run, change->to) : NULL;
    G_GNUC_UNUSED json_auto_t *listed = change->parents =
        parents ? peer_files_to_json(parents) : NULL;
    return defer_request(
        run, call, prepare_change,
        json_pack("{ss so}", "verb", "change", "change", peer_change_to_json(change)));
}
