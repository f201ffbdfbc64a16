#include "cache/peers/run.h"

#include "base/path.h"
#include "cache/peers/replication.h"
#include "formats/pointer.h"

/* What is forgotten is asked again. */
#define MAX_KNOWN 50000

static void known_free(void *item)
{
    g_autofree struct known *known = item;
    peer_file_unref(known->file);
}

struct shared_run *run_new(struct cache *cache, const struct membership *membership)
{
    struct shared_run *run = g_atomic_rc_box_new(struct shared_run);
    *run = (struct shared_run){
        .cache = cache,
        .path = g_strdup(membership->run),
        .job = membership->job,
        .roster = roster_ref(membership->roster),
        .rank = membership->rank,
        .client = peer_client_new(membership->roster),
        .log.fd = -1,
        .known = path_tree_new(known_free),
        .written = path_tree_new(g_free),
        .replaced = path_tree_new(NULL),
        .superseded = path_tree_new(NULL),
        .awaited = g_hash_table_new(g_str_hash, g_str_equal),
        .remotes = g_hash_table_new(g_str_hash, g_str_equal),
    };
    pthread_mutex_init(&run->reporting, NULL);
    pthread_mutex_init(&run->lock, NULL);
    clock_condition_init(&run->wake);
    run->replication = replication_new(run, membership);
    return run;
}

struct shared_run *run_ref(struct shared_run *run)
{
    return g_atomic_rc_box_acquire(run);
}

static void run_clear(void *item)
{
    struct shared_run *run = item;
    g_free(run->contact.trouble);
    g_hash_table_unref(run->awaited);
    g_hash_table_unref(run->remotes);
    g_tree_unref(run->superseded);
    g_tree_unref(run->replaced);
    g_tree_unref(run->written);
    g_tree_unref(run->known);
    change_log_close(&run->log);
    replication_free(run->replication);
    g_free(run->coordinator);
    peer_client_free(run->client);
    roster_unref(run->roster);
    g_free(run->path);
}

void run_unref(struct shared_run *run)
{
    if (run)
        box_release(run, run_clear);
}

struct shared_run *run_find(struct cache *cache, const char *path)
{
    struct shared_runs *runs = cache->shared_runs;
    if (runs->count == 0 || cache_is_view(path))
        return NULL;
    LOCK_SCOPE(&runs->lock);
    FOR_EACH (struct shared_run, run, runs->all)
        if (path_within(path, run->path))
            return run_ref(run);
    return NULL;
}

GPtrArray *run_select(struct cache *cache, const char *path)
{
    GPtrArray *selected = g_ptr_array_new_with_free_func((GDestroyNotify)run_unref);
    LOCK_SCOPE(&cache->shared_runs->lock);
    FOR_EACH (struct shared_run, run, cache->shared_runs->all)
        if (path_within(run->path, path))
            g_ptr_array_add(selected, run_ref(run));
    return selected;
}

static bool is_stopping(void *run)
{
    return ((struct shared_run *)run)->stopping;
}

struct cache_call run_call(struct shared_run *run)
{
    const struct disk *disk = run->cache->disk;
    return (struct cache_call){.cache = run->cache,
                               .uid = disk->uid,
                               .gid = disk->gid,
                               .interrupted = is_stopping,
                               .context = run};
}

int64_t run_position(struct shared_run *run)
{
    LOCK_SCOPE(&run->lock);
    return run->log.position;
}

void run_learn(struct shared_run *run, const char *path, const struct known *known)
{
    LOCK_SCOPE(&run->lock);
    const struct known *earlier = g_tree_lookup(run->known, path);
    if (earlier && earlier->asked_at > known->asked_at)
        return;
    if (g_tree_nnodes(run->known) >= MAX_KNOWN)
        path_tree_remove(run->known, "");
    if (known->file)
        peer_file_ref(known->file);
    g_tree_replace(run->known, g_strdup(path), g_memdup2(known, sizeof *known));
}

bool run_recall(struct shared_run *run, const char *path, struct known *known)
{
    LOCK_SCOPE(&run->lock);
    const struct known *found = g_tree_lookup(run->known, path);
    *known = found ? *found : (struct known){0};
    if (known->file)
        peer_file_ref(known->file);
    return found != NULL;
}

GPtrArray *run_recall_parents(struct shared_run *run, const char *path)
{
    GPtrArray *parents = peer_file_array_new();
    LOCK_SCOPE(&run->lock);
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        g_autofree char *parent = g_strndup(path, (size_t)(slash - path));
        const struct known *known = g_tree_lookup(run->known, parent);
        if (known && known->file && S_ISDIR(known->file->mode))
            g_ptr_array_add(parents, peer_file_ref(known->file));
    }
    return parents;
}

void run_note_written(struct shared_run *run, const char *path, bool open)
{
    g_autoptr(peer_file) own = peer_file_new(path);
    own->owner = run->rank;
    run_learn(run, path, &(struct known){own, 0, clock_steady(), -1});
    LOCK_SCOPE(&run->lock);
    struct written written = {open, ++run->serial, 0};
    g_tree_replace(run->written, g_strdup(path), g_memdup2(&written, sizeof written));
}

bool run_has_written(struct shared_run *run, const char *path)
{
    LOCK_SCOPE(&run->lock);
    return g_tree_lookup(run->written, path) != NULL;
}

void run_note_moved(struct shared_run *run, const char *from, const char *to)
{
    g_autoptr(GPtrArray) moved = g_ptr_array_new();
    LOCK_SCOPE(&run->lock);
    FOR_EACH_WITHIN (at, run->written, from)
        g_ptr_array_add(moved, g_tree_node_key(at));
    FOR_EACH (char, path, moved) {
        void *written = g_tree_lookup(run->written, path);
        g_tree_steal(run->written, path);
        g_tree_replace(run->written, g_strconcat(to, path + strlen(from), NULL), written);
        g_free(path);
    }
}

void run_note_if_pointer(struct shared_run *run, const char *path)
{
    if (pointer_has_name(path_name(path)))
        (void)run_note_replaced(run->cache, path);
}

void run_note_superseded(struct shared_run *run, const char *path)
{
    LOCK_SCOPE(&run->lock);
    g_tree_replace(run->superseded, g_strdup(path), NULL);
}

bool run_note_replaced(void *cache, const char *path)
{
    g_autoptr(shared_run) run = run_find(cache, path);
    if (!run || run->rank == 0)
        return run != NULL;
    LOCK_SCOPE(&run->lock);
    g_tree_replace(run->replaced, g_strdup(path), NULL);
    return true;
}

void run_look_at_board(struct shared_run *run)
{
    LOCK_SCOPE(&run->cache->lock);
    struct membership *membership = membership_sharing(run->cache, run->path);
    if (membership)
        membership->wanted_at = clock_steady();
}

void run_count_commands(struct cache *cache, const char *path, int change)
{
    GPtrArray *commands = cache->shared_runs->commands;
    guint at;
    LOCK_SCOPE(&cache->shared_runs->lock);
    if (change > 0)
        g_ptr_array_add(commands, g_strdup(path));
    else if (g_ptr_array_find_with_equal_func(commands, path, g_str_equal, &at))
        g_ptr_array_remove_index_fast(commands, at);
}

bool run_has_command(struct shared_run *run)
{
    struct shared_runs *runs = run->cache->shared_runs;
    LOCK_SCOPE(&runs->lock);
    return g_ptr_array_find_with_equal_func(runs->commands, run->path, g_str_equal, NULL);
}
