/* A report lists the node's files at and below one path, and so also withdraws those that it no
 * longer has. The same message therefore serves for a file that was closed, a save that was dropped
 * or committed, and the whole run after a restart. */
#include "cache/peers/report.h"

#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/path.h"
#include "cache/disk/writeback.h"
#include "cache/peers/contact.h"
#include "cache/peers/describe.h"
#include "cache/peers/edit.h"

#define TICK (20 * MILLISECOND)
#define FILES_PER_MESSAGE 256

struct report {
    struct shared_run *run;
    char *path;
    uint64_t serial; /* of its struct written, or 0 if ckptfs itself changed the path */
    bool late;
    int64_t position;
    GPtrArray *files;   /* regular files and symlinks, or the one directory that was made */
    GPtrArray *parents; /* the directories above them */
};

static void report_clear(struct report *report)
{
    g_free(report->path);
    g_ptr_array_unref(report->files);
    g_ptr_array_unref(report->parents);
}

/* Takes the first path that is closed and no newer than `serial`, or failing that and with
 * `replaced`, one that ckptfs changed. */
static bool choose(struct report *report, uint64_t serial, bool replaced)
{
    struct shared_run *run = report->run;
    LOCK_SCOPE(&run->lock);
    report->position = run->log.position;
    report->late = run->contact.behind;
    FOR_EACH_WITHIN (at, run->written, "") {
        const struct written *written = g_tree_node_value(at);
        if (!written->open && written->serial <= serial) {
            report->path = g_strdup(g_tree_node_key(at));
            report->serial = written->serial;
            return true;
        }
    }
    GTreeNode *first = replaced ? g_tree_node_first(run->replaced) : NULL;
    if (first) {
        report->path = g_strdup(g_tree_node_key(first));
        report->late = true;
        path_tree_remove(run->replaced, report->path);
    } else if (replaced) {
        run->contact.behind = false;
    }
    return first != NULL;
}

static int add_parents(struct report *report, const char *path)
{
    g_autofree char *parent = path_parent(path);
    struct peer_file *directory = NULL;
    if (strlen(parent) <= strlen(report->run->path))
        return 0;
    int rc = describe_file(report->run, parent, false, &directory);
    if (rc == 0)
        g_ptr_array_add(report->parents, directory);
    return rc < 0 ? rc : add_parents(report, parent);
}

static int gather(struct report *report, const char *path)
{
    struct shared_run *run = report->run;
    g_autoptr(peer_file) file = NULL;
    int rc = describe_file(run, path, run->rank > 0, &file);
    if (rc < 0)
        return rc == -ENOENT ? 0 : rc;
    if (report->serial || (S_ISREG(file->mode) && describe_is_own(run, file))) {
        g_ptr_array_add(report->files, g_steal_pointer(&file));
        return 0;
    }
    if (!S_ISDIR(file->mode))
        return 0;
    guint before = report->files->len;
    g_autoptr(GPtrArray) names = NULL;
    rc = file_list(run->cache->disk->tree_fd, path, &names);
    for (guint i = 0; rc == 0 && i < names->len; i++) {
        g_autofree char *child = path_join(path, names->pdata[i]);
        rc = gather(report, child);
    }
    if (report->files->len > before && !g_str_equal(path, run->path))
        g_ptr_array_add(report->parents, g_steal_pointer(&file));
    return rc;
}

/* The files from `first` on that fit in one message, and the directories above them. */
static json_t *pack_files(const struct report *report, guint first)
{
    g_autoptr(GPtrArray) chosen = g_ptr_array_new();
    guint end = MIN(first + FILES_PER_MESSAGE, report->files->len);
    FOR_EACH (struct peer_file, parent, report->parents)
        for (guint i = first; i < end && chosen->len < PEER_MAX_ITEMS - FILES_PER_MESSAGE; i++)
            if (path_within(((struct peer_file *)report->files->pdata[i])->path, parent->path)) {
                g_ptr_array_add(chosen, parent);
                break;
            }
    for (guint i = first; i < end; i++)
        g_ptr_array_add(chosen, report->files->pdata[i]);
    return peer_files_to_json(chosen);
}

/* Returns the path if a change that came after the report was not made, because the report had
 * yet to be acknowledged. The caller frees it. */
static char *forget_written(const struct report *report, int64_t reported_at)
{
    struct shared_run *run = report->run;
    LOCK_SCOPE(&run->lock);
    FOR_EACH_WITHIN (at, run->written, "") {
        const struct written *written = g_tree_node_value(at);
        if (written->serial != report->serial)
            continue;
        char *spared = written->spared_at > reported_at ? g_strdup(g_tree_node_key(at)) : NULL;
        g_tree_remove(run->written, g_tree_node_key(at));
        return spared;
    }
    return NULL;
}

static void conclude(const struct report *report, const json_t *reply)
{
    struct shared_run *run = report->run;
    g_autofree char *spared = forget_written(report, json_get_count(reply, "at"));
    const json_t *lost = json_object_get(reply, "lost");
    if (!spared && json_array_size(lost) == 0)
        return;
    EDIT_SCOPE(edit, run);
    if (spared)
        (void)edit_yield(&edit, spared);
    FOR_EACH (struct peer_file, file, report->files)
        for (size_t i = 0; i < json_array_size(lost); i++)
            if (g_strcmp0(json_string_value(json_array_get(lost, i)), file->path) == 0 &&
                !writeback_has_writer(run->cache->disk, file->inode) &&
                edit_yield(&edit, file->path) == 0 && report->serial && !file->target)
                log_warning("another node wrote %s later, and its version stands", file->path);
}

static int send_report(const struct report *report)
{
    struct shared_run *run = report->run;
    const struct peer_file *first = report->files->len > 0 ? report->files->pdata[0] : NULL;
    bool is_directory = first && S_ISDIR(first->mode);
    int64_t pass = clock_wall();
    int rc = 0;
    for (guint at = 0; rc == 0 && (at == 0 || at < report->files->len); at += FILES_PER_MESSAGE) {
        json_auto_t *reply = NULL;
        bool whole = !is_directory && at + FILES_PER_MESSAGE >= report->files->len;
        rc = contact_ask(run,
                         json_pack("{ss ss so sI sI sb sb}", "verb", "report", "path", report->path,
                                   "files", pack_files(report, at), "pass", (json_int_t)pass,
                                   "position", (json_int_t)report->position, "late", report->late,
                                   "whole", whole),
                         &reply, NULL);
        if (rc == 0)
            conclude(report, reply);
    }
    return rc;
}

/* Returns 1 if there was nothing to report. */
static int report_next(struct shared_run *run, uint64_t serial, bool replaced)
{
    __attribute__((cleanup(report_clear))) struct report report = {
        .run = run, .files = peer_file_array_new(), .parents = peer_file_array_new()};
    LOCK_SCOPE(&run->reporting);
    int rc;
    {
        SHARED_SCOPE(run->cache->disk);
        if (!choose(&report, serial, replaced))
            return 1;
        if ((rc = gather(&report, report.path)) == 0 && report.files->len > 0)
            rc = add_parents(&report, report.path);
    }
    if (rc < 0)
        state_report(run->cache, "cannot tell the peers of %s: %s", report.path, g_strerror(-rc));
    else
        rc = send_report(&report);
    if (rc < 0 && !report.serial)
        run_note_replaced(run->cache, report.path);
    return rc;
}

static int report_all(struct shared_run *run, uint64_t serial, bool replaced)
{
    int rc;
    while ((rc = report_next(run, serial, replaced)) == 0)
        continue;
    return MIN(rc, 0);
}

bool report_now(struct shared_run *run)
{
    uint64_t serial;
    {
        LOCK_SCOPE(&run->lock);
        serial = run->serial;
    }
    struct attempts attempts = {0};
    int rc = 0;
    while (contact_should_try(run, &attempts, &rc))
        rc = report_all(run, serial, false);
    if (rc < 0)
        contact_fall_behind(run);
    return rc == 0;
}

static uint64_t count_answers(struct shared_run *run, bool *busy)
{
    LOCK_SCOPE(&run->cache->lock);
    const struct membership *membership = membership_sharing(run->cache, run->path);
    *busy = membership && membership_is_busy(run->cache, membership);
    return membership ? membership->answers : 0;
}

void *report_run(void *context)
{
    struct shared_run *run = context;
    uint64_t told = 0;
    for (int rc = 0; !run->stopping;) {
        struct contact contact;
        {
            LOCK_SCOPE(&run->lock);
            if (!run->stopping)
                clock_wait(&run->wake, &run->lock, rc < 0 && rc != -EAGAIN ? LISTEN_TIME : TICK);
            contact = run->contact;
        }
        if (!run->admitted || contact.lost_at)
            continue;
        rc = report_all(run, UINT64_MAX, true);
        bool busy;
        uint64_t answers = count_answers(run, &busy);
        json_auto_t *reply = NULL;
        /* After falling behind, this renews the lease at once. */
        if (rc == 0 && (answers != told || contact.behind || (contact.busy && !busy)) &&
            contact_ask(run, json_pack("{ss sb}", "verb", "sync", "answered", answers != told),
                        &reply, NULL) == 0)
            told = answers;
    }
    return NULL;
}
