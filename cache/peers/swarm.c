#include "cache/peers/swarm.h"

#include "backends/archive/blocks.h"
#include "base/crc32c.h"
#include "base/file.h"
#include "base/json.h"
#include "base/path.h"
#include "cache/fetch/fetch.h"
#include "cache/peers/held_stream.h"
#include "cache/peers/run.h"

/* This many blocks in a row have one home, so that a reader needs few connections. */
#define HOME_SPAN 16
#define HOME_PATIENCE (2 * SECOND)
/* A node that is still fetching a block says so after this long, and is asked again. */
#define BLOCK_WAIT SECOND
#define SHUN_TIME (10 * SECOND)
/* A home forgets a block after between one and two of these. */
#define MEMORY_TIME (10 * MINUTE)
#define MEMORY_BLOCKS 200000

struct swarm {
    /* Fixed. */
    struct cache *cache;
    char *path;
    char *id;
    struct roster *roster;
    struct peer_client *client;
    int listener;
    struct peer_server *server;

    pthread_mutex_t lock;  /* guards the rest */
    GHashTable *askers[2]; /* block to an array of ranks: of this period, and of the last */
    int64_t period_began;
    int64_t *shunned_until; /* by rank */
};

static GHashTable *askers_new(void)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, g_free, (GDestroyNotify)g_array_unref);
}

static void swarm_clear(void *item)
{
    struct swarm *swarm = item;
    peer_client_free(swarm->client);
    roster_unref(swarm->roster);
    g_hash_table_unref(swarm->askers[0]);
    g_hash_table_unref(swarm->askers[1]);
    g_free(swarm->shunned_until);
    g_free(swarm->path);
    g_free(swarm->id);
}

static void swarm_unref(struct swarm *swarm)
{
    box_release(swarm, swarm_clear);
}
typedef struct swarm peer_swarm;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(peer_swarm, swarm_unref)

static json_t *serve_reader(void *swarm, unsigned rank, json_t *request, struct peer_stream *stream)
{
    return swarm_serve(swarm, rank, request, stream);
}

int swarm_join(struct cache *cache, const char *path, const char *id, struct roster *roster,
               int listener, struct swarm **joined, struct error *error)
{
    struct swarm *swarm = *joined = g_atomic_rc_box_new(struct swarm);
    *swarm = (struct swarm){cache,
                            g_strdup(path),
                            g_strdup(id),
                            roster_ref(roster),
                            peer_client_new(roster),
                            listener,
                            .askers = {askers_new(), askers_new()},
                            .period_began = clock_steady(),
                            .shunned_until = g_new0(int64_t, roster->nodes)};
    pthread_mutex_init(&swarm->lock, NULL);
    int rc = listener < 0
                 ? 0
                 : peer_server_start(listener, roster, serve_reader, swarm, &swarm->server, error);
    LOCK_SCOPE(&cache->shared_runs->lock);
    g_ptr_array_add(cache->shared_runs->swarms, swarm);
    return rc;
}

static void stop(struct swarm *swarm)
{
    peer_client_cancel(swarm->client);
    peer_server_stop(swarm->server);
    scope_close(&swarm->listener);
    swarm_unref(swarm);
}

void swarm_leave(struct swarm *swarm)
{
    {
        LOCK_SCOPE(&swarm->cache->shared_runs->lock);
        g_ptr_array_remove(swarm->cache->shared_runs->swarms, swarm);
    }
    stop(swarm);
}

void swarm_leave_readers(struct cache *cache, const char *path)
{
    g_autoptr(GPtrArray) leaving = g_ptr_array_new_with_free_func((GDestroyNotify)stop);
    GPtrArray *swarms = cache->shared_runs->swarms;
    LOCK_SCOPE(&cache->shared_runs->lock);
    for (guint i = swarms->len; i-- > 0;) {
        const struct swarm *swarm = swarms->pdata[i];
        if (swarm->listener >= 0 && path_within(swarm->path, path))
            g_ptr_array_add(leaving, g_ptr_array_steal_index(swarms, i));
    }
}

/* With the lock of the shared runs. Borrowed, or NULL. */
static struct swarm *look_up(struct cache *cache, const char *directory)
{
    FOR_EACH (struct swarm, swarm, cache->shared_runs->swarms)
        if (path_within(directory, swarm->path))
            return swarm;
    return NULL;
}

/* A reference, or NULL. */
static struct swarm *find(struct cache *cache, const char *directory)
{
    LOCK_SCOPE(&cache->shared_runs->lock);
    struct swarm *swarm = look_up(cache, directory);
    return swarm ? g_atomic_rc_box_acquire(swarm) : NULL;
}

bool swarm_covers(struct cache *cache, const char *directory)
{
    LOCK_SCOPE(&cache->shared_runs->lock);
    return look_up(cache, directory) != NULL;
}

/* The home's answer: the rank to read from, or `rank` itself for the archive. The askers form a
 * binary tree, so that no node sends a block more than twice. */
static unsigned assign_source(struct swarm *swarm, unsigned rank, const struct token *id,
                              uint64_t block)
{
    g_autofree char *key = g_strdup_printf("%s %" G_GUINT64_FORMAT, id->text, block);
    LOCK_SCOPE(&swarm->lock);
    if (clock_steady() - swarm->period_began > MEMORY_TIME ||
        g_hash_table_size(swarm->askers[0]) > MEMORY_BLOCKS) {
        g_hash_table_unref(swarm->askers[1]);
        swarm->askers[1] = swarm->askers[0];
        swarm->askers[0] = askers_new();
        swarm->period_began = clock_steady();
    }
    GArray *askers = g_hash_table_lookup(swarm->askers[0], key);
    askers = askers ? askers : g_hash_table_lookup(swarm->askers[1], key);
    if (!askers)
        g_hash_table_insert(swarm->askers[0], g_steal_pointer(&key),
                            askers = g_array_new(false, false, sizeof(unsigned)));
    guint at = 0;
    while (at < askers->len && g_array_index(askers, unsigned, at) != rank)
        at++;
    if (at == askers->len)
        g_array_append_val(askers, rank);
    return g_array_index(askers, unsigned, at > 0 ? (at - 1) / 2 : 0);
}

/* Locked. The content under which this node has the archived file, and its entry; or NULL. */
static const struct entry *find_entry(struct swarm *swarm, const json_t *request,
                                      const struct token *id)
{
    const char *directory = json_string_value(json_object_get(request, "directory"));
    const char *name = json_string_value(json_object_get(request, "name"));
    if (!directory || !name || !path_within(directory, swarm->path))
        return NULL;
    const struct unit *units[] = {unit_find(swarm->cache, directory, name, KIND_CHECKPOINT),
                                  unit_find(swarm->cache, directory, name, KIND_LOOSE)};
    for (size_t i = 0; i < G_N_ELEMENTS(units); i++)
        if (units[i] && units[i]->record)
            FOR_EACH (struct manifest, manifest, units[i]->record->manifests)
                FOR_EACH (struct entry, entry, manifest->entries)
                    if (entry->content.text[0] && token_equal(&entry->id, id))
                        return entry;
    return NULL;
}

static int serve_block(struct swarm *swarm, const json_t *request, const struct token *id,
                       uint64_t block, struct peer_stream *stream)
{
    struct cache *cache = swarm->cache;
    struct token content;
    uint64_t offset, length;
    {
        LOCK_SCOPE(&cache->lock);
        const struct entry *entry = find_entry(swarm, request, id);
        if (!entry || block >= blocks_count(entry) || entry->block_size > PEER_MAX_READ)
            return -ENOENT;
        content = entry->content;
        offset = block * entry->block_size;
        length = blocks_length(entry, block);
    }
    struct stub *stub = NULL;
    int rc = fetch_open_content(cache, &content, &stub);
    if (stub)
        rc = fetch_await_running(cache, stub, block, BLOCK_WAIT);
    if (rc == 0)
        rc = held_stream_open(cache, &content, offset, length, stream);
    fetch_close(cache, stub);
    return rc;
}

json_t *swarm_serve(struct swarm *swarm, unsigned rank, json_t *request, struct peer_stream *stream)
{
    const char *verb = json_string_value(json_object_get(request, "verb"));
    uint64_t block = (uint64_t)json_get_count(request, "block");
    struct token id;
    int rc = g_strcmp0(verb, "ping") == 0 ? 0 : -EPROTO;
    bool sound = token_parse(json_string_value(json_object_get(request, "id")), &id);
    if (sound && g_strcmp0(verb, "home") == 0)
        return json_pack("{si}", "source", (int)assign_source(swarm, rank, &id, block));
    if (sound && g_strcmp0(verb, "block") == 0 &&
        (rc = serve_block(swarm, request, &id, block, stream)) == 0)
        return NULL;
    return json_pack("{si}", "error", -rc);
}

/* A node that failed is left alone for a while, so that each block does not wait for it. */
static int send_to(struct swarm *swarm, const struct peer_exchange *exchange, json_t **reply)
{
    {
        LOCK_SCOPE(&swarm->lock);
        if (clock_steady() < swarm->shunned_until[exchange->rank])
            return PEER_UNREACHABLE;
    }
    int rc = peer_client_send(swarm->client, exchange, reply, &(struct error){""});
    LOCK_SCOPE(&swarm->lock);
    if (rc == PEER_UNREACHABLE)
        swarm->shunned_until[exchange->rank] = clock_steady() + SHUN_TIME;
    return rc;
}

static unsigned ask_home(struct swarm *swarm, const struct entry *entry, uint64_t block)
{
    const struct roster *roster = swarm->roster;
    unsigned home = (unsigned)((g_str_hash(entry->id.text) + block / HOME_SPAN) % roster->nodes);
    if (home == roster->rank)
        return assign_source(swarm, home, &entry->id, block);
    json_auto_t *request =
        json_pack("{ss ss sI}", "verb", "home", "id", entry->id.text, "block", (json_int_t)block);
    json_auto_t *reply = NULL;
    (void)send_to(swarm, &(struct peer_exchange){home, request, .patience = HOME_PATIENCE}, &reply);
    int64_t source = json_get_count(reply, "source");
    return json_object_get(reply, "source") && source < roster->nodes ? (unsigned)source
                                                                      : roster->rank;
}

struct incoming {
    struct cache *cache;
    const struct download *request;
    uint64_t offset;
    uint32_t crc;
};

static int write_piece(void *context, size_t offset, const char *data, size_t length)
{
    struct incoming *block = context;
    block->crc = crc32c_extend(offset ? block->crc : 0, data, length);
    block->cache->swarm_bytes += length;
    LOCK_SCOPE(block->request->writing);
    return file_write_exactly(block->request->fd, data, length, block->offset + offset);
}

bool swarm_fetch(struct cache *cache, const char *directory, const char *name,
                 const struct entry *entry, const struct download *request)
{
    g_autoptr(peer_swarm) swarm =
        entry->crcs && entry->size >= SMALL_FILE ? find(cache, directory) : NULL;
    unsigned source = swarm ? ask_home(swarm, entry, request->block) : 0;
    if (!swarm || source == swarm->roster->rank)
        return false;
    json_auto_t *question =
        json_pack("{ss ss ss ss sI}", "verb", "block", "directory", directory, "name", name, "id",
                  entry->id.text, "block", (json_int_t)request->block);
    struct incoming block = {cache, request, request->block * entry->block_size, 0};
    struct peer_exchange exchange = {source,      question, BLOCK_WAIT + HOME_PATIENCE,
                                     write_piece, &block,   blocks_length(entry, request->block)};
    for (int64_t until = clock_steady() + cache->config->store.timeout / 3;
         clock_steady() < until && !cache->cancelled;) {
        json_auto_t *refusal = NULL;
        if (send_to(swarm, &exchange, &refusal) < 0 ||
            (refusal && json_get_count(refusal, "error") != EAGAIN))
            return false;
        if (!refusal)
            return block.crc == blocks_crc(entry, request->block);
    }
    return false;
}

int swarm_check_contact(struct cache *cache, const char *path, struct error *error)
{
    g_autoptr(peer_swarm) swarm = find(cache, path);
    if (!swarm)
        return error_set(error, -ECONNABORTED, "the job ended as it began");
    json_auto_t *ping = json_pack("{ss}", "verb", "ping");
    json_auto_t *reply = NULL;
    unsigned next = (swarm->roster->rank + 1) % swarm->roster->nodes;
    return peer_client_send(swarm->client,
                            &(struct peer_exchange){next, ping, .patience = HOME_PATIENCE}, &reply,
                            error) == 0;
}

void swarm_describe_readers(struct cache *cache, const char *path, json_t *jobs)
{
    LOCK_SCOPE(&cache->shared_runs->lock);
    FOR_EACH (struct swarm, swarm, cache->shared_runs->swarms) {
        const struct roster *roster = swarm->roster;
        if (swarm->listener >= 0 && path_overlaps(swarm->path, path))
            json_array_append_new(
                jobs, json_pack("{ss ss si si s[] s{ss sn} sb}", "run", swarm->path, "job",
                                swarm->id, "rank", (int)roster->rank, "nodes", (int)roster->nodes,
                                "waiting", "peers", "address", roster->peers[roster->rank].address,
                                "trouble", "reads_only", true));
    }
}
