#include "fs/loans.h"

#include <fcntl.h>

#include "base/clock.h"
#include "base/scope.h"

/* A smaller file is read through the mount in less time than a loan takes. */
#define LARGE_FILE ((off_t)1 << 20)
/* For descriptors and mappings that outlive the mount's own, whose end the kernel does not report.
 */
#define COLLECT_PERIOD (50 * MILLISECOND)

static struct {
    /* Held while a loan for writing begins or ends. Taken before `nodes.lock`. */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    GPtrArray *writing; /* references to handles */
    GThread *collector;
    bool stopping;

    _Atomic uint64_t files_read;
    _Atomic uint64_t files_written;
} loans = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* With `nodes.lock`. The mount's page cache and the backing file's would differ if some of a file's
 * descriptors were lent and others were not, which matters once any of them writes. */
static bool would_mix(const struct handle *handle)
{
    if (node_is_lent(handle->node))
        return false;
    for (const GList *at = handle->node->open.handles.head; at; at = at->next) {
        const struct handle *other = at->data;
        if (other != handle && !other->lent && (other->writes || handle->writes))
            return true;
    }
    return false;
}

/* With `nodes.lock`. */
static bool has_lent_reader(const struct node *node)
{
    for (const GList *at = node->open.handles.head; at; at = at->next)
        if (((const struct handle *)at->data)->lent && !((const struct handle *)at->data)->writes)
            return true;
    return false;
}

/* Logs and databases stay with the mount, where programs without the library can share them. So
 * does what a shell opens for other programs, since only this one would have the shadow. */
static bool writes_whole_file(int flags)
{
    return flags & (O_TRUNC | O_EXCL) && !(flags & O_APPEND) && flags & O_CLOEXEC;
}

/* Its owner could change a file's mark through a writable descriptor, and so only the user who can
 * reach the cache anyway may have one. */
static bool may_lend(const struct request *request, const struct handle *handle)
{
    return !handle->backing_id && (!handle->writes || request->call.uid == geteuid());
}

bool loan_is_offered(const struct request *request, struct handle *handle, int flags)
{
    struct stat backing;
    if (!may_lend(request, handle) || !cache_file_is_local(handle->file) ||
        fstat(cache_file_fd(handle->file), &backing) < 0)
        return false;
    LOCK_SCOPE(&handle->nodes->lock);
    return !would_mix(handle) &&
           (node_is_lent(handle->node) || has_lent_reader(handle->node) ||
            (handle->writes ? writes_whole_file(flags) : backing.st_size >= LARGE_FILE));
}

/* With `loans.lock`. */
static bool is_writing(const struct node *node)
{
    FOR_EACH (struct handle, handle, loans.writing)
        if (handle->node == node)
            return true;
    return false;
}

static bool begin(struct handle *handle)
{
    LOCK_SCOPE(&handle->nodes->lock);
    if (handle->lent || would_mix(handle))
        return false;
    handle->lent = true;
    if (handle->writes)
        handle->node->open.lent_until = INT64_MAX;
    return true;
}

static int lend_to_write(const struct request *request, struct handle *handle)
{
    int fd;
    {
        LOCK_SCOPE(&loans.lock);
        if (!begin(handle))
            return -EBUSY;
        g_ptr_array_add(loans.writing, handle_hold(handle));
        pthread_cond_signal(&loans.wake);
        fd = cache_file_lend_to_write(handle->file);
    }
    handle->swapping = fd >= 0;
    loans.files_written += fd >= 0;
    (void)fuse_lowlevel_notify_inval_inode(request->fs->session,
                                           nodes_id(request->nodes, handle->node), -1, 0);
    return fd;
}

int loan_make(const struct request *request, struct handle *handle, bool to_guest)
{
    if (!may_lend(request, handle) || (handle->writes && to_guest))
        return -EPERM;
    if (handle->writes)
        return lend_to_write(request, handle);
    auto_close int fd = cache_file_lend(handle->file, to_guest);
    if (fd < 0 || !begin(handle))
        return fd < 0 ? fd : -EBUSY;
    loans.files_read++;
    return steal_fd(&fd);
}

bool loan_is_swapping(struct handle *handle)
{
    if (!atomic_exchange(&handle->swapping, false))
        return false;
    LOCK_SCOPE(&loans.lock);
    return cache_file_is_lent(handle->file);
}

/* With `loans.lock`. A NULL `node` stands for all. The caller unrefs the result once it has
 * unlocked, which closes the handles. */
static GPtrArray *take_returned(const struct node *node)
{
    GPtrArray *returned = g_ptr_array_new_with_free_func((GDestroyNotify)handle_close);
    for (guint i = loans.writing->len; i-- > 0;) {
        struct handle *handle = loans.writing->pdata[i];
        if ((node && handle->node != node) || cache_file_is_lent(handle->file))
            continue;
        g_ptr_array_add(returned, g_ptr_array_steal_index_fast(loans.writing, i));
        LOCK_SCOPE(&handle->nodes->lock);
        if (!is_writing(handle->node))
            handle->node->open.lent_until = clock_steady();
    }
    return returned;
}

void loans_collect(struct node *node)
{
    if (!node_is_lent(node))
        return;
    G_GNUC_UNUSED g_autoptr(GPtrArray) returned = NULL;
    LOCK_SCOPE(&loans.lock);
    returned = take_returned(node);
}

static void *collect_all(G_GNUC_UNUSED void *context)
{
    for (;;) {
        G_GNUC_UNUSED g_autoptr(GPtrArray) returned = NULL;
        LOCK_SCOPE(&loans.lock);
        while (loans.writing->len == 0 && !loans.stopping)
            pthread_cond_wait(&loans.wake, &loans.lock);
        if (loans.stopping)
            return NULL;
        clock_wait(&loans.wake, &loans.lock, COLLECT_PERIOD);
        returned = take_returned(NULL);
    }
}

void loans_start(void)
{
    clock_condition_init(&loans.wake);
    loans.writing = g_ptr_array_new();
    loans.collector = g_thread_new("loans", collect_all, NULL);
}

void loans_stop(void)
{
    pthread_mutex_lock(&loans.lock);
    loans.stopping = true;
    pthread_cond_signal(&loans.wake);
    pthread_mutex_unlock(&loans.lock);
    g_thread_join(loans.collector);
    LOCK_SCOPE(&loans.lock);
    g_ptr_array_set_size(loans.writing, 0);
}

json_t *loans_describe(void)
{
    LOCK_SCOPE(&loans.lock);
    return json_pack("{sI sI si}", "files_read", (json_int_t)loans.files_read, "files_written",
                     (json_int_t)loans.files_written, "writing", (int)loans.writing->len);
}
