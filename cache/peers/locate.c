#include "cache/peers/locate.h"

#include <dirent.h>

#include "base/json.h"
#include "base/path.h"
#include "base/process.h"
#include "cache/model/members.h"
#include "cache/peers/contact.h"
#include "cache/peers/describe.h"
#include "cache/vfs/call.h"
#include "cache/vfs/local.h"
#include "cache/vfs/view.h"

#define INODE_BITS 48

ino_t locate_inode(unsigned rank, uint64_t inode)
{
    return UINT64_C(1) << 62 | (uint64_t)rank << INODE_BITS |
           (inode & ((UINT64_C(1) << INODE_BITS) - 1));
}

void locate_learn(struct shared_run *run, const char *path, json_t *reply, int64_t asked_at)
{
    g_autoptr(peer_file) file =
        peer_file_from_json(json_object_get(reply, "file"), run->path, run->roster->nodes);
    bool absent = json_get_count(reply, "error") == ENOENT && !json_object_get(reply, "unsure");
    struct known known = {file && g_str_equal(file->path, path) ? file : NULL,
                          absent ? -ENOENT : -EIO, asked_at, json_get_count(reply, "position")};
    run_learn(run, path, &known);
}

/* Without rank 0, a node goes by its own tree and by the directories that it has seen. */
static void guess(struct shared_run *run, const char *path, int64_t asked_at)
{
    struct known known;
    (void)run_recall(run, path, &known);
    g_autoptr(peer_file) earlier = known.file;
    g_autoptr(peer_file) own = NULL;
    SHARED_SCOPE(run->cache->disk);
    if (describe_file(run, path, false, &own) < 0 && earlier && S_ISDIR(earlier->mode))
        own = g_steal_pointer(&earlier);
    run_learn(run, path, &(struct known){own, -EIO, asked_at, run_position(run)});
}

static int look(struct cache_call *call, const char *path)
{
    g_autoptr(shared_run) run = run_find(call->cache, path);
    if (!run)
        return 0;
    json_auto_t *request = json_pack("{ss ss}", "verb", "look", "path", path);
    json_auto_t *reply = NULL;
    int64_t asked_at = clock_steady();
    int rc = contact_insist(run, request, &reply);
    if (rc == PEER_UNREACHABLE)
        guess(run, path, asked_at);
    else if (rc == 0 || rc == -ENOENT)
        locate_learn(run, path, reply, asked_at);
    return rc == PEER_UNREACHABLE || rc == -ENOENT ? 0 : rc;
}

static int ask(struct cache_call *call, const char *path)
{
    call->asked_at = clock_steady();
    return call_defer(call, look, path);
}

/* The kernel looks a name up before it creates it, so creating needs the answer "absent" even when
 * that is not certain. */
static int locate_absent(struct cache_call *call, const char *path, int failure)
{
    struct stat attributes;
    if (call_sees_dropped(call, path, &attributes))
        return LOCATE_DROPPED;
    return failure == -ENOENT || process_may_be_creating(call->thread) ? -ENOENT : -EIO;
}

/* After a crash, a save's stubs cannot be read until its directory has been listed. */
static bool is_orphaned(struct cache *cache, const char *path)
{
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = members_owner(cache, path);
    return unit && unit_is_orphan(unit);
}

int locate(struct shared_run *run, struct cache_call *call, const char *path,
           struct peer_file **remote)
{
    if (g_str_equal(path, run->path))
        return 0;
    call->fleeting = true;
    int rc = call_check_name(path);
    struct stat attributes;
    if (rc < 0)
        return rc == -ENAMETOOLONG ? rc : -ENOENT;
    if (run_has_written(run, path) && describe_stat(run, path, &attributes) == 0)
        return 0;

    struct known known;
    bool recalled = run_recall(run, path, &known);
    g_autoptr(peer_file) file = known.file;
    if (!recalled || known.asked_at < call->asked_at ||
        (!call->asked_at && (call->current || !file)))
        return ask(call, path);
    if (!file)
        return locate_absent(call, path, known.failure);
    if (file->owner == run->rank) {
        /* It may have been superseded since rank 0 answered. */
        rc = describe_stat(run, path, &attributes);
        bool outdated = !call->asked_at || (run->rank > 0 && known.position < run_position(run));
        return rc != -ENOENT ? rc : outdated ? ask(call, path) : locate_absent(call, path, rc);
    }
    if (!file->archived || !describe_has_committed(run, file) || is_orphaned(run->cache, path))
        *remote = g_steal_pointer(&file);
    return 0;
}

/* A committed save that has not been touched here can be listed without the other nodes. */
static int list_alone(struct cache_call *call, const char *path)
{
    struct cache *cache = call->cache;
    SHARED_SCOPE(cache->disk);
    {
        LOCK_SCOPE(&cache->lock);
        const struct unit *unit = members_owner(cache, path);
        if (!unit || !unit_is_save(unit) || !unit_is_whole(unit) || !unit_data_is_archived(unit))
            return -EIO;
    }
    return open_as_owner(cache->disk->tree_fd, path, O_RDONLY | O_DIRECTORY);
}

/* The names in `path` that have yet to be reported. */
static GHashTable *find_written(struct shared_run *run, const char *path)
{
    GHashTable *names = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    LOCK_SCOPE(&run->lock);
    FOR_EACH_WITHIN (at, run->written, path) {
        const char *below = (char *)g_tree_node_key(at) + strlen(path);
        below += *below == '/';
        if (*below && !strchr(below, '/'))
            g_hash_table_add(names, g_strdup(below));
    }
    return names;
}

int locate_list(struct cache_call *call, const char *path)
{
    g_autoptr(shared_run) run = run_find(call->cache, path);
    if (!run)
        return -ESTALE;
    g_autoptr(GHashTable) written = find_written(run, path);
    json_auto_t *request = json_pack("{ss ss}", "verb", "list", "path", path);
    json_auto_t *reply = NULL;
    int rc = contact_insist(run, request, &reply);
    if (rc == PEER_UNREACHABLE || json_object_get(reply, "unsure"))
        return list_alone(call, path);
    if (rc < 0)
        return rc;

    g_autoptr(GByteArray) entries = g_byte_array_new();
    view_add_entry(entries, ".", 1, S_IFDIR);
    view_add_entry(entries, "..", 1, S_IFDIR);
    const json_t *names = json_object_get(reply, "names");
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name;
        int type;
        json_int_t inode;
        if (json_unpack(json_array_get(names, i), "[siI]", &name, &type, &inode) < 0 ||
            !path_is_plain(name) || strchr(name, '/'))
            return -EIO;
        if (!g_hash_table_contains(written, name))
            view_add_entry(entries, name, locate_inode(0, (uint64_t)inode),
                           DTTOIF((unsigned)type) & S_IFMT);
    }
    SHARED_SCOPE(call->cache->disk);
    FOR_EACH_VALUE (char, name, written) {
        g_autofree char *child = path_join(path, name);
        struct stat attributes;
        if (describe_stat(run, child, &attributes) == 0)
            view_add_entry(entries, name, attributes.st_ino, attributes.st_mode);
    }
    return json_is_array(names) ? view_open_entries(entries) : -EIO;
}
