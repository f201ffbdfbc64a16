#include "ring.h"

#include <stdlib.h>

#include "slot.h"
#include "source.h"

/* A reader has a buffer on its stack, which a low `ulimit -s` would not hold. */
#define STACK_BYTES ((size_t)8 << 20)

struct queue {
    struct slot *head;
    struct slot *tail;
};

struct ring {
    struct job *job;
    struct queue copying; /* the calling thread's */

    pthread_mutex_t lock;      /* guards the rest */
    pthread_cond_t slot_freed; /* or a file opened */
    pthread_cond_t slot_filled;
    struct slot *free; /* a stack, so that few buffers are allocated if copies keep up */
    struct queue filled;
    size_t first_file; /* those before it have no pieces left */
    size_t readers;
    int failure;
    struct ckptfs_gpu_error *error;
};

static void enqueue(struct queue *queue, struct slot *slot)
{
    slot->next = NULL;
    *(queue->head ? &queue->tail->next : &queue->head) = slot;
    queue->tail = slot;
}

static struct slot *pop(struct slot **head)
{
    struct slot *slot = *head;
    if (slot)
        *head = slot->next;
    return slot;
}

/* This and the next three functions are called with `ring->lock` held. */
static void release(struct ring *ring, struct slot *slot)
{
    slot->next = ring->free;
    ring->free = slot;
    pthread_cond_signal(&ring->slot_freed);
}

static void stop(struct ring *ring, int code, const char *message)
{
    if (ring->failure == 0)
        ring->failure = fail(ring->error, code, "%s", message);
    pthread_cond_broadcast(&ring->slot_freed);
}

/* The first that has pieces left, and that no other reader is still opening; or NULL. */
static struct source *next_source(struct ring *ring)
{
    const struct job *job = ring->job;
    for (size_t i = ring->first_file; i < job->plan.file_count; i++) {
        struct source *source = &job->sources[i];
        if (source->next_piece == source->end_piece)
            ring->first_file += i == ring->first_file;
        else if (source->state != SOURCE_OPENING)
            return source;
    }
    return NULL;
}

/* A free slot with a piece whose file is open, or NULL when there is no more to do. It drops the
 * lock while it opens a file, which can take as long as a daemon takes to answer. */
static struct slot *claim(struct ring *ring)
{
    struct job *job = ring->job;
    while (ring->failure == 0) {
        struct source *source = next_source(ring);
        if (ring->first_file == job->plan.file_count)
            break;
        if (job->cancel && __atomic_load_n(job->cancel, __ATOMIC_RELAXED)) {
            stop(ring, -ECANCELED, "the read was cancelled");
        } else if (source && source->state == SOURCE_CLOSED) {
            source->state = SOURCE_OPENING;
            pthread_mutex_unlock(&ring->lock);
            source_open(job, source);
            pthread_mutex_lock(&ring->lock);
            source->state = SOURCE_OPEN;
            pthread_cond_broadcast(&ring->slot_freed);
        } else if (source && ring->free) {
            ring->free->piece = &job->plan.pieces[source->next_piece++];
            return pop(&ring->free);
        } else {
            pthread_cond_wait(&ring->slot_freed, &ring->lock);
        }
    }
    pthread_cond_broadcast(&ring->slot_freed);
    return NULL;
}

static void *fill(void *context)
{
    struct ring *ring = context;
    const struct ckptfs_gpu_loader *loader = ring->job->loader;
    bool to_gpu = loader_has_gpu(loader);
    struct ckptfs_gpu_error error;
    int rc = to_gpu ? cudart_select(&loader->cuda, loader->options.device, &error) : 0;
    if (to_gpu)
        cudart_set_capture_mode(&loader->cuda, cudaStreamCaptureModeRelaxed);
    pthread_mutex_lock(&ring->lock);
    for (struct slot *slot; rc == 0 && (slot = claim(ring));) {
        pthread_mutex_unlock(&ring->lock);
        rc = source_fill(ring->job, slot, &error);
        if (rc == 0 && !to_gpu)
            slot_copy_now(ring->job, slot);
        pthread_mutex_lock(&ring->lock);
        if (rc == 0 && to_gpu) {
            enqueue(&ring->filled, slot);
            pthread_cond_signal(&ring->slot_filled);
        } else {
            release(ring, slot);
        }
    }
    if (rc < 0)
        stop(ring, rc, error.message);
    ring->readers--;
    pthread_cond_signal(&ring->slot_filled);
    pthread_mutex_unlock(&ring->lock);
    return NULL;
}

/* Called with `ring->lock` held. It queues new copies before it waits for earlier ones, to keep the
 * GPU's copy engine busy. */
static void drain(struct ring *ring)
{
    while (ring->failure == 0 && (ring->readers > 0 || ring->filled.head || ring->copying.head)) {
        struct slot *filled = pop(&ring->filled.head);
        struct slot *oldest = filled ? NULL : pop(&ring->copying.head);
        if (!filled && !oldest) {
            pthread_cond_wait(&ring->slot_filled, &ring->lock);
            continue;
        }
        pthread_mutex_unlock(&ring->lock);
        struct ckptfs_gpu_error error;
        int rc = filled ? slot_start_copies(ring->job, filled, &error)
                        : slot_await_copies(ring->job, oldest, &error);
        pthread_mutex_lock(&ring->lock);
        if (rc < 0)
            stop(ring, rc, error.message);
        else if (filled)
            enqueue(&ring->copying, filled);
        else
            release(ring, oldest);
    }
}

int ring_run(struct job *job, struct ckptfs_gpu_error *error)
{
    struct ckptfs_gpu_loader *loader = job->loader;
    size_t wanted = MIN(loader->options.threads, job->plan.piece_count), started = 0;
    pthread_t *threads = calloc(loader->options.threads, sizeof *threads);
    if (!threads)
        return fail(error, -ENOMEM, "out of memory");
    struct ring ring = {.job = job,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .slot_freed = PTHREAD_COND_INITIALIZER,
                        .slot_filled = PTHREAD_COND_INITIALIZER,
                        .error = error};
    pthread_mutex_lock(&ring.lock);
    for (size_t i = loader->slot_count; i-- > 0;)
        release(&ring, &loader->slots[i]);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (started < wanted && pthread_create(&threads[started], &attributes, fill, &ring) == 0)
        started++;
    pthread_attr_destroy(&attributes);
    if (started == 0 && wanted > 0)
        stop(&ring, -EAGAIN, "cannot start a thread");
    ring.readers = started;
    drain(&ring);
    pthread_mutex_unlock(&ring.lock);

    for (size_t i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    free(threads);
    if (ring.failure < 0 && loader_has_gpu(loader))
        (void)cudart_check(&loader->cuda, loader->cuda.cudaStreamSynchronize(job->stream),
                           "wait for the stream", NULL);
    return ring.failure;
}
