/* safetensors, alone or as the files that each rank of DCP's HuggingFaceStorageWriter leaves. Those
 * give each shard's offsets in their header, but neither a tensor's whole shape nor the number of
 * ranks, so a tensor is taken to end where its last shard does. */
#include <string.h>

#include "base/scope.h"
#include "formats/document.h"
#include "formats/export/readers.h"
#include "formats/match.h"
#include "formats/safetensors.h"

static bool read_numbers(const json_t *array, struct shape *numbers)
{
    numbers->rank = (unsigned)json_array_size(array);
    for (unsigned i = 0; i < numbers->rank; i++) {
        const json_t *number = json_array_get(array, i);
        if (i == TENSOR_MAX_RANK || !json_is_integer(number) ||
            (uint64_t)json_integer_value(number) > TENSOR_MAX_BYTES)
            return false;
        numbers->sizes[i] = (uint64_t)json_integer_value(number);
    }
    return json_is_array(array);
}

/* Makes a new shard's tensor, and any earlier one of its name, large enough for both. */
static void grow(struct catalog *catalog, struct tensor *tensor, const struct shape *offsets)
{
    struct tensor *known = g_hash_table_lookup(catalog->by_name, tensor->name);
    if (known && (known->dtype != tensor->dtype || known->shape.rank != tensor->shape.rank))
        return;
    struct shape whole = tensor->shape;
    for (unsigned i = 0; i < whole.rank; i++)
        whole.sizes[i] = MAX(whole.sizes[i] + offsets->sizes[i], known ? known->shape.sizes[i] : 0);
    if (tensor_describe(tensor, tensor->dtype, &whole) && known)
        known->shape = whole;
}

/* Turns a shape of values into one of packed groups. */
static bool count_groups(struct tensor *tensor, unsigned packed, struct shape *shape)
{
    uint64_t values = count_elements(shape->rank, shape->sizes);
    if (values % packed != 0)
        return false;
    if (shape->sizes[shape->rank - 1] % packed == 0) {
        shape->sizes[shape->rank - 1] /= packed;
        return true;
    }
    tensor->ragged = g_memdup2(shape, sizeof *shape);
    *shape = (struct shape){1, {values / packed}};
    return true;
}

struct header {
    struct source *source;
    uint64_t data_start;
    json_t *sharding; /* NULL for an ordinary file */
};

static int add_tensor(struct catalog *catalog, const struct header *header, const char *name,
                      const json_t *entry, struct error *error)
{
    g_autoptr(Tensor) tensor = tensor_new();
    tensor->name = g_strdup(name);
    struct shape shape = {0};
    const struct dtype *dtype = dtype_named(json_string_value(json_object_get(entry, "dtype")));
    bool has_shape = read_numbers(json_object_get(entry, "shape"), &shape) &&
                     (!dtype || !dtype->packed || count_groups(tensor, dtype->packed, &shape));
    if (!tensor_describe(tensor, dtype, has_shape ? &shape : NULL))
        return catalog_add(catalog, g_steal_pointer(&tensor), error);

    struct shape range = {0};
    struct shape offsets = {.rank = shape.rank};
    const json_t *saved = json_object_get(json_object_get(header->sharding, name), "saved_offsets");
    if (!read_numbers(json_object_get(entry, "data_offsets"), &range) || range.rank != 2 ||
        range.sizes[0] + tensor_bytes(tensor) != range.sizes[1] ||
        (header->sharding && !read_numbers(saved, &offsets)) || offsets.rank != shape.rank)
        return error_set(error, EXPORT_DAMAGED, "%s has offsets for %s that do not fit its shape",
                         header->source->path, name);
    struct piece *piece = tensor_add_piece(tensor, offsets.sizes, shape.sizes);
    if (piece) {
        piece->source = header->source;
        piece->start = header->data_start + range.sizes[0];
    }
    if (header->sharding)
        grow(catalog, tensor, &offsets);
    return catalog_add(catalog, g_steal_pointer(&tensor), error);
}

static int read_sharding(const json_t *metadata, const char *path, json_t **sharding,
                         struct error *error)
{
    const char *version = json_string_value(json_object_get(metadata, "DCP_VERSION"));
    if (version && !g_str_equal(version, "1.0"))
        return error_set(error, EXPORT_UNSUPPORTED,
                         "%s is of DCP version %.40s, and only 1.0 is known", path, version);
    const char *text = json_string_value(json_object_get(metadata, "DCP_SHARDING_INFO"));
    if (text && document_parse_json(text, strlen(text), sharding) < 0)
        return error_set(error, EXPORT_DAMAGED, "%s has a corrupt DCP_SHARDING_INFO", path);
    return 0;
}

int read_safetensors_file(struct catalog *catalog, const char *path, struct error *error)
{
    struct header header = {.source = catalog_source(catalog, path)};
    int rc = source_open(header.source, error);
    if (rc < 0)
        return rc;
    json_auto_t *entries = NULL;
    struct error cause;
    rc = safetensors_read(header.source->fd, &entries, &header.data_start, &cause);
    if (rc == -EBADMSG)
        return error_set(error, EXPORT_DAMAGED, "%s %s", path, cause.message);
    if (rc == -ENOTSUP)
        return error_set(error, EXPORT_UNSUPPORTED,
                         "%s is not a safetensors file, or its header is over %zu MiB", path,
                         DOCUMENT_MAX_JSON_SIZE >> 20);
    if (rc < 0)
        return error_system(error, rc, "cannot read %s", path);

    json_auto_t *sharding = NULL;
    rc = read_sharding(json_object_get(entries, "__metadata__"), path, &sharding, error);
    header.sharding = sharding;
    catalog->is_flat = true;
    catalog->is_dcp |= sharding != NULL;
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach (entries, name, entry)
        if (rc == 0 && !g_str_equal(name, "__metadata__"))
            rc = add_tensor(catalog, &header, name, entry, error);
    return rc;
}

/* From shard-RANK-model-FILE-of-FILES.safetensors. All count from 1. */
struct numbers {
    unsigned rank, file, files;
};

static bool parse_name(const char *name, struct numbers *numbers)
{
    g_autoptr(GMatchInfo) match = NULL;
    if (!g_regex_match(match_regex("\\A" RANK_SAFETENSORS_NAME "\\z"), name, 0, &match))
        return false;
    unsigned *fields[] = {&numbers->rank, &numbers->file, &numbers->files};
    for (int i = 0; i < 3; i++) {
        g_autofree char *digits = g_match_info_fetch(match, i + 1);
        *fields[i] = (unsigned)g_ascii_strtoull(digits, NULL, 10);
    }
    return true;
}

/* Ranks that share a tensor divide the same part of the model, and so write the same files.
 * `files_of` gives for each source the numbers of its rank's files, as text. */
static int check_peers(const struct catalog *catalog, GHashTable *files_of, struct error *error)
{
    FOR_EACH (struct tensor, tensor, catalog->tensors) {
        FOR_EACH (struct piece, piece, tensor->pieces) {
            const struct source *first = ((struct piece *)tensor->pieces->pdata[0])->source;
            if (!g_string_equal(g_hash_table_lookup(files_of, first),
                                g_hash_table_lookup(files_of, piece->source)))
                return error_set(error, EXPORT_DAMAGED,
                                 "a shard is missing: the ranks that wrote %s and %s have "
                                 "different sets of files",
                                 first->path, piece->source->path);
        }
    }
    return 0;
}

static int check_present(GHashTable *seen, unsigned count, const char *directory, const char *what,
                         struct error *error)
{
    for (unsigned number = 1; number <= count; number++)
        if (!g_hash_table_contains(seen, GUINT_TO_POINTER(number)))
            return error_set(error, EXPORT_DAMAGED, "a shard is missing: %s has no %s-%05u-*",
                             directory, what, number);
    return 0;
}

static void string_free(void *string)
{
    g_string_free(string, true);
}

int read_safetensors_ranks(struct catalog *catalog, const char *directory, const GPtrArray *names,
                           struct error *error)
{
    g_autoptr(GHashTable) ranks = g_hash_table_new_full(NULL, NULL, NULL, string_free);
    g_autoptr(GHashTable) files = g_hash_table_new(NULL, NULL);
    g_autoptr(GHashTable) files_of = g_hash_table_new(NULL, NULL);
    unsigned file_count = 0;
    FOR_EACH (char, name, names) {
        struct numbers numbers;
        if (!parse_name(name, &numbers))
            continue;
        if (file_count && numbers.files != file_count)
            return error_set(error, EXPORT_DAMAGED, "%s holds the shards of two saves", directory);
        g_autofree char *path = g_build_filename(directory, name, NULL);
        int rc = read_safetensors_file(catalog, path, error);
        if (rc < 0)
            return rc;
        if (!g_hash_table_contains(ranks, GUINT_TO_POINTER(numbers.rank)))
            g_hash_table_insert(ranks, GUINT_TO_POINTER(numbers.rank), g_string_new(NULL));
        GString *own = g_hash_table_lookup(ranks, GUINT_TO_POINTER(numbers.rank));
        g_string_append_printf(own, "%u,", numbers.file);
        g_hash_table_insert(files_of, catalog_source(catalog, path), own);
        g_hash_table_add(files, GUINT_TO_POINTER(numbers.file));
        file_count = numbers.files;
        catalog->ranks = MAX(catalog->ranks, numbers.rank);
    }
    catalog->ranks_unproven = true;
    int rc = check_present(ranks, catalog->ranks, directory, "shard", error);
    if (rc == 0)
        rc = check_present(files, file_count, directory, "shard-*-model", error);
    return rc < 0 ? rc : check_peers(catalog, files_of, error);
}
