/* Messages are the small JSON objects through which the nodes of a job talk. All of them lie under
 * JOB_FOLDER and carry the archive's version. Every call blocks on the store. */
#pragma once

#include "backends/archive/record.h"

#define MESSAGE_MAX_SIZE ((size_t)4 << 20)
#define JOB_MAX_NODES 16384

/* The folder of a run's board, roll call and requests. The caller frees it. */
char *message_run_folder(const char *run);
/* "FOLDER/RANK.ENDING". The caller frees it. */
char *message_rank_key(const char *folder, unsigned rank, const char *ending);
/* The ending of such a key, borrowed, or NULL unless its rank is below `nodes`. */
const char *message_parse_rank(const char *key, unsigned nodes, unsigned *rank);

/* `*json`, an untrusted object, and `*etag` are the caller's. `etag` may be NULL. */
int message_read(struct store *store, const char *key, json_t **json, char **etag,
                 struct error *error);
/* Takes `json`. */
int message_write(struct store *store, const char *key, json_t *json, struct error *error);
/* The same, but only if the stored message still has `*etag`, or is absent if `*etag` is NULL. On
 * success, `*etag` is replaced with the new one. */
int message_replace(struct store *store, const char *key, json_t *json, char **etag,
                    struct error *error);

/* The caller unrefs `*objects`, an array of struct store_object, even after a failure. */
int message_list(struct store *store, const char *folder, GPtrArray **objects, struct error *error);
int message_remove_all(struct store *store, const GPtrArray *objects, struct error *error);

/* "rank 3 (gpu-17)", or "ranks 1, 4, 5 and 12 more". `names` has each rank's node, and may be NULL
 * or short. The caller frees the result. */
char *message_name_ranks(const GArray *ranks, const GPtrArray *names);
