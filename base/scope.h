/* Scope-bound cleanup, beside GLib's g_autofree and g_autoptr, and loops over its containers. */
#pragma once

#include <errno.h>
#include <glib.h>
#include <jansson.h>
#include <pthread.h>
#include <stdbool.h>
#include <unistd.h>

static inline void scope_close(int *fd)
{
    int saved = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = saved;
}

/* `auto_close int fd = ...;` Negative values, such as a returned errno, are left alone. */
#define auto_close __attribute__((cleanup(scope_close)))

/* Hands an auto_close descriptor to a new owner. */
static inline int steal_fd(int *fd)
{
    int stolen = *fd;
    *fd = -1;
    return stolen;
}

/* An assertion of a lock rule or an invariant, for test builds only. */
#ifdef CKPTFS_CHECKS
#define CHECK(condition) g_assert(condition)
#else
#define CHECK(condition) ((void)(false && (condition)))
#endif

pthread_mutex_t *scope_lock(pthread_mutex_t *mutex);
void scope_unlock(pthread_mutex_t *const *mutex);
/* For CHECK(): whether this thread is inside a LOCK_SCOPE of the mutex. */
bool lock_is_held(const pthread_mutex_t *mutex);

/* Holds a mutex until the end of the enclosing block. */
#define LOCK_SCOPE(mutex)                                                                        \
    __attribute__((cleanup(scope_unlock), unused)) pthread_mutex_t *G_PASTE(locked_, __LINE__) = \
        scope_lock(mutex)

/* g_atomic_rc_box_release_full(), in a form that ThreadSanitizer can follow. */
void box_release(void *box, GDestroyNotify clear);

/* The result of a system call as 0 or more, or a negative errno. */
static inline int or_errno(long result)
{
    return result < 0 ? -errno : (int)result;
}

/* FOR_EACH (struct unit, unit, array) visits a GPtrArray of non-NULL pointers to that type. The
 * array must not change meanwhile. */
#define FOR_EACH(type, item, array)                                                                \
    for (type * item, **item##_at = (type **)(array)->pdata;                                       \
         item##_at && item##_at < (type **)(array)->pdata + (array)->len && ((item) = *item##_at); \
         item##_at++)

/* The same over the values of a GHashTable. */
#define FOR_EACH_VALUE(type, item, table)                                          \
    for (type * item, *item##_at = scope_first_value(&(GHashTableIter){0}, table); \
         ((item) = scope_next_value((void *)item##_at));)

static inline void *scope_first_value(GHashTableIter *iterator, GHashTable *table)
{
    g_hash_table_iter_init(iterator, table);
    return iterator;
}

static inline gpointer scope_next_value(GHashTableIter *iterator)
{
    gpointer value;
    return g_hash_table_iter_next(iterator, NULL, &value) ? value : NULL;
}
