#include "base/pace.h"

#include "base/clock.h"
#include "base/scope.h"

#define FIRST_BACKOFF (50 * MILLISECOND)
#define LONGEST_BACKOFF (5 * SECOND)
/* A sender may catch up on this much unused time, so that sleeping too long does not lower the
 * rate. */
#define BURST (50 * MILLISECOND)
#define SLICES_A_SECOND 64

void pace_init(struct pace *pace, uint64_t rate)
{
    *pace = (struct pace){.rate = rate};
    pthread_mutex_init(&pace->mutex, NULL);
    clock_condition_init(&pace->wake);
}

void pace_destroy(struct pace *pace)
{
    pthread_cond_destroy(&pace->wake);
    pthread_mutex_destroy(&pace->mutex);
}

void pace_cancel(struct pace *pace)
{
    LOCK_SCOPE(&pace->mutex);
    pace->cancelled = true;
    pthread_cond_broadcast(&pace->wake);
}

static int wait_until(struct pace *pace, int64_t deadline)
{
    for (int64_t left; !pace->cancelled && (left = deadline - clock_steady()) > 0;)
        clock_wait(&pace->wake, &pace->mutex, left);
    return pace->cancelled ? -ECANCELED : 0;
}

int pace_sleep(struct pace *pace, int64_t duration)
{
    LOCK_SCOPE(&pace->mutex);
    return wait_until(pace, clock_steady() + duration);
}

int pace_admit(struct pace *pace, size_t bytes)
{
    if (!pace->rate)
        return pace->cancelled ? -ECANCELED : 0;
    LOCK_SCOPE(&pace->mutex);
    int64_t earliest = clock_steady() - BURST;
    int64_t cost = (int64_t)((double)bytes / (double)pace->rate * (double)SECOND);
    pace->booked_until = MAX(pace->booked_until, earliest) + cost;
    return wait_until(pace, pace->booked_until);
}

size_t pace_slice(const struct pace *pace, size_t wanted)
{
    return pace->rate ? MIN(wanted, pace->rate / SLICES_A_SECOND + 1) : wanted;
}

int64_t pace_backoff(unsigned failures)
{
    int64_t limit = MIN(FIRST_BACKOFF << MIN(failures, 10U), LONGEST_BACKOFF);
    return (int64_t)(g_random_double_range(0.25, 1) * (double)limit);
}
