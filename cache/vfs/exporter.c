#include "cache/vfs/exporter.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "base/json.h"
#include "base/log.h"
#include "base/path.h"
#include "base/process.h"
#include "formats/export/serve.h"

#define MEMORY_SIZE (SERVE_CHANNELS * SERVE_BYTES)
#define POLL (100 * MILLISECOND)
#define PLANNING_TIME (30 * MINUTE)
/* A loader looks for many names before it gives up. */
#define FAILURE_TIME (2 * SECOND)
/* Past the first, one that is idle makes way, and past the second any that has no open file. */
#define USUAL_EXPORTERS 4
#define MAX_EXPORTERS 64
/* In a run that keeps changing, a plan lasts at least this long, or no call would ever end. */
#define LEAST_LIFE SECOND
#define PLANNING 1

struct exporters {
    pthread_mutex_t lock;
    GHashTable *by_key; /* holds a reference */
};

enum channel_state {
    CHANNEL_FREE,
    CHANNEL_BUSY,
    CHANNEL_OWED, /* free once the reply to an interrupted read has come */
};

struct exporter {
    /* Fixed, the last three once it has its plan. */
    struct cache *cache;
    char *key;
    char *checkpoint;
    uint64_t version;
    int64_t beside;
    int sockets[SERVE_CHANNELS];
    char *memory;
    json_t *description;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_int state; /* PLANNING, 0 or an errno */
    _Atomic int64_t planned_at, used_at;
    atomic_uint open_files;
    enum channel_state channels[SERVE_CHANNELS];
    GHashTable *placeholders; /* by name: a descriptor, plus one */
};

struct exported {
    struct exporter *exporter;
    const char *name; /* in its description */
    uint32_t index;
    uint64_t size;
    uint64_t rewrites; /* the cache's count, from before it was opened */
    int placeholder;   /* the exporter's */
};

static void close_placeholder(void *fd)
{
    close(GPOINTER_TO_INT(fd) - 1);
}

/* The child ends when its sockets close. */
static void exporter_clear(void *box)
{
    struct exporter *exporter = box;
    for (int i = 0; i < SERVE_CHANNELS; i++)
        scope_close(&exporter->sockets[i]);
    if (exporter->memory)
        munmap(exporter->memory, MEMORY_SIZE);
    g_hash_table_unref(exporter->placeholders);
    json_decref(exporter->description);
    g_free(exporter->key);
    g_free(exporter->checkpoint);
}

void exporter_unref(struct exporter *exporter)
{
    g_atomic_rc_box_release_full(exporter, exporter_clear);
}

struct exporters *exporters_new(void)
{
    struct exporters *exporters = g_new(struct exporters, 1);
    pthread_mutex_init(&exporters->lock, NULL);
    exporters->by_key =
        g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)exporter_unref);
    return exporters;
}

void exporters_free(struct exporters *exporters)
{
    g_hash_table_unref(exporters->by_key);
    g_free(exporters);
}

/* The ids that the child must take, each followed by a space. The caller frees them. */
static char *ids_of(const struct cache_call *call)
{
    if (call->uid == call->cache->disk->uid || call->uid == 0)
        return g_strdup("");
    g_autofree char *groups = process_groups(call->thread);
    return g_strdup_printf("%u %u %s", call->uid, call->gid, groups);
}

static char *key_of(const struct cache_call *call, const struct export_order *order)
{
    g_autofree char *ids = ids_of(call);
    return g_strjoin("/", ids, order->dtype, order->checkpoint, NULL);
}

static bool has_expired(const struct exporter *exporter)
{
    int64_t idle = clock_steady() - exporter->used_at;
    return exporter->state == -ESTALE ||
           (exporter->state < 0 ? idle > FAILURE_TIME
                                : exporter->state == 0 && exporter->open_files == 0 &&
                                      idle > SERVE_IDLE_SECONDS * SECOND);
}

/* With the table's lock. */
static struct exporter *look_up(struct exporters *exporters, const char *key,
                                const struct export_order *order)
{
    struct exporter *found = g_hash_table_lookup(exporters->by_key, key);
    if (!found || found->version != order->version || has_expired(found))
        return NULL;
    bool is_outdated = found->beside != order->beside && found->state != PLANNING &&
                       clock_steady() - found->planned_at > LEAST_LIFE;
    return is_outdated ? NULL : g_atomic_rc_box_acquire(found);
}

int exporter_find(const struct cache_call *call, const struct export_order *order,
                  struct exporter **exporter)
{
    struct exporters *exporters = call->cache->exporters;
    g_autofree char *key = key_of(call, order);
    LOCK_SCOPE(&exporters->lock);
    g_autoptr(Exporter) found = look_up(exporters, key, order);
    int state = found ? found->state : PLANNING;
    if (state == 0)
        *exporter = g_steal_pointer(&found);
    return state == PLANNING ? -EAGAIN : state;
}

/* With the table's lock. */
static void make_way(struct exporters *exporters)
{
    const struct exporter *oldest;
    do {
        oldest = NULL;
        guint count = g_hash_table_size(exporters->by_key);
        FOR_EACH_VALUE (struct exporter, other, exporters->by_key) {
            bool is_spare =
                other->state != PLANNING && other->open_files == 0 &&
                (count >= MAX_EXPORTERS ||
                 (count >= USUAL_EXPORTERS && clock_steady() - other->used_at > FAILURE_TIME));
            if (has_expired(other) || (is_spare && (!oldest || other->used_at < oldest->used_at)))
                oldest = other;
        }
    } while (oldest && g_hash_table_remove(exporters->by_key, oldest->key));
}

/* Returns whether it is new, and so the caller's to start. */
static bool enter(const struct cache_call *call, const struct export_order *order,
                  struct exporter **exporter)
{
    struct exporters *exporters = call->cache->exporters;
    g_autofree char *key = key_of(call, order);
    LOCK_SCOPE(&exporters->lock);
    if ((*exporter = look_up(exporters, key, order)))
        return false;
    make_way(exporters);
    struct exporter *new = *exporter = g_atomic_rc_box_new0(struct exporter);
    new->cache = call->cache;
    new->key = g_steal_pointer(&key);
    new->checkpoint = g_strdup(order->checkpoint);
    new->version = order->version;
    new->beside = order->beside;
    new->state = PLANNING;
    new->placeholders = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, close_placeholder);
    memset(new->sockets, -1, sizeof new->sockets);
    pthread_mutex_init(&new->lock, NULL);
    clock_condition_init(&new->changed);
    g_hash_table_replace(exporters->by_key, new->key, g_atomic_rc_box_acquire(new));
    return true;
}

static void set_state(struct exporter *exporter, int state)
{
    LOCK_SCOPE(&exporter->lock);
    exporter->used_at = clock_steady();
    exporter->planned_at = clock_steady();
    exporter->state = state;
    pthread_cond_broadcast(&exporter->changed);
}

static void fail(struct exporter *exporter, int rc, const char *why)
{
    state_report(exporter->cache, "cannot show the weights of %s: %s", exporter->checkpoint, why);
    set_state(exporter, rc == -EACCES ? rc : -EIO);
}

void exporter_refuse(const struct cache_call *call, const struct export_order *order,
                     const char *why)
{
    g_autoptr(Exporter) exporter = NULL;
    if (enter(call, order, &exporter))
        fail(exporter, -EIO, why);
}

static void *reap(void *child)
{
    (void)TEMP_FAILURE_RETRY(waitpid(GPOINTER_TO_INT(child), NULL, 0));
    return NULL;
}

/* The daemon's environment has the archive's credentials. */
static char **child_environment(void)
{
    static const char *const kept[] = {"LD_LIBRARY_PATH", "G_SLICE",       "G_DEBUG",
                                       "ASAN_OPTIONS",    "UBSAN_OPTIONS", "TSAN_OPTIONS"};
    char **environment = g_new0(char *, 1);
    for (size_t i = 0; i < G_N_ELEMENTS(kept); i++)
        if (g_getenv(kept[i]))
            environment = g_environ_setenv(environment, kept[i], g_getenv(kept[i]), true);
    return environment;
}

static int run_child(const struct cache_call *call, const struct export_order *order,
                     const int *fds, struct error *error)
{
    g_autofree char *ids = g_strstrip(ids_of(call));
    g_auto(GStrv) numbers = g_strsplit(ids, " ", -1);
    g_autofree char *path =
        g_build_filename(call->cache->config->mountpoint, order->checkpoint, NULL);
    g_autoptr(GPtrArray) words = g_ptr_array_new();
    const char *fixed[] = {"/proc/self/exe", "ckptfs", SERVE_COMMAND, path, order->dtype};
    for (size_t i = 0; i < G_N_ELEMENTS(fixed); i++)
        g_ptr_array_add(words, (char *)fixed[i]);
    for (guint i = 0; i <= g_strv_length(numbers); i++)
        g_ptr_array_add(words, numbers[i]);
    int targets[SERVE_CHANNELS + 1];
    for (int i = 0; i <= SERVE_CHANNELS; i++)
        targets[i] = SERVE_FIRST_FD + i;
    g_auto(GStrv) environment = child_environment();
    g_autoptr(GError) failure = NULL;
    GPid child;
    if (!g_spawn_async_with_pipes_and_fds(
            NULL, (const char *const *)words->pdata, (const char *const *)environment,
            G_SPAWN_DO_NOT_REAP_CHILD | G_SPAWN_FILE_AND_ARGV_ZERO | G_SPAWN_STDOUT_TO_DEV_NULL,
            NULL, NULL, -1, -1, -1, fds, targets, G_N_ELEMENTS(targets), &child, NULL, NULL, NULL,
            &failure))
        return error_set(error, -ECHILD, "%s", failure->message);
    g_thread_unref(g_thread_new("ckptfs-reap", reap, GINT_TO_POINTER(child)));
    return 0;
}

static int spawn(struct exporter *exporter, const struct cache_call *call,
                 const struct export_order *order, struct error *error)
{
    g_autofree char *ids = ids_of(call);
    if (*ids && call->cache->disk->uid != 0)
        return error_set(error, -EACCES, "other users can read them only if root has mounted");
    {
        LOCK_SCOPE(&call->cache->exporters->lock);
        if (g_hash_table_size(call->cache->exporters->by_key) > MAX_EXPORTERS)
            return error_set(error, -EMFILE, "%d checkpoints are in use already", MAX_EXPORTERS);
    }
    int fds[SERVE_CHANNELS + 1];
    memset(fds, -1, sizeof fds);
    fds[0] = memfd_create("weights", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    bool made = fds[0] >= 0 && ftruncate(fds[0], MEMORY_SIZE) == 0 &&
                fcntl(fds[0], F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) == 0;
    void *memory = made ? mmap(NULL, MEMORY_SIZE, PROT_READ, MAP_SHARED, fds[0], 0) : MAP_FAILED;
    exporter->memory = (made = memory != MAP_FAILED) ? memory : NULL;
    for (int i = 0, ends[2]; made && i < SERVE_CHANNELS; i++)
        if ((made = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0)) {
            exporter->sockets[i] = ends[0];
            fds[i + 1] = ends[1];
        }
    int rc = made ? run_child(call, order, fds, error)
                  : error_system(error, -errno, "cannot start a process");
    for (size_t i = 0; i < G_N_ELEMENTS(fds); i++)
        scope_close(&fds[i]);
    return rc;
}

/* `call` may be NULL. */
static bool is_abandoned(const struct exporter *exporter, const struct cache_call *call)
{
    return exporter->cache->cancelled ||
           (call && call->interrupted && call->interrupted(call->context));
}

/* -EINTR if it has not come, and -EPIPE if the child has gone. */
static int receive(const struct exporter *exporter, int channel, const struct cache_call *call,
                   int64_t deadline, struct error *error)
{
    struct pollfd socket = {.fd = exporter->sockets[channel], .events = POLLIN};
    while (poll(&socket, 1, POLL / MILLISECOND) <= 0) {
        if (is_abandoned(exporter, call))
            return -EINTR;
        if (clock_steady() > deadline)
            return error_set(error, -ETIMEDOUT, "its plan took over half an hour");
    }
    struct serve_reply reply = {0};
    if (recv(socket.fd, &reply, sizeof reply - 1, 0) <= 0)
        return error_set(error, -EPIPE, "its process was killed, or ran out of memory or time");
    return reply.code == 0
               ? 0
               : error_set(error, reply.code == -EINTR ? -EIO : MIN(reply.code, -1), "%.*s",
                           (int)sizeof reply.error.message - 1, reply.error.message);
}

static int take_description(struct exporter *exporter, struct error *error)
{
    g_autofree char *text = g_strndup(exporter->memory, SERVE_BYTES);
    exporter->description = json_loads(text, 0, NULL);
    const char *name;
    json_t *value;
    bool sound = json_object_size(exporter_files(exporter)) > 0;
    json_object_foreach ((json_t *)exporter_files(exporter), name, value)
        sound &= path_is_plain(name) && json_integer_value(value) >= 0;
    size_t index;
    json_array_foreach (json_object_get(exporter->description, "warnings"), index, value)
        log_warning("the weights of %s: %s", exporter->checkpoint, json_string_value(value) ?: "");
    return sound ? 0 : error_set(error, -EBADMSG, "its process gave no list of files");
}

int exporter_start(struct cache_call *call, const struct export_order *order)
{
    g_autoptr(Exporter) exporter = NULL;
    struct error error;
    if (enter(call, order, &exporter)) {
        int rc = spawn(exporter, call, order, &error)
                     ?: receive(exporter, 0, call, clock_steady() + PLANNING_TIME, &error)
                     ?: take_description(exporter, &error);
        if (rc < 0 && exporter->sockets[0] >= 0)
            shutdown(exporter->sockets[0], SHUT_RDWR);
        if (rc < 0 && rc != -EINTR)
            fail(exporter, rc, error.message);
        else
            set_state(exporter, rc == 0 ? 0 : -ESTALE);
        return rc == -EINTR ? rc : 0;
    }
    LOCK_SCOPE(&exporter->lock);
    while (exporter->state == PLANNING && !is_abandoned(exporter, call))
        clock_wait(&exporter->changed, &exporter->lock, POLL);
    return exporter->state == PLANNING ? -EINTR : 0;
}

const json_t *exporter_files(const struct exporter *exporter)
{
    return json_object_get(exporter->description, "files");
}

static json_int_t described(const struct exporter *exporter, const char *field)
{
    return json_integer_value(json_object_get(exporter->description, field));
}

/* Borrowed, or an errno. */
static int placeholder_of(struct exporter *exporter, const char *name)
{
    const json_t *size = json_object_get(exporter_files(exporter), name);
    LOCK_SCOPE(&exporter->lock);
    int known = GPOINTER_TO_INT(g_hash_table_lookup(exporter->placeholders, name));
    if (!size || known)
        return size ? known - 1 : -ENOENT;
    struct timespec time = clock_to_timespec(described(exporter, "mtime"));
    auto_close int fd = memfd_create("exported", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, json_integer_value(size)) < 0 ||
        futimens(fd, (struct timespec[]){time, time}) < 0)
        return -errno;
    g_hash_table_insert(exporter->placeholders, g_strdup(name), GINT_TO_POINTER(fd + 1));
    return steal_fd(&fd);
}

int exporter_stat(struct exporter *exporter, const char *name, struct stat *attributes)
{
    int fd = placeholder_of(exporter, name);
    int rc = fd < 0 ? fd : or_errno(fstat(fd, attributes));
    if (rc < 0)
        return rc;
    attributes->st_mode = S_IFREG | (described(exporter, "mode") & 0444);
    attributes->st_uid = (uid_t)described(exporter, "uid");
    attributes->st_gid = (gid_t)described(exporter, "gid");
    attributes->st_ctim = attributes->st_mtim;
    attributes->st_nlink = 1;
    /* With fewer, cp would look for holes. */
    attributes->st_blocks = (attributes->st_size + 511) / 512;
    attributes->st_blksize = SERVE_BYTES;
    return 0;
}

static int take_channel(struct exporter *exporter, bool *owed)
{
    LOCK_SCOPE(&exporter->lock);
    for (;; pthread_cond_wait(&exporter->changed, &exporter->lock))
        for (int i = 0; i < SERVE_CHANNELS; i++)
            if (exporter->channels[i] != CHANNEL_BUSY) {
                *owed = exporter->channels[i] == CHANNEL_OWED;
                exporter->channels[i] = CHANNEL_BUSY;
                return i;
            }
}

struct delivery {
    struct cache_call *call;
    uint64_t rewrites;
    cache_sink *sink;
    void *context;
};

/* Only a read has a `delivery`, and can be interrupted. -EAGAIN if it must be repeated
 * carefully. */
static int ask(struct exporter *exporter, struct serve_request request,
               const struct delivery *delivery, struct error *error)
{
    const struct cache_call *call = delivery ? delivery->call : NULL;
    bool owed;
    int channel = take_channel(exporter, &owed);
    int rc = owed && receive(exporter, channel, call, INT64_MAX, error) == -EINTR ? -EINTR : 0;
    if (rc == 0) {
        (void)send(exporter->sockets[channel], &request, sizeof request, MSG_NOSIGNAL);
        rc = receive(exporter, channel, call, INT64_MAX, error);
    }
    if (rc == 0 && delivery && request.verb == SERVE_READ &&
        delivery->rewrites != exporter->cache->rewrites)
        rc = error_set(error, -EAGAIN, "a file is being rewritten");
    if (rc == 0 && delivery)
        delivery->sink(delivery->context, exporter->memory + (size_t)channel * SERVE_BYTES,
                       request.length);
    LOCK_SCOPE(&exporter->lock);
    exporter->channels[channel] = rc == -EINTR ? CHANNEL_OWED : CHANNEL_FREE;
    exporter->used_at = clock_steady();
    pthread_cond_broadcast(&exporter->changed);
    return rc;
}

int exported_open(struct exporter *exporter, const char *name, struct exported **file)
{
    int placeholder = placeholder_of(exporter, name);
    if (placeholder < 0)
        return placeholder;
    struct error error;
    uint64_t rewrites = exporter->cache->rewrites;
    if (ask(exporter, (struct serve_request){.verb = SERVE_HOLD}, NULL, &error) < 0) {
        set_state(exporter, -ESTALE);
        return -ESTALE;
    }
    exporter->open_files++;
    *file = g_new(struct exported, 1);
    **file = (struct exported){g_atomic_rc_box_acquire(exporter), .rewrites = rewrites,
                               .placeholder = placeholder};
    const char *other;
    const json_t *size;
    json_object_foreach ((json_t *)exporter_files(exporter), other, size) {
        (*file)->name = other;
        (*file)->size = (uint64_t)json_integer_value(size);
        if (g_str_equal(other, name))
            break;
        (*file)->index++;
    }
    return 0;
}

void exported_close(struct exported *file)
{
    (void)ask(file->exporter, (struct serve_request){.verb = SERVE_RELEASE}, NULL,
              &(struct error){""});
    file->exporter->open_files--;
    exporter_unref(file->exporter);
    g_free(file);
}

int exported_stat(const struct exported *file, struct stat *attributes)
{
    return exporter_stat(file->exporter, file->name, attributes);
}

int exported_placeholder(const struct exported *file)
{
    return or_errno(fcntl(file->placeholder, F_DUPFD_CLOEXEC, 0));
}

int exported_read(struct cache_call *call, struct exported *file, uint64_t offset, size_t length,
                  cache_sink *sink, void *context)
{
    if (length > SERVE_BYTES)
        return -EINVAL;
    offset = MIN(offset, file->size);
    struct serve_request request = {SERVE_READ, file->index, offset,
                                    MIN(length, file->size - offset)};
    const struct delivery delivery = {call, file->rewrites, sink, context};
    struct error error;
    int rc = file->rewrites == call->cache->rewrites
                 ? ask(file->exporter, request, &delivery, &error)
                 : -EAGAIN;
    request.verb = SERVE_READ_CAREFULLY;
    if (rc == -EAGAIN)
        rc = ask(file->exporter, request, &delivery, &error);
    if (rc == 0 || rc == -EINTR)
        return rc;
    state_report(call->cache, "cannot read the weights of %s: %s", file->exporter->checkpoint,
                 error.message);
    return -EIO;
}
