#include "formats/export/reader.h"

#include <stdatomic.h>
#include <string.h>

#include "base/parallel.h"
#include "base/scope.h"
#include "formats/export/readers.h"

#define FINDERS 8
#define FETCHERS 16
/* A read that begins this near the last one goes on from it: the kernel sends them out of order. */
#define NEAR ((uint64_t)8 << 20)
#define AHEAD_STEP ((uint64_t)2 << 20)
#define AHEAD_MAX ((uint64_t)128 << 20)

struct span {
    const struct tensor *tensor;
    uint64_t start, end;
    pthread_mutex_t finding;
    bool is_found;
};

struct file {
    const struct output_file *output;
    struct span *spans;
    /* Under the reader's lock. */
    uint64_t streak; /* the bytes that have been read in order */
    uint64_t read_to, asked_to;
};

struct reader {
    const struct plan *plan;
    struct file *files;
    GThreadPool *fetchers;
    pthread_mutex_t lock;
    pthread_cond_t idle;
    unsigned pending;
    atomic_bool resting;
};

struct range {
    struct file *file;
    uint64_t offset, length;
};

static int find_piece(void *context, size_t index, struct error *error)
{
    const struct tensor *tensor = context;
    return torch_find_piece(tensor, tensor->pieces->pdata[index], error);
}

static int find_pieces(struct span *span, struct error *error)
{
    LOCK_SCOPE(&span->finding);
    int rc = span->is_found ? 0
                            : parallel_run(span->tensor->pieces->len, FINDERS, find_piece,
                                           (void *)span->tensor, error);
    span->is_found = rc == 0;
    return rc;
}

/* The first that ends after `offset`. */
static struct span *span_at(const struct file *file, uint64_t offset)
{
    unsigned low = 0;
    for (unsigned high = file->output->tensors->len; low < high;) {
        unsigned middle = low + (high - low) / 2;
        if (file->spans[middle].end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return &file->spans[low];
}

/* With no `out`, it only has the range fetched. */
static int read_tensors(const struct plan *plan, struct range range, char *out,
                        struct slab_buffers *buffers, struct error *error)
{
    uint64_t end = range.offset + range.length;
    for (uint64_t at = range.offset; at < end;) {
        struct span *span = span_at(range.file, at);
        const struct tensor *tensor = span->tensor;
        uint64_t length = MIN(end, span->end) - at;
        int rc = find_pieces(span, error)
                     ?: slab_read(tensor, plan_dtype(plan, tensor), at - span->start, length,
                                  out ? out + (at - range.offset) : NULL, buffers, error);
        if (rc < 0)
            return rc;
        at += length;
    }
    return 0;
}

static void fetch_range(void *item, void *context)
{
    g_autofree struct range *range = item;
    struct reader *reader = context;
    if (!reader->resting)
        (void)read_tensors(reader->plan, *range, NULL, NULL, &(struct error){""});
    LOCK_SCOPE(&reader->lock);
    if (--reader->pending == 0)
        pthread_cond_broadcast(&reader->idle);
}

/* It goes no further ahead than it has come, so that reading one tensor fetches little else. */
static void read_ahead(struct reader *reader, struct range range)
{
    struct file *file = range.file;
    uint64_t end = range.offset + range.length;
    LOCK_SCOPE(&reader->lock);
    bool in_order = range.offset <= file->read_to + NEAR && end + NEAR >= file->read_to;
    file->streak = in_order ? file->streak + range.length : 0;
    file->read_to = in_order ? MAX(file->read_to, end) : end;
    file->asked_to = in_order ? MAX(file->asked_to, end) : end;
    uint64_t size = output_file_size(file->output);
    uint64_t goal = MIN(end + MIN(file->streak, AHEAD_MAX), size);
    while (file->asked_to < goal && (goal - file->asked_to >= AHEAD_STEP || goal == size)) {
        struct range next = {file, file->asked_to, MIN(AHEAD_STEP, goal - file->asked_to)};
        file->asked_to += next.length;
        reader->pending++;
        g_thread_pool_push(reader->fetchers, g_memdup2(&next, sizeof next), NULL);
    }
}

int reader_read(struct reader *reader, unsigned file, uint64_t offset, uint64_t length, char *out,
                struct slab_buffers *buffers, struct error *error)
{
    const GString *head = reader->files[file].output->head;
    uint64_t in_head = offset < head->len ? MIN(length, head->len - offset) : 0;
    if (in_head > 0)
        memcpy(out, head->str + offset, in_head);
    struct range rest = {&reader->files[file], offset + in_head, length - in_head};
    if (rest.length > 0)
        read_ahead(reader, rest);
    return read_tensors(reader->plan, rest, out + in_head, buffers, error);
}

void reader_rest(struct reader *reader)
{
    LOCK_SCOPE(&reader->lock);
    reader->resting = true;
    while (reader->pending > 0)
        pthread_cond_wait(&reader->idle, &reader->lock);
    reader->resting = false;
    for (unsigned i = 0; i < reader->plan->files->len; i++)
        reader->files[i].streak = reader->files[i].asked_to = 0;
}

struct reader *reader_new(const struct plan *plan)
{
    struct reader *reader = g_new0(struct reader, 1);
    reader->plan = plan;
    reader->files = g_new0(struct file, plan->files->len);
    reader->fetchers = g_thread_pool_new(fetch_range, reader, FETCHERS, false, NULL);
    pthread_mutex_init(&reader->lock, NULL);
    pthread_cond_init(&reader->idle, NULL);
    for (unsigned i = 0; i < plan->files->len; i++) {
        const struct output_file *output = reader->files[i].output = plan->files->pdata[i];
        struct span *span = reader->files[i].spans = g_new(struct span, output->tensors->len);
        uint64_t at = output->head->len;
        FOR_EACH (struct tensor, tensor, output->tensors) {
            *span = (struct span){tensor, at, at + plan_bytes(plan, tensor),
                                  PTHREAD_MUTEX_INITIALIZER, false};
            at = span++->end;
        }
    }
    return reader;
}
