#include "formats/sample.h"

#include "base/file.h"
#include "formats/document.h"
#include "formats/examination.h"
#include "formats/match.h"
#include "formats/pickle.h"
#include "formats/zip_file.h"

/* libzip looks for the end of a directory in a little over 64 KiB. */
#define END_SIZE (UINT64_C(72) << 10)
/* More than the header, padding and descriptor of an entry, apart from its name. */
#define ZIP_OVERHEAD 512
#define RANGE_MAX (UINT64_C(256) << 20)

struct sample {
    int fd;
    uint64_t missing_from, missing_to; /* all else has been copied */
    sample_source *source;
    void *context;
    struct error *error;
};

static int copy(struct sample *sample, uint64_t from, uint64_t to)
{
    from = MAX(from, sample->missing_from);
    to = MIN(to, sample->missing_to);
    if (from >= to)
        return 0;
    if (from == sample->missing_from)
        sample->missing_from = to;
    else if (to == sample->missing_to)
        sample->missing_to = from;
    return sample->source(sample->context, sample->fd, from, to - from, sample->error);
}

/* libzip hides offsets, so the pickle's is bounded by the sizes of the entries before it. */
static int copy_pickle(struct sample *sample)
{
    g_autoptr(zip_t) zip = NULL;
    if (zip_file_open(sample->fd, &zip, NULL) < 0)
        return 0;
    uint64_t before = 0;
    uint64_t slack = END_SIZE;
    zip_stat_t entry;
    for (int i = 0; zip_stat_index(zip, (zip_uint64_t)i, ZIP_FL_ENC_RAW, &entry) == 0; i++) {
        if (match_whole("[^/]*/data\\.pkl", entry.name))
            return entry.size > PICKLE_MAX_SIZE
                       ? 0
                       : copy(sample, before, before + MIN(slack + entry.comp_size, RANGE_MAX));
        before += entry.comp_size;
        slack += ZIP_OVERHEAD + strlen(entry.name);
    }
    return 0;
}

static int copy_structure(struct sample *sample, const char *path, uint64_t size)
{
    uint64_t start = 0;
    int rc = copy(sample, 0, END_SIZE) ?: file_read_exactly(sample->fd, &start, sizeof start, 0);
    if (rc < 0)
        return rc;
    if (match_whole(".*\\.safetensors", path)) {
        uint64_t length = GUINT64_FROM_LE(start);
        return length > DOCUMENT_MAX_JSON_SIZE ? 0 : copy(sample, 0, sizeof start + length);
    }
    if (memcmp(&start, "PK", 2) != 0)
        return 0;
    rc = copy(sample, size - END_SIZE, size);
    uint64_t directory = zip_file_directory_start(sample->fd);
    if (rc == 0 && directory < size && size - directory <= RANGE_MAX)
        rc = copy(sample, directory, size);
    return rc ?: copy_pickle(sample);
}

int sample_fill(int fd, const char *path, uint64_t size, sample_source *source, void *context,
                struct error *error)
{
    struct sample sample = {fd, 0, size, source, context, error};
    /* A file that ends in a hole would look as if its writer had not filled it. */
    int rc = size > 0 ? file_write_exactly(fd, "", 1, size - 1) : 0;
    if (rc < 0)
        return error_system(error, rc, "cannot make a sample of %s", path);
    enum reading reading = examination_reading(path);
    return reading == READS_NOTHING                       ? 0
           : reading == READS_ALL || size <= 2 * END_SIZE ? copy(&sample, 0, size)
                                                          : copy_structure(&sample, path, size);
}
