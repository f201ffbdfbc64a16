#include "base/parallel.h"

#include <sched.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "base/scope.h"

/* Neither the CPU nor the I/O priority is the lowest possible, so that uploads still make progress
 * on a busy machine. */
#define GENTLE_NICE 10
#define GENTLE_IO_PRIORITY (2 << 13 | 7) /* the last level of the best-effort class */
#define IO_PRIORITY_OF_THREAD 1

struct batch {
    size_t count;
    unsigned width;
    parallel_task *task;
    void *context;
    struct error *error; /* written by the thread that sets `result` */
    atomic_size_t next;
    atomic_int result;
};

static void *work(void *argument)
{
    struct batch *batch = argument;
    size_t index;
    while (batch->result == 0 && (index = batch->next++) < batch->count) {
        struct error error = {""};
        int none = 0;
        int rc = batch->task(batch->context, index, &error);
        if (rc < 0 && atomic_compare_exchange_strong(&batch->result, &none, rc) && batch->error)
            *batch->error = error;
    }
    return NULL;
}

static void run(struct batch *batch)
{
    g_autofree pthread_t *threads = g_new(pthread_t, batch->width);
    size_t started = 0;
    while (started + 1 < MIN(batch->count, batch->width) &&
           pthread_create(&threads[started], NULL, work, batch) == 0)
        started++;
    work(batch);
    while (started > 0)
        pthread_join(threads[--started], NULL);
}

int parallel_run(size_t count, unsigned width, parallel_task *task, void *context,
                 struct error *error)
{
    struct batch batch = {count, width, task, context, error, 0, 0};
    run(&batch);
    return batch.result;
}

/* On Linux these three settings apply to this thread only. */
void parallel_become_gentle(void)
{
    (void)setpriority(PRIO_PROCESS, 0, MAX(getpriority(PRIO_PROCESS, 0), GENTLE_NICE));
    /* A SCHED_BATCH thread does not preempt other threads when it wakes up. */
    (void)sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
    (void)syscall(SYS_ioprio_set, IO_PRIORITY_OF_THREAD, 0, GENTLE_IO_PRIORITY);
}

static void *run_gently(void *batch)
{
    parallel_become_gentle();
    run(batch);
    return NULL;
}

int parallel_run_gently(size_t count, unsigned width, parallel_task *task, void *context,
                        struct error *error)
{
    struct batch batch = {count, width, task, context, error, 0, 0};
    /* Use a new thread, because an unprivileged caller could not raise its priority again. */
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_gently, &batch) == 0)
        pthread_join(thread, NULL);
    else
        run(&batch);
    return batch.result;
}

unsigned parallel_connections(void)
{
    return CLAMP(4 * g_get_num_processors(), 32, 128);
}
