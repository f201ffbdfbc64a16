#include "cache/peers/edit.h"

#include "base/file.h"
#include "base/json.h"
#include "base/path.h"
#include "cache/disk/tree.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/peers/copies.h"
#include "cache/peers/describe.h"
#include "cache/vfs/call.h"
#include "cache/vfs/local.h"

#define DIRECTORY_MODE 0755
/* Freeing a smaller file is quick. */
#define LARGE_FILE ((off_t)1 << 20)

struct edit edit_begin(struct shared_run *run)
{
    disk_lock_tree(run->cache->disk, true);
    return (struct edit){
        .run = run,
        .call = run_call(run),
        .doomed = g_ptr_array_new_with_free_func(g_free),
        .unlinked = g_array_new(false, false, sizeof(int)),
    };
}

void edit_end(struct edit *edit)
{
    struct disk *disk = edit->run->cache->disk;
    disk_unlock_tree(disk);
    tree_delete(disk, edit->doomed);
    for (guint i = 0; i < edit->unlinked->len; i++)
        close(g_array_index(edit->unlinked, int, i));
    g_ptr_array_unref(edit->doomed);
    g_array_unref(edit->unlinked);
}

void edit_tell(struct edit *edit, const char *path, const char *to)
{
    struct disk *disk = edit->run->cache->disk;
    if (!edit->requested && !edit->told && disk->observer)
        disk->observer(disk->observer_context, path, false, to);
}

int edit_make(struct edit *edit, const struct peer_file *file)
{
    struct cache_call call = edit->call;
    call.uid = file->uid;
    call.gid = file->gid;
    int tree_fd = call.cache->disk->tree_fd;
    int rc = call_check_name(file->path);
    if (rc == 0)
        rc = or_errno(file->target ? symlinkat(file->target, tree_fd, file->path)
                                   : mkdirat(tree_fd, file->path, file->mode & ALLPERMS));
    if (rc < 0)
        return rc;
    call_created(&call, file->path);
    if (file->target)
        links_note(call.cache, file->path);
    return 0;
}

static struct peer_file *model_directory(const struct edit *edit, const char *path,
                                         const GPtrArray *parents)
{
    FOR_EACH (struct peer_file, parent, parents)
        if (S_ISDIR(parent->mode) && g_str_equal(parent->path, path))
            return peer_file_ref(parent);
    struct peer_file *plain = peer_file_new(path);
    plain->mode = S_IFDIR | DIRECTORY_MODE;
    plain->uid = edit->call.uid;
    plain->gid = edit->call.gid;
    return plain;
}

int edit_make_parents(struct edit *edit, const char *path, const GPtrArray *parents)
{
    g_autofree char *parent = path_parent(path);
    struct stat attributes;
    int rc = describe_stat(edit->run, parent, &attributes);
    if (rc == 0 && S_ISDIR(attributes.st_mode))
        return 0;
    if (rc == 0)
        rc = edit->run->rank == 0 ? -ENOTDIR : edit_unlink(edit, parent, 0);
    else if (rc == -ENOENT && *parent)
        rc = edit_make_parents(edit, parent, parents);
    g_autoptr(peer_file) model = model_directory(edit, parent, parents);
    return rc < 0 ? rc : edit_make(edit, model);
}

int edit_put(struct edit *edit, const char *name, const char *path)
{
    int rc = call_check_name(path);
    if (rc == 0)
        rc = tree_replace_file(edit->run->cache->disk, name, path);
    if (rc == 0)
        call_wrote(&edit->call, path);
    return rc;
}

static void forget_written(struct shared_run *run, const char *path)
{
    LOCK_SCOPE(&run->lock);
    path_tree_remove(run->written, path);
}

int edit_unlink(struct edit *edit, const char *path, int flags)
{
    struct stat attributes;
    int rc = describe_stat(edit->run, path, &attributes);
    int fd = rc == 0 && attributes.st_size >= LARGE_FILE
                 ? file_open_beneath(edit->run->cache->disk->tree_fd, path, O_PATH, 0)
                 : -1;
    if (fd >= 0)
        g_array_append_val(edit->unlinked, fd);
    if (rc < 0 || (rc = local_remove(&edit->call, path, flags)) < 0)
        return rc;
    forget_written(edit->run, path);
    edit_tell(edit, path, NULL);
    return 0;
}

/* Whether a change must leave the path alone, because its origin could not know of this version. */
static bool spare(struct edit *edit, const char *path)
{
    const struct peer_change *change = edit->change;
    bool meant =
        edit->requested || (change && change->type != PEER_SUPERSEDE &&
                            change->owner == edit->run->rank && g_str_equal(change->path, path));
    LOCK_SCOPE(&edit->run->lock);
    struct written *written = meant ? NULL : g_tree_lookup(edit->run->written, path);
    if (written)
        written->spared_at = MAX(written->spared_at, edit->number);
    return written != NULL;
}

static int remove_tree(struct edit *edit, const char *path)
{
    struct stat attributes;
    int rc = describe_stat(edit->run, path, &attributes);
    if (rc < 0 || spare(edit, path))
        return rc == -ENOENT ? 0 : rc;
    if (!S_ISDIR(attributes.st_mode))
        return edit_unlink(edit, path, 0);
    g_autoptr(GPtrArray) names = NULL;
    rc = file_list(edit->run->cache->disk->tree_fd, path, &names);
    for (guint i = 0; rc == 0 && i < names->len; i++) {
        g_autofree char *child = path_join(path, names->pdata[i]);
        rc = remove_tree(edit, child);
    }
    rc = rc < 0 ? rc : edit_unlink(edit, path, AT_REMOVEDIR);
    return rc == -ENOTEMPTY ? 0 : rc;
}

int edit_purge(struct edit *edit, const char *path)
{
    struct stat attributes;
    int rc = describe_stat(edit->run, path, &attributes);
    if (rc < 0)
        return rc == -ENOENT ? 0 : rc;
    if ((rc = copies_discard(edit, path)) == 0)
        rc = remove_tree(edit, path);
    /* What is left of a save may now be a copy. */
    return rc < 0 ? rc : copies_discard(edit, path);
}

/* Locked. */
static struct unit *find_loose(struct cache *cache, const char *path)
{
    g_autofree char *directory = path_parent(path);
    return unit_find(cache, directory, path_name(path), KIND_LOOSE);
}

/* Whether the save that has this path has committed under its present name. */
static bool is_in_place(struct cache *cache, const char *path)
{
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = members_owner(cache, path);
    return unit && (unit_current(unit) || (unit_is_whole(unit) && !unit_is_part(unit)));
}

int edit_yield(struct edit *edit, const char *path)
{
    struct shared_run *run = edit->run;
    struct cache *cache = run->cache;
    g_autoptr(peer_file) file = NULL;
    int rc = describe_file(run, path, false, &file);
    if (rc < 0 || (file->archived && is_in_place(cache, path)) || spare(edit, path))
        return rc == -ENOENT ? 0 : rc;
    if (S_ISDIR(file->mode))
        return run->rank == 0 ? -EISDIR : edit_purge(edit, path);
    rc = edit_unlink(edit, path, 0);
    if (rc < 0)
        return rc;
    {
        LOCK_SCOPE(&cache->lock);
        struct unit *unit = find_loose(cache, path);
        if (unit && unit->members->len == 0) {
            unit->superseded = true;
            unit->task.upload_cancelled = unit->task.busy;
            run_note_superseded(run, path);
        }
    }
    return run->rank == 0 ? 0 : copies_discard(edit, path);
}

void edit_retire_superseded(struct edit *edit, const char *path)
{
    struct shared_run *run = edit->run;
    LOCK_SCOPE(&run->cache->lock);
    LOCK_SCOPE(&run->lock);
    FOR_EACH_WITHIN (at, run->superseded, path) {
        struct unit *unit = find_loose(run->cache, g_tree_node_key(at));
        if (unit && unit->superseded) {
            unit->superseded = false;
            g_hash_table_add(run->cache->units_to_schedule, unit);
            state_wake_scheduler(run->cache);
        }
    }
    path_tree_remove(run->superseded, path);
}

/* What was spared at `to` gives way to a file, and is merged with a directory. */
static int move(struct edit *edit, const char *from, const char *to)
{
    int rc = local_move(&edit->call, from, to, 0);
    if (rc == -EISDIR || rc == -ENOTDIR) {
        forget_written(edit->run, to);
        if ((rc = remove_tree(edit, to)) == 0)
            rc = local_move(&edit->call, from, to, 0);
    }
    if (rc != -ENOTEMPTY && rc != -EEXIST)
        return rc;
    g_autoptr(GPtrArray) names = NULL;
    rc = file_list(edit->run->cache->disk->tree_fd, from, &names);
    for (guint i = 0; rc == 0 && i < names->len; i++) {
        g_autofree char *source = path_join(from, names->pdata[i]);
        g_autofree char *target = path_join(to, names->pdata[i]);
        rc = move(edit, source, target);
    }
    return rc < 0 ? rc : local_remove(&edit->call, from, AT_REMOVEDIR);
}

/* Clears the target. Returns 1 if this node has nothing to move there. */
static int prepare_rename(struct edit *edit, const struct peer_change *change)
{
    struct shared_run *run = edit->run;
    g_autoptr(GPtrArray) parents =
        peer_files_from_json(change->parents, run->path, run->roster->nodes);
    struct stat attributes;
    if (!parents || path_overlaps(change->path, change->to))
        return -EBADMSG;
    int rc = describe_stat(run, change->path, &attributes);
    if (rc == 0 && (rc = copies_discard(edit, change->path)) == 0 &&
        (rc = copies_strip(edit, change->path)) == 0)
        rc = describe_stat(run, change->path, &attributes);
    /* A file that has yet to be reported is not the one that was renamed. */
    if (rc == -ENOENT || (rc == 0 && !S_ISDIR(attributes.st_mode) && spare(edit, change->path)))
        return edit_yield(edit, change->to) ?: 1;
    if (rc == 0 && S_ISDIR(attributes.st_mode))
        rc = edit_purge(edit, change->to);
    return rc ?: edit_make_parents(edit, change->to, parents);
}

static bool has_begun(struct shared_run *run, const struct peer_change *change)
{
    LOCK_SCOPE(&run->lock);
    return g_strcmp0(json_get_text(run->log.unfinished, "id"), change->id.text) == 0;
}

/* The log tells a second try not to clear the target, which may by then hold what was moved. */
static int follow_rename(struct edit *edit, const struct peer_change *change)
{
    struct shared_run *run = edit->run;
    struct stat attributes;
    int rc;
    if (!has_begun(run, change)) {
        if ((rc = prepare_rename(edit, change)) != 0)
            return MIN(rc, 0);
        json_auto_t *json = peer_change_to_json(change);
        LOCK_SCOPE(&run->lock);
        change_log_begin(&run->log, json);
    }
    if (describe_stat(run, change->path, &attributes) != -ENOENT &&
        (rc = move(edit, change->path, change->to)) < 0)
        return rc;
    run_note_moved(run, change->path, change->to);
    run_note_if_pointer(run, change->to);
    return copies_discard(edit, change->path);
}

int edit_set_attributes(struct cache_call *call, const struct peer_change *change)
{
    const char *path = change->path;
    int rc = 0;
    if (change->uid != PEER_UNCHANGED || change->gid != PEER_UNCHANGED)
        rc = local_chown(call, path, change->uid == PEER_UNCHANGED ? (uid_t)-1 : (uid_t)change->uid,
                         change->gid == PEER_UNCHANGED ? (gid_t)-1 : (gid_t)change->gid);
    if (rc == 0 && change->mode != PEER_UNCHANGED)
        rc = local_chmod(call, path, (mode_t)change->mode);
    if (rc == 0 && change->mtime != PEER_UNCHANGED)
        rc = local_utimens(call, path,
                           (struct timespec[]){{0, UTIME_OMIT}, clock_to_timespec(change->mtime)});
    if (rc < 0 || !change->xattr)
        return rc;
    g_autoptr(GBytes) value = json_to_bytes(change->value);
    return value ? local_setxattr(call, path, change->xattr, g_bytes_get_data(value, NULL),
                                  g_bytes_get_size(value), 0)
                 : local_removexattr(call, path, change->xattr);
}

static int follow_attributes(struct edit *edit, const struct peer_change *change)
{
    struct shared_run *run = edit->run;
    g_autoptr(peer_file) file = NULL;
    if (describe_file(run, change->path, false, &file) < 0)
        return 0;
    if (S_ISDIR(file->mode)) {
        LOCK_SCOPE(&run->cache->lock);
        const struct unit *unit = members_owner(run->cache, change->path);
        if (unit && unit_is_save(unit) && unit_is_whole(unit) && !unit_is_part(unit))
            return 0;
    } else if (file->archived || !describe_is_own(run, file)) {
        return 0;
    }
    struct peer_change allowed = peer_change_restrict(change, file);
    /* A daemon without root cannot make every change, and must not stall on one. */
    return edit_set_attributes(&edit->call, &allowed) == -EIO ? -EIO : 0;
}

int edit_follow(struct edit *edit, const struct peer_change *change)
{
    edit->requested = change->origin == edit->run->rank;
    edit->change = change;
    if (change->type <= PEER_RENAME)
        edit_retire_superseded(edit, change->path);
    switch (change->type) {
    case PEER_UNLINK:
    case PEER_RMDIR:
        edit_tell(edit, change->path, NULL);
        return edit_purge(edit, change->path);
    case PEER_RENAME:
        edit_tell(edit, change->path, change->to);
        /* The kernel must keep the names that have just moved. */
        edit->told = true;
        return follow_rename(edit, change);
    case PEER_SUPERSEDE:
        return edit->requested ? 0 : edit_yield(edit, change->path);
    default:
        return follow_attributes(edit, change);
    }
}
