#include "tests/unit/archive/scene.h"

#include "tests/unit/unit.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "backends/archive/blocks.h"
#include "backends/archive/object.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/path.h"
#include "base/scope.h"

#define SCENE ((struct scene *)store)

/* Calls the real store's `operation`, unless the fuse has burnt down. */
#define WRITE(operation, ...)                                                            \
    ({                                                                                   \
        int fuse = SCENE->fuse;                                                          \
        while (fuse > 0 && !atomic_compare_exchange_weak(&SCENE->fuse, &fuse, fuse - 1)) \
            continue;                                                                    \
        bool happens = fuse != 1 ? fuse != 0 : SCENE->lose_reply;                        \
        int rc = happens ? SCENE->real->ops->operation(SCENE->real, __VA_ARGS__) : 0;    \
        fuse == 0 || fuse == 1 ? -ETIMEDOUT : rc;                                        \
    })

/* A reply that is lost brings no string. */
static int deliver(int rc, char **result, char *value)
{
    if (rc == 0)
        *result = value;
    else
        g_free(value);
    return rc;
}

static int faulty_put(struct store *store, const char *key, const struct store_body *body,
                      const struct store_write *write, char **etag, struct error *error)
{
    char *value = NULL;
    int result = WRITE(put, key, body, write, &value, error);
    return deliver(result, etag, value);
}

static int faulty_copy(struct store *store, const char *from, uint64_t size, const char *to,
                       const struct store_write *write, char **etag, struct error *error)
{
    char *value = NULL;
    int result = WRITE(copy, from, size, to, write, &value, error);
    return deliver(result, etag, value);
}

static int faulty_remove(struct store *store, const char *key, const char *if_match,
                         struct error *error)
{
    return WRITE(remove, key, if_match, error);
}

static int faulty_begin(struct store *store, const char *key, const struct store_write *write,
                        char **upload, struct error *error)
{
    char *value = NULL;
    int result = WRITE(upload_begin, key, write, &value, error);
    return deliver(result, upload, value);
}

static int faulty_part(struct store *store, const char *key, const char *upload, unsigned number,
                       uint64_t part_size, const struct store_body *body, char **etag,
                       struct error *error)
{
    char *value = NULL;
    int result = WRITE(upload_part, key, upload, number, part_size, body, &value, error);
    SCENE->parts_sent += result == 0;
    return deliver(result, etag, value);
}

static int faulty_finish(struct store *store, const char *key, const char *upload,
                         const struct store_part *parts, unsigned count,
                         const struct store_write *write, char **etag, struct error *error)
{
    char *value = NULL;
    int result = WRITE(upload_finish, key, upload, parts, count, write, &value, error);
    return deliver(result, etag, value);
}

static int faulty_abort(struct store *store, const char *key, const char *upload,
                        struct error *error)
{
    return WRITE(upload_abort, key, upload, error);
}

static int real_head(struct store *store, const char *key, struct store_object *object,
                     struct error *error)
{
    return SCENE->real->ops->head(SCENE->real, key, object, error);
}

static int real_get(struct store *store, const char *key, size_t limit, GBytes **data, char **etag,
                    struct error *error)
{
    return SCENE->real->ops->get(SCENE->real, key, limit, data, etag, error);
}

static int real_read(struct store *store, const char *key, const char *if_match, uint64_t offset,
                     uint64_t length, store_sink *sink, void *context, struct error *error)
{
    return SCENE->real->ops->read(SCENE->real, key, if_match, offset, length, sink, context, error);
}

static void close_file(void *fd)
{
    close(GPOINTER_TO_INT(fd));
}

struct scene *scene_new(void)
{
    struct scene *scene = g_new0(struct scene, 1);
    scene->directory = g_dir_make_tmp("ckptfs-XXXXXX", NULL);
    struct store_config config = {.location = scene->directory, .timeout = 10 * SECOND};
    assert_int_equal(store_open(&config, &scene->real, NULL), 0);
    scene->ops = (struct store_ops){
        .head = real_head,
        .get = real_get,
        .read = real_read,
        .put = faulty_put,
        .copy = faulty_copy,
        .remove = faulty_remove,
        .upload_begin = faulty_begin,
        .upload_part = faulty_part,
        .upload_finish = faulty_finish,
        .upload_abort = faulty_abort,
    };
    scene->store.ops = &scene->ops;
    scene->store.location = scene->directory;
    scene->fuse = -1;
    scene->files = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, close_file);
    scene->journal = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    pthread_mutex_init(&scene->lock, NULL);
    return scene;
}

void scene_free(struct scene *scene)
{
    scene->real->ops->close(scene->real);
    auto_close int root = open("/", O_RDONLY | O_DIRECTORY);
    assert_int_equal(file_remove_tree(root, scene->directory + 1), 0);
    g_hash_table_unref(scene->files);
    g_hash_table_unref(scene->journal);
    g_free(scene->directory);
    g_free(scene);
}

static void add_file(struct scene *scene, struct manifest *manifest, char *path, char fill,
                     size_t size)
{
    struct entry entry = {
        .path = path, .mode = 0644, .size = size, .id = token_new(), .block_size = BLOCK_BYTES};
    g_ptr_array_add(manifest->entries, entry_copy(&entry));
    int fd = memfd_create("bytes", MFD_CLOEXEC);
    g_autofree char *bytes = g_strnfill(size, fill);
    assert_int_equal(file_write_exactly(fd, bytes, size, 0), 0);
    g_hash_table_insert(scene->files, g_strdup(entry.id.text), GINT_TO_POINTER(fd));
}

struct manifest *scene_save(struct scene *scene, char fill, size_t size, char writer)
{
    struct manifest *manifest = manifest_new(KIND_CHECKPOINT);
    manifest->series = g_strdup("step-#");
    manifest->marker = g_strdup("step-1/marker");
    memset(manifest->writer.text, writer, TOKEN_LENGTH);
    g_ptr_array_add(manifest->entries,
                    entry_copy(&(struct entry){.path = "step-1", .type = ENTRY_DIRECTORY}));
    add_file(scene, manifest, "step-1/marker", fill, 10);
    add_file(scene, manifest, "step-1/weights", fill, size);
    return manifest;
}

static int open_file(void *context, const struct entry *entry)
{
    return dup(
        GPOINTER_TO_INT(g_hash_table_lookup(((struct scene *)context)->files, entry->id.text)));
}

static char *recall(void *context, const char *name)
{
    struct scene *scene = context;
    LOCK_SCOPE(&scene->lock);
    return g_strdup(g_hash_table_lookup(scene->journal, name));
}

static void remember(void *context, const char *name, const char *value)
{
    struct scene *scene = context;
    LOCK_SCOPE(&scene->lock);
    g_hash_table_insert(scene->journal, g_strdup(name), g_strdup(value));
}

static gboolean has_prefix(void *name, void *value G_GNUC_UNUSED, void *prefix)
{
    return g_str_has_prefix(name, prefix);
}

static void forget(void *context, const char *prefix)
{
    struct scene *scene = context;
    LOCK_SCOPE(&scene->lock);
    g_hash_table_foreach_remove(scene->journal, has_prefix, (void *)prefix);
}

static void advance(void *context G_GNUC_UNUSED, uint64_t bytes G_GNUC_UNUSED)
{
}

int scene_commit(struct scene *scene, const struct manifest *manifest, const struct manifest *base,
                 bool overrule)
{
    g_autoptr(GHashTable) origins = origins_new();
    struct upload_source source = {scene, open_file, recall, remember, forget, advance, NULL};
    struct commit commit = {.directory = "run",
                            .name = "step-1",
                            .manifest = manifest,
                            .base = base,
                            .overrule = overrule,
                            .trash_expires = DAY,
                            .origins = origins,
                            .source = &source};
    auto_record struct record *record = NULL;
    struct error error;
    return archive_commit(&scene->store, &commit, &record, &error);
}

struct record *scene_record(struct scene *scene)
{
    struct record *record;
    assert_int_equal(record_load(scene->real, "run", "step-1", &record, NULL), 0);
    return record;
}

int scene_tidy(struct scene *scene, int64_t now)
{
    g_autoptr(GHashTable) needed = g_hash_table_new(g_str_hash, g_str_equal);
    auto_record struct record *record = scene_record(scene);
    struct error error;
    return archive_tidy(&scene->store, &record, &(struct tidying){.now = now, .needed = needed},
                        &error);
}

static char read_fill(struct scene *scene, const struct entry *entry)
{
    auto_close int fd = memfd_create("read", MFD_CLOEXEC);
    assert_non_null(entry->crcs);
    for (uint64_t block = 0; block < blocks_count(entry); block++)
        assert_int_equal(object_read_block(scene->real, entry, block, fd, NULL), 0);
    g_autofree char *bytes = g_malloc0(entry->size + 1);
    assert_int_equal(file_read_exactly(fd, bytes, entry->size, 0), 0);
    assert_memory_equal(bytes, bytes + 1, entry->size - 1);
    return bytes[0];
}

char scene_visible(struct scene *scene)
{
    struct listing listing;
    assert_int_equal(archive_list(scene->real, "run", NULL, &listing, NULL), 0);
    assert_int_equal(listing.directories->len, 0);
    assert_in_range(listing.records->len, 0, 1);
    const struct manifest *current =
        listing.records->len ? record_find(listing.records->pdata[0], MANIFEST_CURRENT) : NULL;
    char fill = '\0';
    if (current) {
        fill = read_fill(scene, current->entries->pdata[1]);
        assert_int_equal(read_fill(scene, current->entries->pdata[2]), fill);
    }
    listing_clear(&listing);
    return fill;
}

char *scene_objects(struct scene *scene)
{
    g_autoptr(GPtrArray) objects = store_object_array_new();
    g_autoptr(GPtrArray) directories = g_ptr_array_new_with_free_func(g_free);
    assert_int_equal(scene->real->ops->list(scene->real, "run/step-1", objects, directories, NULL),
                     0);
    guint own = objects->len;
    assert_int_equal(
        scene->real->ops->list(scene->real, ARCHIVE_OWN "/data", objects, directories, NULL), 0);
    GString *names = g_string_new(NULL);
    for (guint i = 0; i < objects->len; i++) {
        const struct store_object *object = objects->pdata[i];
        g_string_append_printf(names, "%s%s", i ? " " : "",
                               i < own ? path_name(object->key) : "spare");
    }
    return g_string_free(names, false);
}
