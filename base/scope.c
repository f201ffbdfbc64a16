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
