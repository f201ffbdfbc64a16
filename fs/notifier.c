#include "fs/notifier.h"

#include "base/clock.h"
#include "base/scope.h"

struct notice {
    fuse_ino_t id;
    char *name;
};

struct notifier {
    struct fuse_session *session;
    struct nodes *nodes;
    GThread *thread;

    pthread_mutex_t lock; /* guards the rest; taken after `nodes.lock` */
    pthread_cond_t changed;
    GQueue notices;
    uint64_t queued;
    uint64_t delivered;
    bool stopping;
};

/* Failures mean that the kernel has forgotten the node already, or that the mount has gone. */
static void deliver(struct fuse_session *session, const struct notice *notice)
{
    if (notice->name)
        fuse_lowlevel_notify_inval_entry(session, notice->id, notice->name, strlen(notice->name));
    else
        fuse_lowlevel_notify_inval_inode(session, notice->id, -1, 0);
}

static void *deliver_all(void *context)
{
    struct notifier *notifier = context;
    LOCK_SCOPE(&notifier->lock);
    for (;;) {
        g_autofree struct notice *notice = g_queue_pop_head(&notifier->notices);
        if (!notice && notifier->stopping)
            return NULL;
        if (!notice) {
            pthread_cond_wait(&notifier->changed, &notifier->lock);
            continue;
        }
        pthread_mutex_unlock(&notifier->lock);
        deliver(notifier->session, notice);
        g_free(notice->name);
        pthread_mutex_lock(&notifier->lock);
        notifier->delivered++;
        pthread_cond_broadcast(&notifier->changed);
    }
}

struct notifier *notifier_start(struct fuse_session *session, struct nodes *nodes)
{
    struct notifier *notifier = g_new0(struct notifier, 1);
    notifier->session = session;
    notifier->nodes = nodes;
    pthread_mutex_init(&notifier->lock, NULL);
    clock_condition_init(&notifier->changed);
    notifier->thread = g_thread_new("notifier", deliver_all, notifier);
    return notifier;
}

void notifier_stop(struct notifier *notifier)
{
    pthread_mutex_lock(&notifier->lock);
    notifier->stopping = true;
    pthread_cond_broadcast(&notifier->changed);
    pthread_mutex_unlock(&notifier->lock);
    g_thread_join(notifier->thread);
}

void notifier_free(struct notifier *notifier)
{
    pthread_cond_destroy(&notifier->changed);
    pthread_mutex_destroy(&notifier->lock);
    g_free(notifier);
}

static void enqueue(void *context, fuse_ino_t id, const char *name)
{
    struct notifier *notifier = context;
    LOCK_SCOPE(&notifier->lock);
    if (notifier->stopping)
        return;
    struct notice *notice = g_new(struct notice, 1);
    *notice = (struct notice){id, g_strdup(name)};
    g_queue_push_tail(&notifier->notices, notice);
    notifier->queued++;
    pthread_cond_broadcast(&notifier->changed);
}

void notifier_changed(void *context, const char *path, bool same_contents, const char *moved_to)
{
    struct notifier *notifier = context;
    if (moved_to)
        nodes_changed(notifier->nodes, moved_to, false, enqueue, notifier);
    if (!moved_to || !nodes_move(notifier->nodes, path, moved_to))
        nodes_changed(notifier->nodes, path, same_contents, enqueue, notifier);
}

void notifier_flush(struct notifier *notifier)
{
    int64_t expiry = clock_steady() + KERNEL_CACHE_SECONDS * SECOND;
    LOCK_SCOPE(&notifier->lock);
    uint64_t target = notifier->queued;
    for (int64_t left; notifier->delivered < target && (left = expiry - clock_steady()) > 0;)
        clock_wait(&notifier->changed, &notifier->lock, left);
}
