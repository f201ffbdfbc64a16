/* Times and durations are int64_t nanoseconds. */
#pragma once

#include <pthread.h>
#include <stdint.h>
#include <time.h>

#define MILLISECOND INT64_C(1000000)
#define SECOND (1000 * MILLISECOND)
#define MINUTE (60 * SECOND)
#define HOUR (60 * MINUTE)
#define DAY (24 * HOUR)

/* Since the epoch: for what is stored or shown. */
int64_t clock_wall(void);
/* Monotonic: for deadlines and intervals. */
int64_t clock_steady(void);

int64_t clock_from_timespec(struct timespec time);
struct timespec clock_to_timespec(int64_t nanoseconds);

void clock_sleep(int64_t duration);
/* Every condition variable is made with this, so that its waits go by the steady clock. */
void clock_condition_init(pthread_cond_t *condition);
/* pthread_cond_wait for at most `duration`. */
void clock_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t duration);
