#include "backends/archive/trial.h"

#include <sys/mman.h>

#include "backends/archive/archive.h"
#include "backends/archive/blocks.h"
#include "backends/archive/object.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/path.h"
#include "base/scope.h"

#define RUN "run"

/* It is itself a store, whose keys are names in the real one's TRIAL_FOLDER. */
struct trial {
    struct store store;
    struct store *real;
    struct token id;
    int fd; /* the bytes of the file that is being saved */
};

static char *real_key(const struct store *store, const char *key)
{
    g_autofree char *name = g_strdelimit(g_strdup(key), "/", '-');
    return g_strconcat(TRIAL_FOLDER "/", ((const struct trial *)store)->id.text, "-", name, NULL);
}

#define FORWARD(operation, key, ...)                        \
    ({                                                      \
        struct store *real = ((struct trial *)store)->real; \
        g_autofree char *mapped = real_key(store, key);     \
        real->ops->operation(real, mapped, __VA_ARGS__);    \
    })

static int trial_head(struct store *store, const char *key, struct store_object *object,
                      struct error *error)
{
    int rc = FORWARD(head, key, object, error);
    /* So that the objects move, even where they all begin in another class. */
    if (rc == 0)
        object->storage = STORE_STANDARD;
    return rc;
}

static int trial_get(struct store *store, const char *key, size_t limit, GBytes **data, char **etag,
                     struct error *error)
{
    return FORWARD(get, key, limit, data, etag, error);
}

static int trial_read(struct store *store, const char *key, const char *if_match, uint64_t offset,
                      uint64_t length, store_sink *sink, void *context, struct error *error)
{
    return FORWARD(read, key, if_match, offset, length, sink, context, error);
}

static int trial_put(struct store *store, const char *key, const struct store_body *body,
                     const struct store_write *write, char **etag, struct error *error)
{
    return FORWARD(put, key, body, write, etag, error);
}

static int trial_copy(struct store *store, const char *from, uint64_t size, const char *to,
                      const struct store_write *write, char **etag, struct error *error)
{
    g_autofree char *target = real_key(store, to);
    return FORWARD(copy, from, size, target, write, etag, error);
}

static int trial_remove(struct store *store, const char *key, const char *if_match,
                        struct error *error)
{
    return FORWARD(remove, key, if_match, error);
}

static int trial_remove_version(struct store *store, const char *key, const char *version,
                                struct error *error)
{
    return FORWARD(remove_version, key, version, error);
}

static int trial_abort(struct store *store, const char *key, const char *upload,
                       struct error *error)
{
    return FORWARD(upload_abort, key, upload, error);
}

/* All that a save of one small file needs. */
static const struct store_ops trial_ops = {
    .head = trial_head,
    .get = trial_get,
    .read = trial_read,
    .put = trial_put,
    .copy = trial_copy,
    .remove = trial_remove,
    .remove_version = trial_remove_version,
    .upload_abort = trial_abort,
};

static int open_file(void *trial, const struct entry *entry G_GNUC_UNUSED)
{
    return or_errno(dup(((struct trial *)trial)->fd));
}

static void advance(void *trial G_GNUC_UNUSED, uint64_t bytes G_GNUC_UNUSED)
{
}

static const struct entry *file_of(const struct record *record)
{
    return record_find(record, MANIFEST_CURRENT)->entries->pdata[1];
}

static int tidy(struct trial *trial, struct record **record, struct error *error)
{
    return archive_tidy(&trial->store, record, &(struct tidying){trial->id, .now = clock_wall()},
                        error);
}

static int read_back(struct trial *trial, const struct record *record, struct error *error)
{
    if (!record_find(record, MANIFEST_CURRENT) || path_within(file_of(record)->key, ARCHIVE_OWN))
        return error_set(error, -EBADMSG, "its file did not arrive at its own path");
    return object_read_block(&trial->store, file_of(record), 0, -1, error);
}

/* Copies the file of `origin`, unless that is NULL. Replaces `*record`, which may be NULL. */
static int save(struct trial *trial, const char *name, struct record *origin,
                struct record **record, struct error *error)
{
    auto_manifest struct manifest *manifest = manifest_new(KIND_UNNUMBERED);
    manifest->writer = trial->id;
    g_autofree char *path = path_join(name, "file");
    struct entry file = {.path = path,
                         .mode = 0644,
                         .size = TOKEN_LENGTH,
                         .id = token_new(),
                         .block_size = BLOCK_BYTES};
    g_ptr_array_add(
        manifest->entries,
        entry_copy(&(struct entry){.path = (char *)name, .type = ENTRY_DIRECTORY, .mode = 0755}));
    g_ptr_array_add(manifest->entries, entry_copy(&file));
    g_autoptr(GHashTable) origins = origins_new();
    if (origin)
        origins_add(origins, &file.id, origin, file_of(origin));
    int rc = origin ? 0 : file_write_exactly(trial->fd, file.id.text, file.size, 0);
    if (rc < 0)
        return error_system(error, rc, "cannot make its file");

    auto_record struct record *before = g_steal_pointer(record);
    struct commit commit = {
        .directory = RUN,
        .name = name,
        .manifest = manifest,
        .base = before ? record_find(before, MANIFEST_CURRENT) : NULL,
        .origins = origins,
        .source = &(struct upload_source){trial, open_file, .advance = advance},
    };
    return archive_commit(&trial->store, &commit, record, error) ?: tidy(trial, record, error) ?: read_back(trial, *record, error);
}

static int remove_save(struct trial *trial, struct record **record, struct error *error)
{
    struct token id = record_find(*record, MANIFEST_CURRENT)->id;
    return archive_shift(&trial->store, record, &id, MANIFEST_CURRENT, MANIFEST_REPLACED, 0, error)
               ?: tidy(trial, record, error);
}

static int try_saves(struct trial *trial, struct error *error)
{
    auto_record struct record *first = NULL;
    auto_record struct record *renamed = NULL;
    int rc = save(trial, "first", NULL, &first, error);
    if (rc < 0)
        return error_prefix(error, rc, "cannot commit a checkpoint");
    if ((rc = save(trial, "first", NULL, &first, error)) < 0)
        return error_prefix(error, rc, "cannot overwrite a checkpoint");
    if ((rc = save(trial, "renamed", first, &renamed, error) ?: remove_save(trial, &first, error)) <
        0)
        return error_prefix(error, rc, "cannot rename a checkpoint");
    rc = remove_save(trial, &renamed, error);
    return rc < 0 ? error_prefix(error, rc, "cannot remove a checkpoint") : 0;
}

static void clean_up(const struct trial *trial)
{
    struct store *real = trial->real;
    g_autofree char *prefix = real_key(&trial->store, "");
    g_autoptr(GPtrArray) objects = store_object_array_new();
    g_autoptr(GPtrArray) directories = g_ptr_array_new_with_free_func(g_free);
    (void)real->ops->list(real, TRIAL_FOLDER, objects, directories, NULL);
    FOR_EACH (struct store_object, object, objects)
        if (g_str_has_prefix(object->key, prefix))
            (void)real->ops->remove(real, object->key, NULL, NULL);
}

int archive_try(struct store *store, struct error *error)
{
    auto_close int fd = or_errno(memfd_create("trial", MFD_CLOEXEC));
    if (fd < 0)
        return error_system(error, fd, "cannot make a file in memory");
    struct trial trial = {
        {&trial_ops, store->location, .quirks = store->quirks}, store, token_new(), fd};
    int rc = try_saves(&trial, error);
    if (rc < 0 && rc != -ETIMEDOUT)
        clean_up(&trial);
    return rc;
}
