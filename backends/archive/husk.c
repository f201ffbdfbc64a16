#include "backends/archive/husk.h"

#include "base/path.h"

char *husk_key(const char *directory)
{
    g_autofree char *parent = path_parent(directory);
    g_autofree char *folder = record_folder(parent);
    return record_hashed_key(folder, path_name(directory), ".husk");
}

int husk_mark(struct store *store, const char *directory, const char *destination,
              struct error *error)
{
    if (path_within(destination, directory))
        return 0;
    g_autofree char *key = husk_key(directory);
    g_autofree char *parent = path_parent(directory);
    g_autofree char *etag = NULL;
    auto_object struct store_object object = {0};
    int rc = store->ops->head(store, key, &object, error);
    if (rc == -ENOENT)
        rc = store->ops->put(store, key, &(struct store_body){.data = ""}, &(struct store_write){0},
                             &etag, error);
    return rc ?: husk_mark(store, parent, destination, error);
}

int husk_unmark(struct store *store, const char *directory, struct error *error)
{
    g_autoptr(GPtrArray) objects = store_object_array_new();
    g_autoptr(GPtrArray) directories = g_ptr_array_new_with_free_func(g_free);
    int rc = *directory ? store->ops->list(store, directory, objects, directories, error) : 0;
    if (rc < 0 || !*directory || objects->len + directories->len > 0)
        return rc;
    g_autofree char *key = husk_key(directory);
    g_autofree char *parent = path_parent(directory);
    return store->ops->remove(store, key, NULL, error) ?: husk_unmark(store, parent, error);
}
