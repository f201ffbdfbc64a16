#include "formats/export/serve.h"

#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>

#include "base/clock.h"
#include "base/scope.h"
#include "formats/export/reader.h"

/* DCP's metadata takes half of this at its limit. */
#define MEMORY_LIMIT ((rlim_t)8 << 30)
#define PLANNING_CPU_SECONDS 300

struct server {
    struct plan plan;
    struct reader *reader;
    GPtrArray *sources; /* those that the plan has opened */
    char *memory;
    pthread_mutex_t lock;
    unsigned holds;
    _Atomic int64_t used_at; /* 0 while it plans or is held */
};

struct channel {
    struct server *server;
    int index;
};

static int become_user(char *const *ids, struct error *error)
{
    g_autoptr(GArray) numbers = g_array_new(false, false, sizeof(gid_t));
    for (; *ids; ids++)
        g_array_append_vals(numbers, &(gid_t){(gid_t)g_ascii_strtoull(*ids, NULL, 10)}, 1);
    const gid_t *id = (const gid_t *)numbers->data;
    if (numbers->len >= 2 &&
        (setgroups(numbers->len - 2, id + 2) < 0 || setgid(id[1]) < 0 || setuid(id[0]) < 0))
        return error_system(error, -errno, "cannot become user %u", id[0]);
    return 0;
}

static void add_warning(void *warnings, const char *text)
{
    g_autofree char *valid = g_utf8_make_valid(text, -1);
    json_array_append_new(warnings, json_string(valid));
}

/* The output is as private as the most private file that it comes from. */
static int describe(struct server *server, json_t *warnings, struct error *error)
{
    struct stat strictest = {.st_mode = 0444};
    int64_t mtime = 0;
    FOR_EACH_VALUE (struct source, source, server->plan.catalog->sources) {
        struct stat own;
        if (source->fd < 0 || fstat(source->fd, &own) < 0)
            continue;
        if (server->sources->len == 0 || strictest.st_mode & ~own.st_mode) {
            own.st_mode &= strictest.st_mode;
            strictest = own;
        }
        mtime = MAX(mtime, source->mtime);
        g_ptr_array_add(server->sources, source);
    }
    json_auto_t *json =
        json_pack("{sO si sI sI sI sO}", "files", server->plan.result.files, "mode",
                  (int)strictest.st_mode, "uid", (json_int_t)strictest.st_uid, "gid",
                  (json_int_t)strictest.st_gid, "mtime", (json_int_t)mtime, "warnings", warnings);
    size_t length = json_dumpb(json, server->memory, SERVE_BYTES - 1, JSON_COMPACT);
    return length == 0 || length >= SERVE_BYTES
               ? error_set(error, -E2BIG, "the names of its files are over 1 MiB")
               : 0;
}

/* An open file would keep the mount busy, and an evicted checkpoint on the disk. */
static void close_sources(const struct server *server)
{
    FOR_EACH (struct source, source, server->sources)
        scope_close(&source->fd);
}

static int make_plan(struct server *server, char *const *words, struct error *error)
{
#ifndef __SANITIZE_ADDRESS__
#ifndef __SANITIZE_THREAD__
    (void)setrlimit(RLIMIT_DATA, &(struct rlimit){MEMORY_LIMIT, MEMORY_LIMIT});
#endif
#endif
    (void)setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    (void)setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = PLANNING_CPU_SECONDS},
                    NULL);
    json_auto_t *warnings = json_array();
    struct export_options options = {.warn = add_warning, .context = warnings};
    int rc = become_user(words + 2, error) ?: export_parse_dtype(words[1], &options.dtype, error)
                 ?: plan_make(&server->plan, words[0], &options, error)
                 ?: describe(server, warnings, error);
    (void)setitimer(ITIMER_PROF, &(struct itimerval){0}, NULL);
    close_sources(server);
    server->reader = rc == 0 ? reader_new(&server->plan) : NULL;
    return rc;
}

static int hold(struct server *server, struct error *error)
{
    LOCK_SCOPE(&server->lock);
    int rc = 0;
    FOR_EACH (struct source, source, server->sources)
        rc = rc ?: source_reopen(source, error);
    if (rc < 0 && server->holds == 0)
        close_sources(server);
    server->holds += rc == 0;
    server->used_at = server->holds ? 0 : clock_steady();
    return rc;
}

static int release(struct server *server)
{
    LOCK_SCOPE(&server->lock);
    if (--server->holds > 0)
        return 0;
    reader_rest(server->reader);
    close_sources(server);
    server->used_at = clock_steady();
    return 0;
}

static void *serve_channel(void *context)
{
    const struct channel *channel = context;
    struct server *server = channel->server;
    int fd = SERVE_FIRST_FD + 1 + channel->index;
    char *memory = server->memory + (size_t)channel->index * SERVE_BYTES;
    struct slab_buffers buffers = {0};
    struct serve_request request;
    while (TEMP_FAILURE_RETRY(recv(fd, &request, sizeof request, 0)) == sizeof request) {
        struct serve_reply reply = {0};
        buffers.afresh = request.verb == SERVE_READ_CAREFULLY;
        reply.code = request.verb == SERVE_HOLD ? hold(server, &reply.error)
                     : request.verb == SERVE_RELEASE
                         ? release(server)
                         : reader_read(server->reader, request.file, request.offset, request.length,
                                       memory, &buffers, &reply.error);
        (void)send(fd, &reply, reply.code ? sizeof reply : sizeof reply.code, MSG_NOSIGNAL);
    }
    _exit(EXIT_SUCCESS);
}

/* Also ends a plan that nobody waits for any more. */
static void *watch(void *context)
{
    const struct server *server = context;
    struct pollfd channel = {.fd = SERVE_FIRST_FD + 1, .events = POLLRDHUP};
    while (poll(&channel, 1, SERVE_IDLE_SECONDS * 1000 / 4) <= 0) {
        int64_t used_at = server->used_at;
        if (used_at && clock_steady() - used_at > SERVE_IDLE_SECONDS * SECOND)
            break;
    }
    _exit(EXIT_SUCCESS);
}

void serve_weights(char *const *words)
{
    static struct server server = {.lock = PTHREAD_MUTEX_INITIALIZER};
    server.sources = g_ptr_array_new();
    server.memory = mmap(NULL, SERVE_CHANNELS * SERVE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED,
                         SERVE_FIRST_FD, 0);
    if (server.memory == MAP_FAILED || !words[0] || !words[1])
        _exit(EXIT_FAILURE);
    g_thread_new("watch", watch, &server);
    struct serve_reply reply = {0};
    reply.code = make_plan(&server, words, &reply.error);
    server.used_at = clock_steady();
    if (send(SERVE_FIRST_FD + 1, &reply, sizeof reply, MSG_NOSIGNAL) < 0 || reply.code < 0)
        _exit(EXIT_FAILURE);

    struct channel channels[SERVE_CHANNELS];
    for (int i = SERVE_CHANNELS; i-- > 0;) {
        channels[i] = (struct channel){&server, i};
        if (i > 0)
            g_thread_new("serve", serve_channel, &channels[i]);
    }
    serve_channel(channels);
    _exit(EXIT_SUCCESS);
}
