#include "base/clock.h"

#include <glib.h>

static int64_t read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return clock_from_timespec(now);
}

int64_t clock_wall(void)
{
    return read_clock(CLOCK_REALTIME);
}

int64_t clock_steady(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

int64_t clock_from_timespec(struct timespec time)
{
    /* A file's time can be set past the year 2262, where nanoseconds overflow. */
    int64_t limit = INT64_MAX / SECOND - 1;
    return CLAMP(time.tv_sec, -limit, limit) * SECOND + time.tv_nsec;
}

struct timespec clock_to_timespec(int64_t nanoseconds)
{
    struct timespec time = {nanoseconds / SECOND, nanoseconds % SECOND};
    if (time.tv_nsec < 0) {
        time.tv_sec--;
        time.tv_nsec += SECOND;
    }
    return time;
}

void clock_sleep(int64_t duration)
{
    g_usleep((gulong)(MAX(duration, 0) / 1000));
}

void clock_condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void clock_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t duration)
{
    struct timespec until = clock_to_timespec(clock_steady() + duration);
    pthread_cond_timedwait(condition, mutex, &until);
}
