/* Rank 0's answers to requests that change names. */
#include <stdio.h>

#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/path.h"
#include "cache/disk/tree.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/peers/commits.h"
#include "cache/peers/coordinator.h"
#include "cache/peers/describe.h"
#include "cache/peers/remote.h"
#include "cache/vfs/call.h"
#include "cache/vfs/local.h"
#include "formats/pointer.h"
#include "peer/registry.h"

typedef int editor(struct edit *edit, struct question *question, void *argument);

static int edit_tree(struct question *question, editor *run_editor, void *argument)
{
    struct cache_call call;
    int rc;
    do {
        EDIT_SCOPE(edit, question->run);
        rc = edit.run->coordinator->registry ? run_editor(&edit, question, argument) : -EIO;
        call = edit.call;
    } while (cache_should_retry(&call, &rc));
    return rc;
}

static GTree *registry_of(const struct edit *edit)
{
    return edit->run->coordinator->registry;
}

static int find(struct edit *edit, const char *path, struct peer_file **file)
{
    return coordinator_find(edit->run, &edit->call, path, false, file);
}

static int check_parent(struct edit *edit, const char *path)
{
    g_autofree char *parent = path_parent(path);
    struct stat attributes;
    int rc = describe_stat(edit->run, parent, &attributes);
    return rc < 0 ? rc : S_ISDIR(attributes.st_mode) ? call_check_name(path) : -ENOTDIR;
}

static int make(struct edit *edit, struct question *question, void *argument)
{
    const struct peer_file *wanted = argument;
    g_autoptr(peer_file) file = NULL;
    int rc = find(edit, wanted->path, &file);
    /* The reply to the first try may have been lost. */
    if (rc == 0 && !(json_is_true(json_object_get(question->request, "again")) &&
                     (file->mode & S_IFMT) == (wanted->mode & S_IFMT) &&
                     g_strcmp0(file->target, wanted->target) == 0))
        return -EEXIST;
    if (question->rank == 0)
        edit->call.thread = (pid_t)json_get_count(question->request, "thread");
    if (rc == -ENOENT && (rc = check_parent(edit, wanted->path)) == 0 &&
        (rc = edit_make(edit, wanted)) == 0)
        rc = describe_file(edit->run, wanted->path, false, &file);
    if (rc == 0)
        json_object_set_new(question->reply, "file", peer_file_to_json(file));
    return rc;
}

int answer_make(struct question *question)
{
    const struct shared_run *run = question->run;
    g_autoptr(peer_file) file = peer_file_from_json(json_object_get(question->request, "file"),
                                                    run->path, run->roster->nodes);
    return file && !S_ISREG(file->mode) ? edit_tree(question, make, file) : -EPROTO;
}

/* A pointer is archived with the checkpoint that it names, which only rank 0 can change. So rank 0
 * takes it into its own tree, whoever wrote it. */
static int take_if_pointer(struct edit *edit, const struct peer_file *file)
{
    struct cache *cache = edit->run->cache;
    if (!file->text || !pointer_has_name(path_name(file->path)) ||
        run_has_written(edit->run, file->path))
        return 0;
    struct entry entry = {.mode = file->mode & ALLPERMS,
                          .uid = file->uid,
                          .gid = file->gid,
                          .mtime = file->mtime,
                          .xattrs = file->xattrs,
                          .text = file->text};
    struct token name = token_new();
    g_ptr_array_add(edit->doomed, g_strdup(name.text));
    int rc = tree_make_file(cache->disk, name.text, &entry);
    if (rc >= 0) {
        int stamped = mark_write_stamp(rc, file->stamp);
        close(rc);
        rc = stamped < 0 ? stamped : edit_put(edit, name.text, file->path);
    }
    if (rc < 0)
        return rc;
    links_note(cache, file->path);
    registry_remove(registry_of(edit), file->path);
    return 0;
}

static int unlink_if_there(struct edit *edit, const char *path)
{
    int rc = edit_unlink(edit, path, 0);
    return rc == -ENOENT ? 0 : rc;
}

static int check_empty(struct edit *edit, const char *path)
{
    return registry_has_below(registry_of(edit), path) ? -ENOTEMPTY
                                                       : call_need_filled(&edit->call, path);
}

/* An older version that the registry hides must not be committed under the new name. */
static int remove_hidden(struct edit *edit, const char *path)
{
    g_autoptr(GPtrArray) items = registry_select(registry_of(edit), path);
    int rc = 0;
    FOR_EACH (struct registry_item, item, items)
        if (rc == 0 && !run_has_written(edit->run, item->file->path) &&
            !(item->file->archived && describe_has_committed(edit->run, item->file)))
            rc = unlink_if_there(edit, item->file->path);
    return rc;
}

static int check_target(struct edit *edit, const struct peer_change *change, bool directory)
{
    g_autoptr(peer_file) target = NULL;
    int rc = find(edit, change->to, &target);
    if (rc < 0)
        return rc == -ENOENT ? check_parent(edit, change->to) : rc;
    if (change->no_replace)
        return -EEXIST;
    if (directory != S_ISDIR(target->mode))
        return directory ? -ENOTDIR : -EISDIR;
    return directory ? check_empty(edit, change->to) : 0;
}

static int rename_entry(struct edit *edit, const struct peer_change *change,
                        const struct peer_file *source)
{
    const char *from = change->path;
    int rc = path_overlaps(from, change->to) ? -EINVAL
                                             : check_target(edit, change, S_ISDIR(source->mode));
    if (rc < 0)
        return rc;
    edit->told = true;
    if (source->owner > 0) {
        if ((rc = edit_yield(edit, change->to)) == 0 && !run_has_written(edit->run, from))
            rc = unlink_if_there(edit, from);
    } else if ((rc = remove_hidden(edit, from)) == 0 &&
               (rc = local_rename(&edit->call, from, change->to, 0)) == 0) {
        run_note_moved(edit->run, from, change->to);
    }
    if (rc < 0)
        return rc;
    if (registry_find(registry_of(edit), change->to))
        run_note_superseded(edit->run, change->to);
    path_tree_remove(registry_of(edit), change->to);
    registry_move(registry_of(edit), from, change->to);
    remote_note_renamed(edit->run, from, change->to);
    edit->told = false;
    edit_tell(edit, from, change->to);
    g_autoptr(GPtrArray) moved = registry_select(registry_of(edit), change->to);
    if (source->owner > 0)
        (void)take_if_pointer(edit, ((struct registry_item *)moved->pdata[0])->file);
    return 0;
}

static int set_attributes(struct edit *edit, const struct peer_change *change,
                          const struct peer_file *file)
{
    struct peer_change allowed = peer_change_restrict(change, file);
    if (file->owner == 0)
        return edit_set_attributes(&edit->call, &allowed);
    int rc = change->xattr ? xattr_check_settable(file->path, change->xattr) : 0;
    g_autoptr(peer_file) changed = peer_file_copy(file, file->path);
    if (change->mode != PEER_UNCHANGED)
        changed->mode = S_IFREG | (mode_t)allowed.mode;
    changed->uid = change->uid == PEER_UNCHANGED ? file->uid : (uid_t)change->uid;
    changed->gid = change->gid == PEER_UNCHANGED ? file->gid : (gid_t)change->gid;
    changed->mtime = change->mtime == PEER_UNCHANGED ? file->mtime : change->mtime;
    changed->xattrs = changed->xattrs ? changed->xattrs : json_object();
    if (change->xattr && change->value)
        json_object_set_new(changed->xattrs, change->xattr, json_deep_copy(change->value));
    else if (change->xattr && json_object_del(changed->xattrs, change->xattr) < 0 && rc == 0)
        rc = -ENODATA;
    if (rc == 0)
        registry_put(registry_of(edit), changed, 0);
    return rc;
}

static int make_change(struct edit *edit, const struct peer_change *change,
                       const struct peer_file *file)
{
    int rc;
    switch (change->type) {
    case PEER_UNLINK:
        rc = S_ISDIR(file->mode) ? -EISDIR : unlink_if_there(edit, change->path);
        if (rc == 0) {
            registry_remove(registry_of(edit), change->path);
            edit_tell(edit, change->path, NULL);
        }
        return rc;
    case PEER_RMDIR:
        rc = S_ISDIR(file->mode) ? check_empty(edit, change->path) : -ENOTDIR;
        return rc < 0 ? rc : edit_unlink(edit, change->path, AT_REMOVEDIR);
    case PEER_RENAME:
        return rename_entry(edit, change, file);
    case PEER_SET_ATTRIBUTES:
        return set_attributes(edit, change, file);
    default:
        return -EPROTO;
    }
}

static void log_intent(struct shared_run *run, const json_t *json)
{
    LOCK_SCOPE(&run->lock);
    change_log_intend(&run->log, json);
}

static void log_outcome(struct shared_run *run, json_t *json, bool made)
{
    LOCK_SCOPE(&run->lock);
    change_log_finish(&run->log, json, made);
    run->coordinator->changed_at = clock_steady();
}

/* With the run's lock. The changes that the node had not made when it asked, the newest first. */
#define FOR_EACH_UNSEEN(at, question)                                                            \
    for (const GList *(at) = (question)->run->log.changes.tail, *at##_end = find_seen(question); \
         (at) != at##_end; (at) = (at)->prev)

static const GList *find_seen(const struct question *question)
{
    const GList *at = question->run->log.changes.tail;
    for (int64_t number = question->run->log.position; at && number > question->position; number--)
        at = at->prev;
    return at;
}

static bool was_made(const struct question *question, const struct token *id)
{
    LOCK_SCOPE(&question->run->lock);
    FOR_EACH_UNSEEN (at, question)
        if (g_str_equal(json_string_value(json_object_get(at->data, "id")), id->text))
            return true;
    return false;
}

/* No other node has a version of rank 0's uncommitted file, unless it is a pointer or took the
 * place of one. */
static bool concerns_others(struct edit *edit, const struct peer_change *change,
                            const struct peer_file *file)
{
    LOCK_SCOPE(&edit->run->lock);
    return g_tree_lookup_node(edit->run->superseded, change->path) || change->origin > 0 ||
           file->owner > 0 || file->archived || !file->stamp ||
           pointer_has_name(path_name(change->path)) ||
           (change->to && (registry_find(registry_of(edit), change->to) ||
                           pointer_has_name(path_name(change->to))));
}

static int change(struct edit *edit, struct question *question, void *argument)
{
    struct peer_change *wanted = argument;
    if (was_made(question, &wanted->id))
        return 0;
    wanted->round = (struct token){""};
    wanted->absorbed = commits_absorb(edit, wanted->path, &wanted->round);
    g_autoptr(peer_file) file = NULL;
    int rc = find(edit, wanted->path, &file);
    if (!question->sure && (rc == -ENOENT || wanted->type == PEER_RMDIR)) {
        json_object_set_new(question->reply, "unsure", json_true());
        return -EIO;
    }
    if (rc < 0)
        return rc;
    wanted->owner = file->owner;
    edit->requested = wanted->origin == 0;
    if (question->rank == 0)
        edit->call.thread = (pid_t)json_get_count(question->request, "thread");
    if (!concerns_others(edit, wanted, file))
        return make_change(edit, wanted, file);
    json_auto_t *json = peer_change_to_json(wanted);
    log_intent(edit->run, json);
    rc = make_change(edit, wanted, file);
    log_outcome(edit->run, json, rc == 0);
    if (rc == 0 && wanted->type <= PEER_RENAME)
        edit_retire_superseded(edit, wanted->path);
    return rc;
}

int answer_change(struct question *question)
{
    const struct shared_run *run = question->run;
    struct peer_change wanted;
    if (!peer_change_from_json(json_object_get(question->request, "change"), run->path, &wanted) ||
        wanted.origin != question->rank || cache_is_view(wanted.path))
        return -EPROTO;
    g_autoptr(GPtrArray) parents =
        peer_files_from_json(wanted.parents, run->path, run->roster->nodes);
    return (parents != NULL) == (wanted.to != NULL) ? edit_tree(question, change, &wanted)
                                                    : -EPROTO;
}

/* If its file is not there, the last daemon had made the change, or the file is another node's. */
void coordinator_redo(struct shared_run *run, json_t *json)
{
    EDIT_SCOPE(edit, run);
    struct peer_change unfinished;
    g_autoptr(peer_file) file = NULL;
    if (!peer_change_from_json(json, run->path, &unfinished))
        return;
    log_intent(run, json);
    int rc = unfinished.type == PEER_SUPERSEDE ? -ENOENT : find(&edit, unfinished.path, &file);
    if (rc == 0)
        rc = make_change(&edit, &unfinished, file);
    log_outcome(run, json, rc == 0 || rc == -ENOENT);
    g_free(edit.call.prepare_path);
}

struct report {
    const char *path;
    GPtrArray *files;
    int64_t pass;
    bool late;  /* no call is waiting for it, so its files may be older than others' versions */
    bool whole; /* the pass has now listed all of the node's files at and below `path` */
    json_t *lost;
};

static int64_t written_at(const struct peer_file *file)
{
    return file->stamp ? file->stamp : file->mtime;
}

static void supersede(struct edit *edit, const struct peer_file *file)
{
    struct peer_change change = peer_change_new(PEER_SUPERSEDE, file->owner, file->path);
    json_auto_t *json = peer_change_to_json(&change);
    run_note_superseded(edit->run, file->path);
    log_intent(edit->run, json);
    log_outcome(edit->run, json, true);
}

/* Whether the path is in a save of which the tree has only rank 0's own part. */
static bool awaits_union(struct shared_run *run, const char *path)
{
    struct stat attributes;
    LOCK_SCOPE(&run->cache->lock);
    const struct unit *unit = members_owner(run->cache, path);
    return unit && unit_is_part(unit) && describe_stat(run, path, &attributes) == -ENOENT;
}

/* Returns 1 if the node is to remove its version. */
static int take_report(struct edit *edit, const struct report *report, struct peer_file *file)
{
    GTree *registry = registry_of(edit);
    const struct peer_file *listed = registry_find(registry, file->path);
    bool was_listed = listed && listed->owner == file->owner;
    if (file->archived || (was_listed && report->late)) {
        if (was_listed || (!listed && awaits_union(edit->run, file->path)))
            registry_put(registry, file, report->pass);
        return 0;
    }
    g_autoptr(peer_file) rival = NULL;
    int rc = edit_make_parents(edit, file->path, report->files);
    if (rc == 0 && (rc = call_check_name(file->path)) == 0 &&
        (rc = find(edit, file->path, &rival)) == -ENOENT)
        rc = 0;
    if (rc < 0)
        return rc == -ENOTDIR ? 1 : rc;
    if (!S_ISREG(file->mode))
        return (rc = rival ? 0 : edit_make(edit, file)) < 0 ? rc : file->target != NULL;
    if (rival && report->late && rival->size == file->size && rival->mtime == file->mtime &&
        rival->owner == 0)
        return pointer_has_name(path_name(file->path));
    if (rival && (S_ISDIR(rival->mode) || (report->late && written_at(rival) > written_at(file))))
        return 1;

    if (listed && !was_listed)
        supersede(edit, file);
    registry_remove(registry, file->path);
    if (file->owner == 0)
        return 0;
    registry_put(registry, file, report->pass);
    /* If this fails, the registry's version is still the one that is seen. */
    if (take_if_pointer(edit, file) < 0 || registry_find(registry, file->path))
        (void)edit_yield(edit, file->path);
    return 0;
}

/* A framework would try to resume from the empty directory of a save that has been dropped. */
static bool remove_if_bare(struct edit *edit, const char *path)
{
    g_autoptr(GPtrArray) names = NULL;
    if (registry_has_below(registry_of(edit), path) ||
        file_list(edit->run->cache->disk->tree_fd, path, &names) < 0)
        return false;
    FOR_EACH (char, name, names) {
        g_autofree char *child = path_join(path, name);
        if (!remove_if_bare(edit, child))
            return false;
    }
    return edit_unlink(edit, path, AT_REMOVEDIR) == 0;
}

static void withdraw_unlisted(struct edit *edit, unsigned rank, const struct report *report)
{
    g_autoptr(GPtrArray) items = registry_select(registry_of(edit), report->path);
    bool any = false;
    FOR_EACH (struct registry_item, item, items)
        if (item->file->owner == rank && item->pass != report->pass) {
            registry_remove(registry_of(edit), item->file->path);
            any |= !item->file->archived;
        }
    if (any && report->files->len == 0 && !g_str_equal(report->path, edit->run->path))
        (void)remove_if_bare(edit, report->path);
}

static bool is_outdated(const struct question *question, const struct report *report)
{
    LOCK_SCOPE(&question->run->lock);
    FOR_EACH_UNSEEN (at, question) {
        struct peer_change change;
        if (peer_change_from_json(at->data, question->run->path, &change) &&
            (peer_change_moves(&change, report->path) ||
             (report->late && path_within(change.path, report->path))))
            return true;
    }
    return question->position < change_log_trimmed(&question->run->log);
}

static int take_reports(struct edit *edit, struct question *question, void *argument)
{
    const struct report *report = argument;
    if (is_outdated(question, report))
        return -EAGAIN;
    FOR_EACH (struct peer_file, file, report->files) {
        /* The directories above the path come along only to give their attributes. */
        bool wanted = !S_ISDIR(file->mode) || g_str_equal(file->path, report->path);
        int rc =
            wanted && !(S_ISDIR(file->mode) && report->whole) ? take_report(edit, report, file) : 0;
        if (rc < 0)
            return rc;
        if (rc > 0)
            json_array_append_new(report->lost, json_string(file->path));
    }
    if (report->whole)
        withdraw_unlisted(edit, question->rank, report);
    json_object_set(question->reply, "lost", report->lost);
    json_object_set_new(question->reply, "at", json_integer(run_position(edit->run)));
    return 0;
}

int answer_report(struct question *question)
{
    const struct shared_run *run = question->run;
    const json_t *request = question->request;
    g_autoptr(GPtrArray) files =
        peer_files_from_json(json_object_get(request, "files"), run->path, run->roster->nodes);
    json_auto_t *lost = json_array();
    struct report report = {peer_path(request, "path", run->path),
                            files,
                            json_get_count(request, "pass"),
                            json_is_true(json_object_get(request, "late")),
                            json_is_true(json_object_get(request, "whole")),
                            lost};
    if (!report.path || !files)
        return -EPROTO;
    FOR_EACH (struct peer_file, file, files)
        if (file->owner != question->rank || !path_overlaps(file->path, report.path))
            return -EPROTO;
    return edit_tree(question, take_reports, &report);
}
