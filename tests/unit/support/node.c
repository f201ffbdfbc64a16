#include "tests/unit/support/node.h"

#include <fcntl.h>
#include <signal.h>

#include "backends/archive/archive.h"
#include "base/file.h"
#include "base/path.h"
#include "base/text.h"
#include "cache/fetch/tier.h"
#include "cache/listing/lister.h"
#include "cache/mirror/scheduler.h"
#include "cache/mirror/worker.h"
#include "cache/seal/sealer.h"

#define MAX_NODES 4

static struct scene {
    char *root;
    struct memory archive;
    struct memory_view observer;
    struct node nodes[MAX_NODES];
    unsigned node_count;
    struct node *in_use;
    bool stepping;
    char *description;
} scene;

int open_view(const struct store_config *config, struct store **store,
              struct error *error) __asm__("__wrap_store_open");

int open_view(const struct store_config *config, struct store **store, struct error *error)
{
    for (unsigned i = 0; i < scene.node_count; i++)
        if (config == &scene.nodes[i].config.store) {
            *store = &scene.nodes[i].view.store;
            return 0;
        }
    return error_set(error, -ENXIO, "no node has this store");
}

/* parallel_run() then does its tasks in order, in the caller's thread, so every run of a test makes
 * the same requests in the same order. */
int refuse_thread(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                  void *argument) __asm__("__wrap_pthread_create");

int refuse_thread(pthread_t *thread G_GNUC_UNUSED, const pthread_attr_t *attributes G_GNUC_UNUSED,
                  void *(*run)(void *)G_GNUC_UNUSED, void *argument G_GNUC_UNUSED)
{
    return EAGAIN;
}

static void while_waiting(void)
{
    struct node *node = scene.in_use;
    if (!node || !node->cache)
        return;
    /* A step waits only for fetches, and must not be entered again. */
    if (scene.stepping)
        (void)fetcher_step(node->cache);
    else
        node_run(node, 0);
}

int node_setup(void **state)
{
    /* As cache_open() requires. */
    (void)signal(SIGIO, SIG_IGN);
    umask(0);
    scene = (struct scene){.root = g_dir_make_tmp("ckptfs-cache-XXXXXX", NULL)};
    assert_non_null(scene.root);
    fake_clock_reset(while_waiting);
    memory_init(&scene.archive, 1);
    memory_view_init(&scene.observer, &scene.archive, MAX_NODES);
    scene.observer.reliable = true;
    *state = node_add();
    return 0;
}

int node_teardown(void **state G_GNUC_UNUSED)
{
    for (unsigned i = 0; i < scene.node_count; i++) {
        struct node *node = &scene.nodes[i];
        if (node->cache)
            node_crash(node);
        g_free((char *)node->config.directory);
        g_free((char *)node->config.node);
    }
    g_autofree char *above = g_path_get_dirname(scene.root);
    auto_close int fd = open(above, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int rc = file_remove_tree(fd, path_name(scene.root));
    memory_clear(&scene.archive);
    g_free(scene.root);
    g_free(scene.description);
    return rc;
}

struct node *node_add(void)
{
    assert_true(scene.node_count < MAX_NODES);
    unsigned number = scene.node_count++;
    struct node *node = &scene.nodes[number];
    char *name = g_strdup_printf("node%u", number);
    node->config = (struct cache_config){
        .directory = path_join(scene.root, name),
        .mountpoint = scene.root,
        .node = name,
        .store = {.location = "memory", .timeout = 10 * SECOND},
        .rules = {.keep = 2, .mirror_every = 1, .when_full = WHEN_FULL_FAIL, .trash = TRASH_TIME},
        .settle = SETTLE,
    };
    memory_view_init(&node->view, &scene.archive, number);
    node_open(node);
    return node;
}

void node_open(struct node *node)
{
    struct error error = {""};
    assert_null(node->cache);
    scene.in_use = node;
    node->room_at = 0;
    node->view.store.on_fault = NULL;
    if (cache_open(&node->config, &node->cache, &error) < 0)
        fail_msg("cannot open the cache: %s", error.message);
}

void node_close(struct node *node)
{
    struct error error = {""};
    if (cache_close(g_steal_pointer(&node->cache), &error) < 0)
        fail_msg("cannot close the cache: %s", error.message);
}

void node_crash(struct node *node)
{
    cache_abandon(g_steal_pointer(&node->cache));
}

void node_cut_power(struct node *node)
{
    node_crash(node);
    g_autofree char *path = path_join(node->config.directory, "cache.json");
    json_auto_t *json = json_load_file(path, 0, NULL);
    assert_non_null(json_object_get(json, "running_since_boot"));
    json_object_set_new(json, "running_since_boot", json_string("an earlier boot"));
    assert_int_equal(json_dump_file(json, path, 0), 0);
}

void node_lose(struct node *node, const char *name)
{
    assert_null(node->cache);
    auto_close int fd = open(node->config.directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    assert_int_equal(faccessat(fd, name, F_OK, 0), 0);
    assert_int_equal(file_remove_tree(fd, name), 0);
}

void node_disconnect(struct node *node, unsigned requests)
{
    node->view.cut_off_after = node->view.store.requests + requests;
}

void node_reconnect(struct node *node)
{
    node->view.cut_off_after = UINT64_MAX;
}

struct cache *node_use(struct node *node)
{
    assert_non_null(node->cache);
    scene.in_use = node;
    return node->cache;
}

static struct cache *begin_step(struct node *node)
{
    scene.stepping = true;
    return node_use(node);
}

static void end_step(struct cache *cache)
{
    scene.stepping = false;
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct unit, unit, cache->units)
        unit_check(cache, unit);
}

void node_seal(struct node *node)
{
    struct cache *cache = begin_step(node);
    sealer_pass(cache);
    end_step(cache);
}

void node_schedule(struct node *node)
{
    struct cache *cache = begin_step(node);
    (void)scheduler_pass(cache, &node->room_at);
    end_step(cache);
}

bool node_work(struct node *node)
{
    struct cache *cache = begin_step(node);
    bool worked = worker_step(cache, LANE_SMALL) || worker_step(cache, LANE_BULK) ||
                  lister_step(cache) || fetcher_step(cache);
    end_step(cache);
    return worked;
}

void node_run(struct node *node, int64_t duration)
{
    for (int64_t end = clock_steady() + duration;;) {
        node_seal(node);
        node_schedule(node);
        while (node_work(node))
            continue;
        if (clock_steady() >= end)
            return;
        fake_clock_advance(MIN(ROUND, end - clock_steady()));
    }
}

void node_list(struct node *node, const char *directory)
{
    struct cache *cache = begin_step(node);
    struct error error = {""};
    int rc = lister_fill(cache, directory, &error);
    end_step(cache);
    if (rc < 0)
        fail_msg("cannot list /%s: %s", directory, error.message);
}

static int check_deadline(void *deadline, const struct cache_progress *progress G_GNUC_UNUSED)
{
    return clock_steady() > *(int64_t *)deadline ? -ETIMEDOUT : 0;
}

int node_command(struct node *node, cache_command *command, const char *path)
{
    int64_t deadline = clock_steady() + MINUTE;
    struct cache_watch watch = {.report = check_deadline, .context = &deadline};
    json_auto_t *result = NULL;
    struct error error = {""};
    int rc = command(node_use(node), path, &watch, &result, &error);
    if (rc < 0)
        print_message("the command failed: %s\n", error.message);
    return rc;
}

struct unit *node_unit(struct node *node, const char *path)
{
    LOCK_SCOPE(&node->cache->lock);
    return g_hash_table_lookup(node->cache->members, path);
}

static const char *join(GPtrArray *words)
{
    g_ptr_array_sort(words, text_compare);
    g_ptr_array_add(words, NULL);
    g_free(scene.description);
    scene.description = g_strjoinv(" ", (char **)words->pdata);
    return scene.description;
}

static const char *state_name(struct cache *cache, const struct unit *unit)
{
    static const char *const names[TREE_STATE_COUNT] = {
        [TREE_SETTLED] = "unsealed", [TREE_CHANGED] = "changed", [TREE_OPEN] = "open",
        [TREE_BLOCKED] = "blocked",  [TREE_TORN] = "torn",       [TREE_ORPHAN] = "orphan",
    };
    if (!unit_is_whole(unit))
        return unit->aside ? "aside" : names[unit->state.tree];
    return unit_in_conflict(unit) ? "conflict" : tier_name(tier_of_unit(cache, unit));
}

const char *node_saves(struct node *node, const char *directory)
{
    struct cache *cache = node->cache;
    g_autoptr(GPtrArray) words = g_ptr_array_new_with_free_func(g_free);
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct unit, unit, cache->units) {
        if (!unit_is_save(unit) || !g_str_equal(unit->directory, directory) ||
            (unit->members->len == 0 && !unit->aside))
            continue;
        g_autofree char *path = unit_path(cache, unit);
        g_ptr_array_add(words, g_strconcat(path_name(path), ":", state_name(cache, unit), NULL));
    }
    return join(words);
}

const char *archive_saves(const char *directory)
{
    static const char *const suffixes[] = {
        [MANIFEST_INTENT] = ":intent",     [MANIFEST_CURRENT] = "",
        [MANIFEST_REPLACED] = ":replaced", [MANIFEST_TRASH] = ":trash",
        [MANIFEST_CONFLICT] = ":conflict",
    };
    g_autoptr(GPtrArray) words = g_ptr_array_new_with_free_func(g_free);
    struct listing listing;
    struct error error = {""};
    assert_int_equal(archive_list(&scene.observer.store, directory, NULL, &listing, &error), 0);
    FOR_EACH (struct record, record, listing.records)
        FOR_EACH (struct manifest, manifest, record->manifests)
            if (manifest->kind == KIND_CHECKPOINT || manifest->kind == KIND_UNNUMBERED)
                g_ptr_array_add(words, g_strconcat(record->name, suffixes[manifest->state], NULL));
    listing_clear(&listing);
    return join(words);
}

unsigned archive_count(const char *prefix)
{
    return memory_count(&scene.archive, prefix);
}

void archive_lose(const char *key)
{
    assert_true(g_tree_remove(scene.archive.objects, key));
}
