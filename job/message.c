#include "job/message.h"

#include "base/crc32c.h"
#include "base/path.h"
#include "base/scope.h"

#define RANKS_NAMED 16

char *message_run_folder(const char *run)
{
    return record_hashed_key(JOB_FOLDER "/runs", run, "");
}

char *message_rank_key(const char *folder, unsigned rank, const char *ending)
{
    return g_strdup_printf("%s/%u.%s", folder, rank, ending);
}

const char *message_parse_rank(const char *key, unsigned nodes, unsigned *rank)
{
    const char *name = path_name(key);
    char *end;
    guint64 number = g_ascii_strtoull(name, &end, 10);
    *rank = (unsigned)number;
    return g_ascii_isdigit(*name) && *end == '.' && number < nodes ? end + 1 : NULL;
}

int message_read(struct store *store, const char *key, json_t **json, char **etag,
                 struct error *error)
{
    g_autoptr(GBytes) data = NULL;
    g_autofree char *found = NULL;
    int rc = store->ops->get(store, key, MESSAGE_MAX_SIZE, &data, &found, error);
    if (rc < 0)
        return rc;
    json_auto_t *message =
        json_loadb(g_bytes_get_data(data, NULL), g_bytes_get_size(data), 0, NULL);
    json_int_t version = json_integer_value(json_object_get(message, "version"));
    if (version < 1)
        return error_set(error, -EBADMSG, "%s/%s is damaged; delete it and join again",
                         store->location, key);
    if (version > ARCHIVE_VERSION)
        return error_set(error, -EPROTONOSUPPORT,
                         "%s/%s has format version %lld, newer than this ckptfs reads (%d); "
                         "upgrade ckptfs",
                         store->location, key, version, ARCHIVE_VERSION);
    *json = json_incref(message);
    if (etag) {
        g_free(*etag);
        *etag = g_steal_pointer(&found);
    }
    return 0;
}

static int put(struct store *store, const char *key, json_t *json, const struct store_write *write,
               char **etag, struct error *error)
{
    json_auto_t *message = json;
    json_object_set_new(message, "version", json_integer(ARCHIVE_VERSION));
    g_autofree char *text = json_dumps(message, JSON_COMPACT);
    if (!text)
        return error_set(error, -EILSEQ, "a name in the job is not UTF-8");
    struct store_body body = {.data = text, .length = strlen(text)};
    if (body.length > MESSAGE_MAX_SIZE)
        return error_set(error, -EFBIG, "the job has too many unfinished saves to list in %zu MiB",
                         MESSAGE_MAX_SIZE >> 20);
    body.crc32c = crc32c_extend(0, text, body.length);
    return store->ops->put(store, key, &body, write, etag, error);
}

int message_write(struct store *store, const char *key, json_t *json, struct error *error)
{
    g_autofree char *etag = NULL;
    return put(store, key, json, &(struct store_write){0}, &etag, error);
}

int message_replace(struct store *store, const char *key, json_t *json, char **etag,
                    struct error *error)
{
    char *written = NULL;
    struct store_write write = {.if_absent = !*etag, .if_match = *etag};
    int rc = put(store, key, json, &write, &written, error);
    if (rc == 0) {
        g_free(*etag);
        *etag = written;
    }
    return rc;
}

int message_list(struct store *store, const char *folder, GPtrArray **objects, struct error *error)
{
    *objects = store_object_array_new();
    return store_list_objects(store, folder, *objects, error);
}

int message_remove_all(struct store *store, const GPtrArray *objects, struct error *error)
{
    g_autoptr(GPtrArray) keys = g_ptr_array_new();
    FOR_EACH (struct store_object, object, objects)
        g_ptr_array_add(keys, object->key);
    return store_remove_all(store, keys, error);
}

char *message_name_ranks(const GArray *ranks, const GPtrArray *names)
{
    GString *text = g_string_new(ranks->len == 1 ? "rank" : "ranks");
    for (guint i = 0; i < MIN(ranks->len, RANKS_NAMED); i++) {
        unsigned rank = g_array_index(ranks, unsigned, i);
        g_string_append_printf(text, "%s %u", i ? "," : "", rank);
        if (names && rank < names->len && *(char *)names->pdata[rank])
            g_string_append_printf(text, " (%s)", (char *)names->pdata[rank]);
    }
    if (ranks->len > RANKS_NAMED)
        g_string_append_printf(text, " and %u more", ranks->len - RANKS_NAMED);
    return g_string_free(text, false);
}
