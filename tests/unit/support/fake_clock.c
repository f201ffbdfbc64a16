#include "tests/unit/support/fake_clock.h"

#include "base/scope.h"

/* In the past, because a save that recovery finds is ordered by its ctime, which is real. It must
 * come after those that were sealed before. */
#define WALL_START (1700000000 * SECOND)
/* The cache takes a steady time of 0 for "long ago". */
#define STEADY_START DAY

int64_t fake_wall(void) __asm__("__wrap_clock_wall");
int64_t fake_steady(void) __asm__("__wrap_clock_steady");
void fake_sleep(int64_t duration) __asm__("__wrap_clock_sleep");
void fake_wait(pthread_cond_t *condition, pthread_mutex_t *mutex,
               int64_t duration) __asm__("__wrap_clock_wait");
int fake_statx(void) __asm__("__wrap_statx");

static int64_t elapsed;
static void (*meanwhile)(void);

void fake_clock_reset(void (*while_waiting)(void))
{
    elapsed = 0;
    meanwhile = while_waiting;
}

void fake_clock_advance(int64_t duration)
{
    elapsed += duration;
}

int64_t fake_wall(void)
{
    return WALL_START + elapsed;
}

int64_t fake_steady(void)
{
    return STEADY_START + elapsed;
}

void fake_sleep(int64_t duration)
{
    elapsed += MAX(duration, 0);
    if (meanwhile)
        meanwhile();
}

/* `mutex` must be that of the innermost LOCK_SCOPE. */
void fake_wait(pthread_cond_t *condition G_GNUC_UNUSED, pthread_mutex_t *mutex, int64_t duration)
{
    scope_unlock(&mutex);
    fake_sleep(duration);
    scope_lock(mutex);
}

/* Beside a file's real time of birth, its fake mtime would show it as brought in from elsewhere. */
int fake_statx(void)
{
    errno = ENOSYS;
    return -1;
}
