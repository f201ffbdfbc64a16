#include "cache/adopt/judge.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/parallel.h"
#include "cache/model/foreign.h"
#include "cache/seal/draft.h"
#include "cache/seal/evidence.h"
#include "formats/sample.h"

#define SAMPLE_WIDTH 8

struct sampler {
    struct store *store;
    const GPtrArray *entries;
    int stage_fd;
};

struct range {
    struct store *store;
    const struct entry *entry;
    int fd;
    uint64_t offset;
};

static int write_range(void *context, uint64_t position, const void *data, size_t length)
{
    const struct range *range = context;
    return file_write_exactly(range->fd, data, length, range->offset + position);
}

static int read_range(void *context, int fd, uint64_t offset, uint64_t length, struct error *error)
{
    struct range *range = context;
    range->fd = fd;
    range->offset = offset;
    return range->store->ops->read(range->store, range->entry->key, range->entry->etag, offset,
                                   length, write_range, range, error);
}

static int sample_entry(void *context, size_t index, struct error *error)
{
    const struct sampler *sampler = context;
    struct entry *entry = sampler->entries->pdata[index];
    if (entry->type != ENTRY_FILE)
        return 0;
    auto_close int fd =
        file_open_beneath(sampler->stage_fd, entry->path, O_RDWR | O_CREAT | O_EXCL, 0600);
    if (fd < 0)
        return error_system(error, fd, "cannot make a sample of %s", entry->path);
    int rc = sample_fill(fd, entry->path, entry->size, read_range,
                         &(struct range){.store = sampler->store, .entry = entry}, error);
    entry->cold = rc == STORE_COLD;
    struct timespec time = clock_to_timespec(entry->mtime);
    (void)futimens(fd, (struct timespec[]){time, time});
    if (rc == -ESTALE || rc == -ENOENT)
        return error_set(error, OBJECT_GONE, "%s has just changed", entry->key);
    return entry->cold ? 0 : rc;
}

int judge_sample(struct cache *cache, struct candidate *candidate, const struct stage *stage,
                 struct error *error)
{
    const GPtrArray *entries = candidate->manifest->entries;
    FOR_EACH (struct entry, entry, entries)
        if (entry->type == ENTRY_DIRECTORY && mkdirat(stage->fd, entry->path, 0700) < 0)
            return error_system(error, -errno, "cannot make a sample of %s", entry->path);
    return parallel_run(entries->len, SAMPLE_WIDTH, sample_entry,
                        &(struct sampler){cache->store, entries, stage->fd}, error);
}

/* The other saves of its series that have a record, or are about to get one, by step. */
static GPtrArray *find_neighbours(struct cache *cache, const struct candidate *candidate,
                                  const GPtrArray *before)
{
    GPtrArray *neighbours = manifest_array_new();
    const char *name = candidate->manifest->series;
    if (!name)
        return neighbours;
    for (guint i = before->len; i-- > 0;) {
        const struct candidate *other = before->pdata[i];
        if (!g_str_equal(other->directory, candidate->directory))
            break;
        if (other->outcome <= OUTCOME_DOUBTFUL && g_strcmp0(other->manifest->series, name) == 0)
            g_ptr_array_add(neighbours, manifest_ref(other->manifest));
    }
    LOCK_SCOPE(&cache->lock);
    foreign_add_neighbours(cache, candidate->directory, name, neighbours);
    return neighbours;
}

/* The last whole save before it. A doubtful one after that counts too: two saves in a row that lack
 * the same files show a change of layout. */
static GPtrArray *find_precedents(const struct manifest *manifest, const GPtrArray *neighbours)
{
    GPtrArray *precedents = manifest_array_new();
    for (guint i = neighbours->len; i-- > 0;) {
        struct manifest *other = neighbours->pdata[i];
        if (other->step >= manifest->step || other->partial)
            continue;
        if (precedents->len == 0 || !manifest_doubt(other))
            g_ptr_array_insert(precedents, 0, manifest_ref(other));
        if (!manifest_doubt(other))
            break;
    }
    return precedents;
}

int judge_save(struct cache *cache, struct candidate *candidate, const struct stage *stage,
               const GPtrArray *before)
{
    struct manifest *manifest = candidate->manifest;
    g_autoptr(GPtrArray) neighbours = find_neighbours(cache, candidate, before);
    g_autoptr(GPtrArray) precedents = find_precedents(manifest, neighbours);
    auto_draft struct draft draft = {.names = g_ptr_array_new(),
                                     .manifest = manifest_ref(manifest),
                                     .marks.stubs = g_hash_table_new(NULL, NULL)};
    FOR_EACH (struct entry, entry, manifest->entries) {
        if (!strchr(entry->path, '/'))
            g_ptr_array_add(draft.names, entry->path);
        if (entry->cold)
            g_hash_table_add(draft.marks.stubs, entry);
    }
    const struct manifest *usual = precedents->len > 0 ? precedents->pdata[0] : NULL;
    auto_inspection struct inspection inspection = {0};
    int rc = draft_inspect_at(&draft, stage->fd, usual ? usual->layout : NULL, &inspection);
    if (rc < 0)
        return rc;

    manifest->order = foreign_order(manifest, neighbours);
    if (!candidate->why && inspection.verdict >= VERDICT_UNFINISHED) {
        candidate->outcome = OUTCOME_TORN;
        GString *text = g_string_new(inspection.reason ?: "it is incomplete");
        g_string_replace(text, "waiting for", "it lacks", 1);
        candidate->why = g_string_free(text, false);
    }
    if (candidate->why)
        return 0;
    if (!inspection.marker)
        evidence_judge(manifest, &inspection, precedents);
    candidate->outcome = manifest_doubt(manifest) ? OUTCOME_DOUBTFUL : OUTCOME_ADOPTED;
    candidate->why = g_strdup(manifest_doubt(manifest));
    if (!candidate->why && g_hash_table_size(draft.marks.stubs) > 0)
        candidate->why = g_strdup("it is cold, so only its names were checked");
    return 0;
}
