#include "tests/unit/support/saves.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/path.h"

#define CONFIG_TEXT "{\"model_type\": \"gpt2\"}\n"
#define MARKER_TEXT "{\"best_model_checkpoint\": null}\n"

/* Sets `rc` to the result of `expression`, which uses `call`, as cache/vfs.h prescribes. */
#define CALL(rc, node, access, expression)        \
    do {                                          \
        struct cache_call call = call_of(node);   \
        do {                                      \
            cache_enter(call.cache, access);      \
            rc = expression;                      \
            cache_leave(call.cache);              \
        } while (cache_should_retry(&call, &rc)); \
    } while (0)

static struct cache_call call_of(struct node *node)
{
    return (struct cache_call){.cache = node_use(node), .uid = geteuid(), .gid = getegid()};
}

/* The process that wrote a dropped save would still find its names. */
static int stat_as_another_process(struct cache_call *call, const char *path,
                                   struct stat *attributes)
{
    call->thread = getpid();
    return cache_stat(call, path, attributes);
}

/* Looks up each directory on the way, as the kernel does, since that is what has it listed. */
static int look_up(struct node *node, const char *path, struct stat *attributes)
{
    g_autofree char *parent = path_parent(path);
    int rc = *parent ? look_up(node, parent, attributes) : 0;
    if (rc == 0)
        CALL(rc, node, CACHE_SHARED, stat_as_another_process(&call, path, attributes));
    return rc;
}

bool app_exists(struct node *node, const char *path)
{
    int rc = look_up(node, path, &(struct stat){0});
    assert_true(rc == 0 || rc == -ENOENT);
    return rc == 0;
}

static void set_times(struct node *node, const char *path)
{
    struct timespec now = clock_to_timespec(clock_wall());
    struct timespec times[] = {now, now};
    int rc;
    CALL(rc, node, CACHE_SHARED, cache_utimens(&call, path, times));
    assert_int_equal(rc, 0);
}

static void make_parents(struct node *node, const char *path)
{
    g_autofree char *parent = path_parent(path);
    if (!*parent || app_exists(node, parent))
        return;
    make_parents(node, parent);
    int rc;
    CALL(rc, node, CACHE_SHARED, cache_mkdir(&call, parent, 0755));
    assert_int_equal(rc, 0);
}

struct cache_file *app_open(struct node *node, const char *path, int flags)
{
    make_parents(node, path);
    struct cache_file *file = NULL;
    int rc;
    CALL(rc, node, CACHE_SHARED, cache_file_open(&call, path, flags, 0644, &file));
    assert_int_equal(rc, 0);
    return file;
}

void app_write(struct node *node, const char *path, const void *data, size_t length)
{
    /* So that mtimes show the order of writing. */
    fake_clock_advance(MILLISECOND);
    struct cache_file *file = app_open(node, path, O_WRONLY | O_CREAT | O_TRUNC);
    assert_int_equal(file_write_exactly(cache_file_fd(file), data, length, 0), 0);
    set_times(node, path);
    cache_file_close(file);
}

GBytes *app_read(struct node *node, const char *path)
{
    struct stat attributes = {0};
    struct cache_file *file = NULL;
    int rc = look_up(node, path, &attributes);
    if (rc == 0)
        CALL(rc, node, CACHE_SHARED, cache_file_open(&call, path, O_RDONLY, 0, &file));
    if (rc < 0)
        return NULL;
    size_t size = attributes.st_size;
    g_autofree char *data = g_malloc(size);
    struct cache_call call = call_of(node);
    rc = cache_file_await(&call, file, 0, size);
    if (rc == 0)
        rc = file_read_exactly(cache_file_fd(file), data, size, 0);
    cache_file_close(file);
    return rc < 0 ? NULL : g_bytes_new_take(g_steal_pointer(&data), size);
}

void app_rename(struct node *node, const char *from, const char *to)
{
    make_parents(node, to);
    int rc;
    CALL(rc, node, CACHE_EXCLUSIVE, cache_rename(&call, from, to, 0));
    assert_int_equal(rc, 0);
}

void app_remove(struct node *node, const char *path)
{
    struct stat attributes = {0};
    int rc = look_up(node, path, &attributes);
    assert_int_equal(rc, 0);
    if (!S_ISDIR(attributes.st_mode)) {
        CALL(rc, node, CACHE_SHARED, cache_unlink(&call, path));
        assert_int_equal(rc, 0);
        return;
    }
    CALL(rc, node, CACHE_SHARED, cache_opendir(&call, path));
    auto_close int fd = rc;
    g_autoptr(GPtrArray) names = NULL;
    assert_int_equal(file_list(fd, "", &names), 0);
    FOR_EACH (char, name, names) {
        g_autofree char *child = path_join(path, name);
        app_remove(node, child);
    }
    CALL(rc, node, CACHE_EXCLUSIVE, cache_rmdir(&call, path));
    assert_int_equal(rc, 0);
}

GBytes *save_weights(unsigned seed)
{
    enum {
        HEADER = 120,
        TENSOR = WEIGHTS_BYTES - sizeof(uint64_t) - HEADER
    };
    g_autofree char *header = g_strdup_printf(
        "{\"weight\":{\"dtype\":\"U8\",\"shape\":[%d],\"data_offsets\":[0,%d]}}", TENSOR, TENSOR);
    uint64_t length = GUINT64_TO_LE(HEADER);
    GString *file = g_string_new_len((const char *)&length, sizeof length);
    g_string_append_printf(file, "%-*s", HEADER, header);
    g_autoptr(GRand) dice = g_rand_new_with_seed(seed);
    while (file->len < WEIGHTS_BYTES) {
        uint32_t noise = g_rand_int(dice);
        g_string_append_len(file, (const char *)&noise, sizeof noise);
    }
    return g_string_free_to_bytes(file);
}

/* In the order of writing. */
static const char *const file_names[SAVE_FILES] = {"config.json", WEIGHTS, "training_args.bin",
                                                   "optimizer.pt", MARKER};

static GBytes *contents_of(const char *name, unsigned seed)
{
    if (g_str_equal(name, WEIGHTS))
        return save_weights(seed);
    if (g_str_has_suffix(name, ".json")) {
        const char *text = g_str_equal(name, MARKER) ? MARKER_TEXT : CONFIG_TEXT;
        return g_bytes_new_static(text, strlen(text));
    }
    char *data = NULL;
    gsize length = 0;
    assert_true(g_file_get_contents(REAL_FILES "/whole.pt", &data, &length, NULL));
    return g_bytes_new_take(data, length);
}

static void write_file(struct node *node, const char *save, const char *name, unsigned seed)
{
    g_autofree char *path = path_join(save, name);
    g_autoptr(GBytes) data = contents_of(name, seed);
    app_write(node, path, g_bytes_get_data(data, NULL), g_bytes_get_size(data));
    set_times(node, save);
}

void save_begin(struct node *node, const char *path, unsigned seed)
{
    for (unsigned i = 0; i < SAVE_FILES - 1; i++)
        write_file(node, path, file_names[i], seed);
}

void save_finish(struct node *node, const char *path)
{
    write_file(node, path, MARKER, 0);
}

void save_write(struct node *node, const char *path, unsigned seed)
{
    save_begin(node, path, seed);
    save_finish(node, path);
}

void save_steps(struct node *node, unsigned first, unsigned last)
{
    for (unsigned step = first; step <= last; step++) {
        g_autofree char *path = g_strdup_printf("run/step-%u", step);
        save_write(node, path, step);
        node_run(node, 2 * SETTLE);
    }
}

void save_check(struct node *node, const char *path, unsigned seed)
{
    for (unsigned i = 0; i < SAVE_FILES; i++) {
        g_autofree char *file = path_join(path, file_names[i]);
        g_autoptr(GBytes) expected = contents_of(file_names[i], seed);
        g_autoptr(GBytes) found = app_read(node, file);
        if (!found || !g_bytes_equal(found, expected))
            fail_msg("%s %s", file, found ? "has the wrong bytes" : "cannot be read");
    }
}
