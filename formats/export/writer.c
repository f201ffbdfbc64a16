/* The files are created at their full size, so that a lack of room shows before any work is done.
 * Threads then find each piece, and after that write the slabs, both in the output's order. */
#include "formats/export/writer.h"

#include <fcntl.h>
#include <string.h>

#include "base/file.h"
#include "base/parallel.h"
#include "base/scope.h"
#include "formats/export/readers.h"
#include "formats/export/slab.h"

/* They mostly wait for a disk or an archive, so this doesn't follow the number of cores. With
 * SLAB_BYTES it sets the memory that is used. */
#define THREADS 12

struct writer {
    const struct plan *plan;
    const struct export_options *options;
    GArray *fds;        /* of the output's files and folders */
    GArray *placements; /* struct placement */
    uint64_t total;     /* bytes of all placements */

    pthread_mutex_t lock; /* for the rest, and for calls of options->progress */
    unsigned tensor;      /* with `part`, the next piece or slab to take */
    uint64_t part;
    uint64_t done;
    bool failed;
};

static void writer_clear(struct writer *writer)
{
    g_array_unref(writer->fds);
    g_array_unref(writer->placements);
}

static void place(struct writer *writer, const struct tensor *tensor, int fd, uint64_t start)
{
    struct placement placement = {tensor, plan_dtype(writer->plan, tensor), fd, start,
                                  !writer->options->no_sync};
    g_array_append_val(writer->placements, placement);
    writer->total += plan_bytes(writer->plan, tensor);
}

/* Those above the file `name`. They are synced with the files. */
static int create_folders(struct writer *writer, int directory_fd, const char *name,
                          struct error *error)
{
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/')) {
        g_autofree char *folder = g_strndup(name, (size_t)(slash - name));
        int rc = or_errno(mkdirat(directory_fd, folder, 0777));
        if (rc == -EEXIST)
            continue;
        int fd = rc < 0 ? rc : open_one_of_many(directory_fd, folder, O_RDONLY | O_DIRECTORY);
        if (fd < 0)
            return error_system(error, fd, "cannot create %s", folder);
        g_array_append_val(writer->fds, fd);
    }
    return 0;
}

static int create(struct writer *writer, int directory_fd, const char *name, uint64_t size,
                  struct error *error)
{
    int rc = create_folders(writer, directory_fd, name, error);
    if (rc < 0)
        return rc;
    int fd = open_one_of_many(directory_fd, name, O_WRONLY | O_CREAT | O_EXCL);
    if (fd < 0)
        return error_system(error, fd, "cannot create %s", name);
    g_array_append_val(writer->fds, fd);
    if (size > 0 && TEMP_FAILURE_RETRY(fallocate(fd, 0, 0, (off_t)size)) < 0 && errno != EOPNOTSUPP)
        return error_system(error, -errno, "cannot make room for %s", name);
    return fd;
}

static int begin_file(struct writer *writer, int directory_fd, const struct output_file *file,
                      struct error *error)
{
    int fd = create(writer, directory_fd, file->name, output_file_size(file), error);
    if (fd < 0)
        return fd;
    uint64_t start = file->head->len;
    FOR_EACH (struct tensor, tensor, file->tensors) {
        place(writer, tensor, fd, start);
        start += plan_bytes(writer->plan, tensor);
    }
    int rc = file_write_exactly(fd, file->head->str, file->head->len, 0);
    return rc < 0 ? error_system(error, rc, "cannot write %s", file->name) : 0;
}

/* One pass over the parts of every tensor. */
struct pass {
    struct writer *writer;
    uint64_t (*count)(const struct tensor *tensor);
    int (*work)(const struct placement *placement, uint64_t part, struct slab_buffers *buffers,
                uint64_t *bytes, struct error *error);
};

static const struct placement *take_part(const struct pass *pass, uint64_t *part)
{
    struct writer *writer = pass->writer;
    LOCK_SCOPE(&writer->lock);
    for (; !writer->failed && writer->tensor < writer->placements->len;
         writer->tensor++, writer->part = 0) {
        const struct placement *placement =
            &g_array_index(writer->placements, struct placement, writer->tensor);
        if (writer->part < pass->count(placement->tensor)) {
            *part = writer->part++;
            return placement;
        }
    }
    return NULL;
}

static int finish_part(struct writer *writer, int rc, uint64_t bytes, struct error *error)
{
    const struct export_options *options = writer->options;
    LOCK_SCOPE(&writer->lock);
    writer->done += bytes;
    if (rc == 0 && !writer->failed && options->progress) {
        rc = options->progress(options->context, writer->done, writer->total);
        if (rc < 0)
            error_system(error, rc, "stopped");
    }
    writer->failed |= rc < 0;
    return rc;
}

static int run_thread(void *context, G_GNUC_UNUSED size_t thread, struct error *error)
{
    const struct pass *pass = context;
    __attribute__((cleanup(slab_buffers_clear))) struct slab_buffers buffers = {0};
    const struct placement *placement = NULL;
    uint64_t part = 0;
    int rc = 0;
    while (rc == 0 && (placement = take_part(pass, &part))) {
        uint64_t bytes = 0;
        rc = pass->work(placement, part, &buffers, &bytes, error);
        rc = finish_part(pass->writer, rc, bytes, error);
    }
    return rc;
}

static int run_pass(struct pass pass, struct error *error)
{
    pass.writer->tensor = 0;
    return parallel_run(THREADS, THREADS, run_thread, &pass, error);
}

static uint64_t count_pieces(const struct tensor *tensor)
{
    return tensor->pieces->len;
}

static int find_piece(const struct placement *placement, uint64_t part,
                      G_GNUC_UNUSED struct slab_buffers *buffers, G_GNUC_UNUSED uint64_t *bytes,
                      struct error *error)
{
    return torch_find_piece(placement->tensor, placement->tensor->pieces->pdata[part], error);
}

static int conclude(struct writer *writer, struct error *error)
{
    FOR_EACH_VALUE (struct source, source, writer->plan->catalog->sources) {
        int rc = source->fd < 0 ? 0 : source_check_unchanged(source, true, error);
        if (rc < 0)
            return rc;
    }
    for (unsigned i = 0; i < writer->fds->len; i++) {
        int *fd = &g_array_index(writer->fds, int, i);
        if ((!writer->options->no_sync && fsync(*fd) < 0) || close(steal_fd(fd)) < 0)
            return error_system(error, -errno, "cannot write the output");
    }
    return 0;
}

int writer_run(const struct plan *plan, int directory_fd, const struct export_options *options,
               struct error *error)
{
    __attribute__((cleanup(writer_clear))) struct writer writer = {
        .plan = plan,
        .options = options,
        .fds = g_array_new(false, false, sizeof(int)),
        .placements = g_array_new(false, false, sizeof(struct placement)),
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    g_array_set_clear_func(writer.fds, (GDestroyNotify)scope_close);
    int rc = 0;
    FOR_EACH (struct output_file, file, plan->files)
        rc = rc ?: begin_file(&writer, directory_fd, file, error);
    if (rc == 0)
        rc = run_pass((struct pass){&writer, count_pieces, find_piece}, error);
    if (rc == 0)
        rc = run_pass((struct pass){&writer, slab_count, slab_write}, error);
    return rc < 0 ? rc : conclude(&writer, error);
}
