/* torch.distributed.checkpoint. Its .metadata is a pickle of three tables: each tensor's shape and
 * chunks; the keys that led to it before they were joined; and for each chunk a range of a file,
 * which holds a torch.save of that chunk. There are records for every tensor on every rank, so
 * they are made compact as the pickle is read. */
#include <inttypes.h>
#include <string.h>

#include "base/path.h"
#include "base/scope.h"
#include "formats/export/readers.h"
#include "formats/match.h"

#define MAX_CHUNKS 8000000
/* Real records have at most six, and this keeps lookups in a shared state short. */
#define MAX_FIELDS 16

/* A MetadataIndex. */
struct chunk_name {
    const char *tensor;
    unsigned first_offset; /* in `offsets` */
    unsigned rank;
};

/* A _StorageInfo. */
struct range {
    struct source *source;
    uint64_t start, length;
    bool is_transformed;
};

/* The pickle is left with numbers, which index these arrays. */
struct records {
    struct catalog *catalog;
    const char *directory;
    GPtrArray *tensors; /* NULL once the catalog has it */
    GArray *chunk_names;
    GArray *offsets;
    GArray *ranges;
    GStringChunk *strings;
    GHashTable *by_name;
    uint64_t chunk_count;
};

static void records_clear(struct records *records)
{
    g_ptr_array_unref(records->tensors);
    g_array_unref(records->chunk_names);
    g_array_unref(records->offsets);
    g_array_unref(records->ranges);
    g_string_chunk_free(records->strings);
    g_hash_table_unref(records->by_name);
}

static const struct pickle_value *state_of(const struct pickle_value *object)
{
    return object && object->kind == PICKLE_OBJECT ? object->object.state : NULL;
}

static const struct pickle_value *field(const struct pickle_value *object, const char *name)
{
    const struct pickle_value *state = state_of(object);
    return state && state->pairs && state->pairs->len <= 2 * MAX_FIELDS ? pickle_lookup(state, name)
                                                                        : NULL;
}

static int compare_offsets(const void *left, const void *right)
{
    const struct piece *piece = *(struct piece *const *)left;
    return memcmp(PIECE_OFFSETS(piece), PIECE_OFFSETS(*(struct piece *const *)right),
                  piece->rank * sizeof(uint64_t));
}

static bool add_chunks(struct records *records, const struct pickle_value *chunks,
                       struct tensor *tensor)
{
    const struct pickle_value *chunk = NULL;
    for (size_t i = 0; (chunk = pickle_item(chunks, i)); i++) {
        struct shape offsets;
        struct shape sizes;
        if (++records->chunk_count > MAX_CHUNKS ||
            !torch_shape(field(chunk, "offsets"), &offsets) ||
            !torch_shape(field(chunk, "sizes"), &sizes) || offsets.rank != tensor->shape.rank ||
            sizes.rank != tensor->shape.rank)
            return false;
        tensor_add_piece(tensor, offsets.sizes, sizes.sizes);
    }
    g_ptr_array_sort(tensor->pieces, compare_offsets);
    return true;
}

static int64_t digest_tensor(struct records *records, const struct pickle_value *object)
{
    const struct pickle_value *properties = field(object, "properties");
    const struct pickle_value *dtype = pickle_item(state_of(properties), 0);
    struct shape shape;
    g_autoptr(Tensor) tensor = tensor_new();
    if (tensor_describe(tensor, torch_dtype(dtype ? dtype : field(properties, "dtype")),
                        torch_shape(field(object, "size"), &shape) ? &shape : NULL) &&
        !add_chunks(records, field(object, "chunks"), tensor))
        return -1;
    g_ptr_array_add(records->tensors, g_steal_pointer(&tensor));
    return records->tensors->len - 1;
}

static int64_t digest_chunk_name(struct records *records, const struct pickle_value *object)
{
    g_autofree char *tensor = pickle_string(field(object, "fqn"));
    struct shape offsets;
    if (!tensor || records->chunk_names->len == MAX_CHUNKS)
        return -1;
    if (!torch_shape(field(object, "offset"), &offsets))
        offsets.rank = 0;
    struct chunk_name name = {g_string_chunk_insert_const(records->strings, tensor),
                              records->offsets->len, offsets.rank};
    g_array_append_vals(records->offsets, offsets.sizes, offsets.rank);
    return g_array_append_val(records->chunk_names, name)->len - 1;
}

static int64_t digest_range(struct records *records, const struct pickle_value *object)
{
    g_autofree char *name = pickle_string(field(object, "relative_path"));
    struct range range = {.is_transformed = pickle_item(field(object, "transform_descriptors"), 0)};
    if (!name || !path_is_plain(name) || !pickle_size(field(object, "offset"), &range.start) ||
        !pickle_size(field(object, "length"), &range.length) || records->ranges->len == MAX_CHUNKS)
        return -1;
    g_autofree char *path = g_build_filename(records->directory, name, NULL);
    range.source = catalog_source(records->catalog, path);
    return g_array_append_val(records->ranges, range)->len - 1;
}

static int64_t digest(void *records, const struct pickle_value *object)
{
    if (pickle_is_object(object, "TensorStorageMetadata"))
        return digest_tensor(records, object);
    if (pickle_is_object(object, "MetadataIndex"))
        return digest_chunk_name(records, object);
    return pickle_is_object(object, "_StorageInfo") ? digest_range(records, object) : -1;
}

static bool index_below(const struct pickle_value *value, unsigned count, uint64_t *index)
{
    return pickle_size(value, index) && *index < count;
}

static bool name_tensor(struct records *records, const struct pickle_value *key,
                        const struct pickle_value *value)
{
    uint64_t index = 0;
    if (pickle_is_object(value, "BytesStorageMetadata")) {
        if (records->tensors->len == MAX_CHUNKS)
            return false;
        index = records->tensors->len;
        struct tensor *bytes = tensor_new();
        bytes->is_opaque = true;
        g_ptr_array_add(records->tensors, bytes);
    } else if (!index_below(value, records->tensors->len, &index)) {
        return false;
    }
    struct tensor *tensor = records->tensors->pdata[index];
    if (tensor->name)
        return false;
    tensor->name = pickle_string(key);
    return tensor->name && g_hash_table_insert(records->by_name, tensor->name, tensor);
}

static bool nest_tensor(struct records *records, const struct pickle_value *key,
                        const struct pickle_value *keys)
{
    g_autofree char *name = pickle_string(key);
    struct tensor *tensor = name ? g_hash_table_lookup(records->by_name, name) : NULL;
    if (!tensor || !keys->items)
        return true;
    g_autoptr(GString) last = g_string_new(".");
    torch_append_key(last, keys->items->pdata[keys->items->len - 1]);
    if (g_str_has_suffix(name, last->str))
        tensor->nesting = strlen(name) - last->len;
    return true;
}

static struct piece *piece_at(const struct tensor *tensor, const uint64_t *offsets)
{
    for (unsigned low = 0, high = tensor->pieces->len; low < high;) {
        unsigned middle = low + (high - low) / 2;
        struct piece *piece = tensor->pieces->pdata[middle];
        int order =
            piece->rank ? memcmp(PIECE_OFFSETS(piece), offsets, piece->rank * sizeof *offsets) : 0;
        if (order < 0)
            low = middle + 1;
        else if (order > 0)
            high = middle;
        else
            return piece;
    }
    return NULL;
}

static bool place_chunk(struct records *records, const struct pickle_value *key,
                        const struct pickle_value *value)
{
    uint64_t name_index = 0;
    uint64_t range_index = 0;
    if (!index_below(key, records->chunk_names->len, &name_index) ||
        !index_below(value, records->ranges->len, &range_index))
        return false;
    const struct chunk_name *name =
        &g_array_index(records->chunk_names, struct chunk_name, name_index);
    const struct range *range = &g_array_index(records->ranges, struct range, range_index);
    struct tensor *tensor = g_hash_table_lookup(records->by_name, name->tensor);
    if (tensor && tensor->is_opaque && range->length > SMALL_BYTES)
        tensor->obstacle = OPAQUE_OBSTACLE;
    if (!tensor || tensor->is_opaque || tensor->shape.rank != name->rank)
        return true;
    struct piece *piece =
        piece_at(tensor, &g_array_index(records->offsets, uint64_t, name->first_offset));
    if (!piece)
        return true;
    if (range->is_transformed)
        tensor->obstacle = "was saved through a DCP stream extension, such as compression";
    piece->source = range->source;
    piece->place = PIECE_IN_ZIP;
    piece->start = range->start;
    piece->span = range->length;
    return true;
}

typedef bool pair_reader(struct records *records, const struct pickle_value *key,
                         const struct pickle_value *value);

static bool read_table(struct records *records, const struct pickle_value *table,
                       pair_reader *read_pair)
{
    if (!table || (table->kind != PICKLE_DICT && !table->pairs))
        return false;
    for (unsigned i = 0; table->pairs && i < table->pairs->len; i += 2)
        if (!read_pair(records, table->pairs->pdata[i], table->pairs->pdata[i + 1]))
            return false;
    return true;
}

static int read_tables(struct records *records, const struct pickle_value *metadata,
                       const char *path, struct error *error)
{
    /* Early checkpoints carry no version. */
    const struct pickle_value *version = field(metadata, "version");
    g_autofree char *text = pickle_string(version);
    if (version && version->kind != PICKLE_NONE && !(text && match_whole("1\\.0\\.\\d+", text)))
        return error_set(error, EXPORT_UNSUPPORTED,
                         "%s is of DCP version %.40s, and only 1.0 is known", path,
                         text ? text : "?");
    if (!read_table(records, field(metadata, "state_dict_metadata"), name_tensor) ||
        !read_table(records, field(metadata, "storage_data"), place_chunk))
        return error_set(
            error, EXPORT_UNSUPPORTED,
            "%s is not metadata as DCP's FileSystemWriter writes it, or lists over %d shards", path,
            MAX_CHUNKS);
    records->catalog->is_dcp = true;
    records->catalog->is_flat |= !read_table(records, field(metadata, "planner_data"), nest_tensor);

    int rc = 0;
    for (unsigned i = 0; rc == 0 && i < records->tensors->len; i++) {
        const struct tensor *tensor = records->tensors->pdata[i];
        if (tensor->name && (!tensor->is_opaque || tensor->obstacle))
            rc = catalog_add(records->catalog, g_steal_pointer(&records->tensors->pdata[i]), error);
    }
    return rc;
}

int read_dcp_metadata(struct catalog *catalog, const char *directory, const char *path,
                      struct error *error)
{
    struct source *source = catalog_source(catalog, path);
    g_autoptr(GBytes) bytes = NULL;
    int rc = source_read_whole(source, PICKLE_LARGE_SIZE, &bytes, error);
    if (rc < 0)
        return rc;
    __attribute__((cleanup(records_clear))) struct records records = {
        .catalog = catalog,
        .directory = directory,
        .tensors = g_ptr_array_new_with_free_func((GDestroyNotify)tensor_free),
        .chunk_names = g_array_new(false, false, sizeof(struct chunk_name)),
        .offsets = g_array_sized_new(false, false, sizeof(uint64_t), 1),
        .ranges = g_array_new(false, false, sizeof(struct range)),
        .strings = g_string_chunk_new(4096),
        .by_name = g_hash_table_new(g_str_hash, g_str_equal),
    };
    g_autoptr(Pickle) pickle = NULL;
    rc = pickle_read_large(bytes, &(struct pickle_digester){digest, &records}, &pickle);
    if (rc < 0)
        return torch_pickle_failure(rc, source, error);
    return read_tables(&records, pickle_root(pickle), path, error);
}

int read_dcp(struct catalog *catalog, const char *directory, const GPtrArray *names,
             struct error *error)
{
    bool has_whole = false;
    bool has_own = false;
    unsigned ranks = 0;
    FOR_EACH (char, name, names) {
        g_autofree char *own = match_group("__(\\d{1,7})\\.metadata", name);
        g_autofree char *shard = match_group(DCP_SHARD_NAME, name);
        /* A rank with nothing to save leaves a file that no metadata names. */
        g_autofree char *path = g_build_filename(directory, name, NULL);
        if (own || shard)
            catalog_source(catalog, path);
        has_whole |= g_str_equal(name, ".metadata");
        has_own |= own != NULL;
        if (own || shard)
            ranks = MAX(ranks, (unsigned)g_ascii_strtoull(own ? own : shard, NULL, 10) + 1);
    }
    if (has_whole || !has_own) {
        g_autofree char *path = g_build_filename(directory, ".metadata", NULL);
        return read_dcp_metadata(catalog, directory, path, error);
    }
    /* Saved with use_collectives=False. */
    catalog->ranks = ranks;
    int rc = 0;
    for (unsigned rank = 0; rc == 0 && rank < ranks; rank++) {
        g_autofree char *path = g_strdup_printf("%s/__%u.metadata", directory, rank);
        rc = read_dcp_metadata(catalog, directory, path, error);
    }
    return rc;
}
