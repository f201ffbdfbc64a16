/* A reader for each format. Each adds tensors to a catalog, and reads none of their bytes. */
#pragma once

#include "formats/export/catalog.h"
#include "formats/pickle.h"

/* Finds the format of the file or directory at `path`, and reads it. */
int read_checkpoint(struct catalog *catalog, const char *path, struct error *error);

/* One of the next two, by its extension. */
int read_weights_file(struct catalog *catalog, const char *path, struct error *error);
/* If it holds DTensors, the other ranks' files beside it are read too. */
int read_torch_file(struct catalog *catalog, const char *path, struct error *error);
int read_safetensors_file(struct catalog *catalog, const char *path, struct error *error);
/* One .metadata, whose shards lie in `directory`. */
int read_dcp_metadata(struct catalog *catalog, const char *directory, const char *path,
                      struct error *error);

/* `names` are the sorted entries of `directory`. */
int read_dcp(struct catalog *catalog, const char *directory, const GPtrArray *names,
             struct error *error);
int read_deepspeed(struct catalog *catalog, const char *directory, const GPtrArray *names,
                   struct error *error);
int read_safetensors_ranks(struct catalog *catalog, const char *directory, const GPtrArray *names,
                           struct error *error);

/* Serialized bytes are not looked into. Up to this many are taken for settings, not for weights. */
#define SMALL_BYTES 4096
#define OPAQUE_OBSTACLE "is a pickled object that holds arrays or bytes, which only Python can read"

#define DEEPSPEED_FILE ".*[-_](model|optim)_states\\.pt"
#define DCP_SHARD_NAME "__(\\d{1,7})_\\d+\\.distcp"
#define DCP_METADATA_NAME "(?:__(\\d{1,7}))?\\.metadata"
#define RANK_SAFETENSORS_NAME "shard-(\\d{1,7})-model-(\\d{1,7})-of-(\\d{1,7})\\.safetensors"

/* Whether two files are named as those of two ranks. */
bool torch_names_differ_in_rank(const char *left, const char *right);
/* False also if it cannot be read. */
bool torch_has_dtensors(const char *path);

/* Makes a piece PIECE_FOUND. Its source must be open. Thread-safe. */
int torch_find_piece(const struct tensor *tensor, struct piece *piece, struct error *error);
/* From a tuple or a torch.Size. False if it is neither, or past the limits. */
bool torch_shape(const struct pickle_value *value, struct shape *shape);
/* From torch.float32, torch.FloatStorage and the like, or NULL. */
const struct dtype *torch_dtype(const struct pickle_value *value);
/* Appends a dictionary's key or a list's index as str() would, or "?". */
void torch_append_key(GString *name, const struct pickle_value *key);
/* Turns a failure of pickle_read_large() into one of export's. */
int torch_pickle_failure(int rc, const struct source *source, struct error *error);
