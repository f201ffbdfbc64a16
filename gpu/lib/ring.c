#include "ring.h"

#include <stdlib.h>

#include "slot.h"
#include "source.h"

struct queue {
    struct slot *head;
    struct slot *tail;
};

struct ring {
    struct job *job;
    struct queue copying; /* the calling thread's */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t slot_freed;
    pthread_cond_t slot_filled;
    struct slot *free; /* a stack, so that few buffers are allocated if copies keep up */
    struct queue filled;
    size_t next_piece;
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

/* This and the next two functions are called with `ring->lock` held. */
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

/* A free slot with the next piece, or NULL when there is no more to do. */
static struct slot *claim(struct ring *ring)
{
    const struct job *job = ring->job;
    while (ring->failure == 0 && ring->next_piece < job->plan.piece_count) {
        if (job->cancel && __atomic_load_n(job->cancel, __ATOMIC_RELAXED)) {
            stop(ring, -ECANCELED, "the read was cancelled");
        } else if (ring->free) {
            ring->free->piece = &job->plan.pieces[ring->next_piece++];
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
    while (started < wanted && pthread_create(&threads[started], NULL, fill, &ring) == 0)
        started++;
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
