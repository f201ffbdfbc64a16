#include "cache/disk/index.h"

#include <lmdb.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

#include "base/crc32c.h"
#include "base/scope.h"

#define FIRST_MAP_SIZE ((size_t)16 << 20)
/* Every page that LMDB has read counts as the daemon's memory for as long as it is mapped. So the
 * map is made anew after this many changes. */
#define REMAP_AFTER 256
#define MAX_READERS 2048
/* Each stored value starts with a CRC32C, in hex, of its key and its text. */
#define SUM_DIGITS 8

struct index {
    char *directory;
    MDB_env *environment; /* NULL after a failure to reopen it */
    MDB_dbi table;
    size_t written; /* changes since the last remap; only for the thread that flushes */

    pthread_rwlock_t map_lock; /* shared by readers, exclusive to grow or reopen the map */
    pthread_mutex_t lock;      /* taken second; guards the two tables */
    GHashTable *pending;       /* key to value, or to NULL for a deletion */
    GHashTable *flushing;      /* the same, on its way to the disk */
};

static GHashTable *changes_new(void)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
}

static MDB_val text_value(const char *text)
{
    return (MDB_val){strlen(text), (void *)text};
}

static char *with_sum(const char *key, const char *value)
{
    uint32_t sum = crc32c_extend(crc32c_extend(0, key, strlen(key)), value, strlen(value));
    return g_strdup_printf("%08x%s", sum, value);
}

static int fail(struct error *error, int code, const char *what)
{
    return error_set(error, code > 0 ? -code : -EIO, "cannot %s the index: %s", what,
                     mdb_strerror(code));
}

static int open_environment(struct index *index, const char *directory)
{
    MDB_txn *transaction;
    int code = mdb_env_create(&index->environment);
    if (code == 0)
        code = mdb_env_set_mapsize(index->environment, FIRST_MAP_SIZE);
    if (code == 0)
        code = mdb_env_set_maxreaders(index->environment, MAX_READERS);
    if (code == 0)
        code = mdb_env_open(index->environment, directory, MDB_NOTLS, 0600);
    if (code == 0)
        code = mdb_txn_begin(index->environment, NULL, MDB_RDONLY, &transaction);
    if (code != 0)
        return code;
    code = mdb_dbi_open(transaction, NULL, 0, &index->table);
    mdb_txn_abort(transaction);
    return code;
}

int index_open(const char *directory, struct index **index, struct error *error)
{
    struct index *opened = g_new0(struct index, 1);

    pthread_rwlock_init(&opened->map_lock, NULL);
    pthread_mutex_init(&opened->lock, NULL);
    opened->directory = g_strdup(directory);
    opened->pending = changes_new();
    opened->flushing = changes_new();
    int code = open_environment(opened, directory);
    if (code != 0) {
        index_close(opened);
        return fail(error, code, "open");
    }
    *index = opened;
    return 0;
}

void index_close(struct index *index)
{
    if (index->environment)
        mdb_env_close(index->environment);
    g_hash_table_unref(index->pending);
    g_hash_table_unref(index->flushing);
    g_free(index->directory);
    g_free(index);
}

void index_put(struct index *index, const char *key, const char *value)
{
    LOCK_SCOPE(&index->lock);
    g_hash_table_insert(index->pending, g_strdup(key), g_strdup(value));
}

static int scan(struct index *index, const char *prefix, index_visitor *visit, void *context,
                struct error *error)
{
    MDB_txn *transaction;
    MDB_cursor *cursor = NULL;
    int code = index->environment
                   ? mdb_txn_begin(index->environment, NULL, MDB_RDONLY, &transaction)
                   : MDB_PANIC;
    if (code != 0)
        return fail(error, code, "read");
    code = mdb_cursor_open(transaction, index->table, &cursor);

    int rc = 0;
    MDB_val key = text_value(prefix);
    MDB_val value;
    for (MDB_cursor_op step = *prefix ? MDB_SET_RANGE : MDB_FIRST; code == 0 && rc == 0;
         step = MDB_NEXT) {
        code = mdb_cursor_get(cursor, &key, &value, step);
        g_autofree char *name = code == 0 ? g_strndup(key.mv_data, key.mv_size) : NULL;
        if (!name || !g_str_has_prefix(name, prefix))
            break;
        g_autofree char *text = g_strndup(value.mv_data, value.mv_size);
        g_autofree char *expected = with_sum(name, text + MIN(SUM_DIGITS, strlen(text)));
        if (g_str_equal(text, expected))
            rc = visit(context, name, text + SUM_DIGITS, error);
        else
            code = MDB_CORRUPTED;
    }
    if (cursor)
        mdb_cursor_close(cursor);
    mdb_txn_abort(transaction);
    return code == 0 || code == MDB_NOTFOUND ? rc : fail(error, code, "read");
}

int index_visit(struct index *index, const char *prefix, index_visitor *visit, void *context,
                struct error *error)
{
    pthread_rwlock_rdlock(&index->map_lock);
    int rc = scan(index, prefix, visit, context, error);
    pthread_rwlock_unlock(&index->map_lock);
    return rc;
}

static int count_entry(void *count, const char *key G_GNUC_UNUSED, const char *value G_GNUC_UNUSED,
                       struct error *error G_GNUC_UNUSED)
{
    ++*(size_t *)count;
    return 0;
}

static bool reads_whole(const char *directory)
{
    struct index *index = NULL;
    size_t count = 0;
    MDB_stat expected;
    int rc = index_open(directory, &index, NULL);
    if (rc != 0)
        return rc != -EIO;
    return index_visit(index, "", count_entry, &count, NULL) == 0 &&
           mdb_env_stat(index->environment, &expected) == 0 && expected.ms_entries == count;
}

bool index_is_sound(const char *directory)
{
    pid_t child = fork();
    if (child == 0) {
        signal(SIGSEGV, SIG_DFL);
        signal(SIGBUS, SIG_DFL);
        close(STDERR_FILENO);
        _exit(!reads_whole(directory));
    }
    int status = 0;
    return child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0 || status == 0;
}

struct lookup {
    const char *key;
    char *value;
};

static int take_exact(void *context, const char *key, const char *value,
                      struct error *error G_GNUC_UNUSED)
{
    struct lookup *lookup = context;
    if (g_str_equal(key, lookup->key))
        lookup->value = g_strdup(value);
    return 1;
}

char *index_get(struct index *index, const char *key)
{
    {
        LOCK_SCOPE(&index->lock);
        void *value;
        if (g_hash_table_lookup_extended(index->pending, key, NULL, &value) ||
            g_hash_table_lookup_extended(index->flushing, key, NULL, &value))
            return g_strdup(value);
    }
    struct lookup lookup = {key, NULL};
    (void)index_visit(index, key, take_exact, &lookup, NULL);
    return lookup.value;
}

static int collect_key(void *keys, const char *key, const char *value G_GNUC_UNUSED,
                       struct error *error G_GNUC_UNUSED)
{
    g_ptr_array_add(keys, g_strdup(key));
    return 0;
}

static void collect_changed(GHashTable *changes, const char *prefix, GPtrArray *keys)
{
    GHashTableIter at;
    void *key;
    for (g_hash_table_iter_init(&at, changes); g_hash_table_iter_next(&at, &key, NULL);)
        if (g_str_has_prefix(key, prefix))
            g_ptr_array_add(keys, g_strdup(key));
}

void index_delete_prefix(struct index *index, const char *prefix)
{
    g_autoptr(GPtrArray) keys = g_ptr_array_new_with_free_func(g_free);
    {
        LOCK_SCOPE(&index->lock);
        collect_changed(index->pending, prefix, keys);
        collect_changed(index->flushing, prefix, keys);
    }
    (void)index_visit(index, prefix, collect_key, keys, NULL);
    FOR_EACH (char, key, keys)
        index_put(index, key, NULL);
}

static int write_changes(struct index *index)
{
    MDB_txn *transaction;
    int code = mdb_txn_begin(index->environment, NULL, 0, &transaction);
    if (code != 0)
        return code;
    GHashTableIter at;
    void *name;
    void *text;
    g_hash_table_iter_init(&at, index->flushing);
    while ((code == 0 || code == MDB_NOTFOUND) && g_hash_table_iter_next(&at, &name, &text)) {
        MDB_val key = text_value(name);
        g_autofree char *stored = with_sum(name, text ? text : "");
        MDB_val value = text_value(stored);
        code = text ? mdb_put(transaction, index->table, &key, &value, 0)
                    : mdb_del(transaction, index->table, &key, NULL);
    }
    if (code == 0 || code == MDB_NOTFOUND)
        return mdb_txn_commit(transaction);
    mdb_txn_abort(transaction);
    return code;
}

static int remap(struct index *index, size_t growth)
{
    MDB_envinfo info;
    pthread_rwlock_wrlock(&index->map_lock);
    int code = mdb_env_info(index->environment, &info);
    if (code == 0)
        code = mdb_env_set_mapsize(index->environment, info.me_mapsize * growth);
    pthread_rwlock_unlock(&index->map_lock);
    return code;
}

/* After a failed write of its meta page, LMDB refuses every call until it is opened again. */
static int reopen(struct index *index)
{
    pthread_rwlock_wrlock(&index->map_lock);
    g_clear_pointer(&index->environment, mdb_env_close);
    int code = open_environment(index, index->directory);
    if (code != 0)
        g_clear_pointer(&index->environment, mdb_env_close);
    pthread_rwlock_unlock(&index->map_lock);
    return code;
}

static gboolean move_change(void *key, void *value, void *table)
{
    g_hash_table_insert(table, key, value);
    return true;
}

int index_flush(struct index *index, struct error *error)
{
    {
        LOCK_SCOPE(&index->lock);
        g_hash_table_foreach_steal(index->pending, move_change, index->flushing);
    }
    if (g_hash_table_size(index->flushing) == 0)
        return 0;
    int code = index->environment ? write_changes(index) : MDB_PANIC;
    if (code == MDB_PANIC && (code = reopen(index)) == 0)
        code = write_changes(index);
    while (code == MDB_MAP_FULL && remap(index, 2) == 0)
        code = write_changes(index);
    if (code != 0)
        return fail(error, code, "write");
    index->written += g_hash_table_size(index->flushing);
    if (index->written >= REMAP_AFTER) {
        index->written = 0;
        if (remap(index, 1) != 0)
            (void)reopen(index);
    }
    LOCK_SCOPE(&index->lock);
    g_hash_table_remove_all(index->flushing);
    return 0;
}
