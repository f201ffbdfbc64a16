#include "base/scope.h"

#define MAX_NESTING 16

static _Thread_local const pthread_mutex_t *held[MAX_NESTING];
static _Thread_local unsigned nesting;

pthread_mutex_t *scope_lock(pthread_mutex_t *mutex)
{
    g_assert(nesting < MAX_NESTING);
    pthread_mutex_lock(mutex);
    held[nesting++] = mutex;
    return mutex;
}

void scope_unlock(pthread_mutex_t *const *mutex)
{
    nesting--;
    pthread_mutex_unlock(*mutex);
}

bool lock_is_held(const pthread_mutex_t *mutex)
{
    for (unsigned i = 0; i < nesting; i++)
        if (held[i] == mutex)
            return true;
    return false;
}

#ifdef __SANITIZE_THREAD__
#include <errno.h>
#include <sanitizer/tsan_interface.h>

/* GLib makes these on first use, under locks that ThreadSanitizer cannot see. If one thread made
 * them, it would report every other thread that reads them. */
__attribute__((constructor)) static void fill_glib_caches(void)
{
    for (int code = 0; code <= EHWPOISON; code++)
        (void)*(volatile const char *)g_strerror(code);
    (void)g_get_home_dir();
    (void)g_get_host_name();
    g_time_zone_unref(g_time_zone_new_utc());
}

static _Thread_local GDestroyNotify wanted_clear;

static void acquire_and_clear(void *box)
{
    __tsan_acquire(box);
    wanted_clear(box);
}
#endif

void box_release(void *box, GDestroyNotify clear)
{
#ifdef __SANITIZE_THREAD__
    __tsan_release(box);
    wanted_clear = clear;
    clear = acquire_and_clear;
#endif
    g_atomic_rc_box_release_full(box, clear);
}
