/* The format: a zip of FOLDER/data.pkl, and FOLDER/data/KEY for each persistent id in that pickle.
 * An exception during torch.save still closes the zip properly, so the zip alone proves nothing. */
#include "formats/torch_zip.h"

#include <errno.h>
#include <string.h>

#include "base/scope.h"
#include "formats/match.h"
#include "formats/zip_file.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(zip_file_t, zip_fclose)

/* Returns the index of FOLDER/data.pkl. */
static int find_pickle(zip_t *zip, struct error *error)
{
    bool holds_more = false;
    int count = zip_file_entry_count(zip);
    for (int i = 0; i < count; i++) {
        if (match_whole("[^/]*/data\\.pkl", zip_file_entry_name(zip, i)))
            return i;
        holds_more |= !match_whole("[^/]*/(version|byteorder|\\.format_version|"
                                   "\\.storage_alignment|\\.data/(version|serialization_id))",
                                   zip_file_entry_name(zip, i));
    }
    return holds_more ? -ENOTSUP : error_set(error, -EBADMSG, "has no data.pkl");
}

static int read_entry(zip_t *zip, zip_uint64_t index, GBytes **bytes)
{
    zip_stat_t status;
    if (zip_stat_index(zip, index, 0, &status) < 0 || status.size > PICKLE_MAX_SIZE)
        return -ENOTSUP;
    g_autoptr(zip_file_t) file = zip_fopen_index(zip, index, 0);
    if (!file)
        return -ENOTSUP;
    /* The CRC is compared by the read that meets the end. */
    g_autofree char *data = g_malloc(status.size + 1);
    if (zip_fread(file, data, status.size) != (zip_int64_t)status.size ||
        zip_fread(file, data + status.size, 1) != 0) {
        int failure = zip_error_code_zip(zip_file_get_error(file));
        if (failure == ZIP_ER_READ)
            return -EIO;
        /* torch can be told to leave every CRC at zero. */
        if (failure != ZIP_ER_CRC || status.crc != 0)
            return failure == ZIP_ER_CRC ? -EBADMSG : -ENOTSUP;
    }
    *bytes = g_bytes_new_take(g_steal_pointer(&data), status.size);
    return 0;
}

/* A persistent id is ("storage", type, key, device, elements). */
static int check_storages(zip_t *zip, const char *pickle_name, const struct pickle *pickle,
                          struct error *error)
{
    g_autofree char *folder = g_strndup(pickle_name, strcspn(pickle_name, "/"));
    FOR_EACH (struct pickle_value, value, pickle_values(pickle)) {
        if (value->kind != PICKLE_PERSISTENT)
            continue;
        g_autofree char *key = pickle_string(pickle_item(value->id, 2));
        if (!key || !pickle_is_string(pickle_item(value->id, 0), "storage"))
            return -ENOTSUP;
        g_autofree char *name = g_strconcat(folder, "/data/", key, NULL);
        if (zip_name_locate(zip, name, 0) < 0)
            return error_set(error, -EBADMSG, "lacks the tensor data/%s that its pickle names",
                             key);
    }
    return 0;
}

int torch_zip_check(int fd, struct pickle **pickle, struct error *error)
{
    g_autoptr(zip_t) zip = NULL;
    int rc = zip_file_open(fd, &zip, error);
    if (rc < 0)
        return rc;
    int index = find_pickle(zip, error);
    if (index < 0)
        return index;

    g_autoptr(GBytes) bytes = NULL;
    g_autoptr(Pickle) found = NULL;
    rc = read_entry(zip, (zip_uint64_t)index, &bytes);
    if (rc == 0)
        rc = pickle_read(bytes, &found);
    if (rc == -EBADMSG)
        return error_set(error, rc, "has a corrupt data.pkl");
    if (rc < 0)
        return rc;
    /* Decoded, as zip_name_locate() expects it. */
    const char *name = zip_get_name(zip, (zip_uint64_t)index, 0);
    rc = name ? check_storages(zip, name, found, error) : -ENOTSUP;
    if (rc == 0)
        *pickle = g_steal_pointer(&found);
    return rc;
}
