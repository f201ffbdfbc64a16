#include "formats/zip_file.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/scope.h"
#include "formats/match.h"

#define SIGNATURE_SIZE 4
#define ENTRY_SIGNATURE "PK\3\4"
#define DIRECTORY_SIGNATURE "PK\1\2"
#define END_SIGNATURE "PK\5\6"
#define END64_SIGNATURE "PK\6\6"

/* How a zip without a comment ends. The first two records are there only for zip64. */
struct __attribute__((packed)) zip_tail {
    char end64_signature[SIGNATURE_SIZE];
    char end64_start[28];
    uint64_t entries;
    uint64_t directory_size64, directory_start64;
    char locator[20];
    char end_signature[SIGNATURE_SIZE];
    char end_start[12];
    uint32_t directory_start;
    uint16_t comment_length;
};

/* A zip that has both `openers`, and nothing but `early` entries, was stopped before `last`. */
static const struct writer {
    const char *file, *openers, *early, *last;
    const char *last_name; /* for people */
} writers[] = {
    {
        .file = ".*\\.zip",
        .openers = "data|pytorch_variables\\.pth",
        .early = "data|[^/]*\\.pth",
        .last = "_stable_baselines3_version",
        .last_name = "_stable_baselines3_version",
    },
    {
        .file = ".*\\.keras",
        .openers = "metadata\\.json|config\\.json",
        .early = "metadata\\.json|config\\.json",
        .last = "model\\.weights\\.(h5|npz)",
        .last_name = "model.weights.h5",
    },
};

static bool is_signature(const char *bytes, const char *signature)
{
    return memcmp(bytes, signature, SIGNATURE_SIZE) == 0;
}

static int read_ends(int fd, struct zip_tail *tail, struct error *error)
{
    char signature[SIGNATURE_SIZE];
    int rc = file_read_exactly(fd, signature, sizeof signature, 0);
    if (rc < 0)
        return rc == -ENODATA ? -ENOTSUP : rc;
    if (is_signature(signature, END_SIGNATURE))
        return error_set(error, -EBADMSG, "is a zip with nothing in it");
    if (!is_signature(signature, ENTRY_SIGNATURE))
        return -ENOTSUP;
    struct stat status;
    if (fstat(fd, &status) < 0)
        return -errno;
    size_t length = MIN((size_t)status.st_size, sizeof *tail);
    return file_read_exactly(fd, (char *)(tail + 1) - length, length,
                             (uint64_t)status.st_size - length);
}

static uint64_t directory_start(const struct zip_tail *tail)
{
    return is_signature(tail->end64_signature, END64_SIGNATURE)
               ? GUINT64_FROM_LE(tail->directory_start64)
               : GUINT32_FROM_LE(tail->directory_start);
}

uint64_t zip_file_directory_start(int fd)
{
    struct zip_tail tail = {0};
    return read_ends(fd, &tail, NULL) == 0 && is_signature(tail.end_signature, END_SIGNATURE)
               ? directory_start(&tail)
               : UINT64_MAX;
}

/* A zip that is cut right after a zip inside it ends like a whole one, but its offsets lead
 * astray. */
static bool has_directory(int fd, const struct zip_tail *tail)
{
    uint64_t start = directory_start(tail);
    char signature[SIGNATURE_SIZE];
    return is_signature(tail->end_signature, END_SIGNATURE) &&
           file_read_exactly(fd, signature, sizeof signature, start) == 0 &&
           is_signature(signature, DIRECTORY_SIGNATURE);
}

int zip_file_open(int fd, zip_t **zip, struct error *error)
{
    struct zip_tail tail = {0};
    int rc = read_ends(fd, &tail, error);
    if (rc < 0)
        return rc;
    /* libzip allocates for as many entries as the file claims. */
    if (is_signature(tail.end64_signature, END64_SIGNATURE) &&
        GUINT64_FROM_LE(tail.entries) > ZIP_FILE_MAX_ENTRIES)
        return -ENOTSUP;

    auto_close int copy = or_errno(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    if (copy < 0)
        return copy;
    int failure = 0;
    *zip = zip_fdopen(copy, 0, &failure);
    if (*zip) {
        steal_fd(&copy);
        return 0;
    }
    if (failure == ZIP_ER_READ || failure == ZIP_ER_OPEN || failure == ZIP_ER_MEMORY)
        return -EIO;
    if (has_directory(fd, &tail))
        return -ENOTSUP;
    return error_set(error, -EBADMSG, "is cut short: its zip directory is missing");
}

int zip_file_entry_count(zip_t *zip)
{
    zip_int64_t count = zip_get_num_entries(zip, 0);
    return (int)MIN(count, ZIP_FILE_MAX_ENTRIES);
}

const char *zip_file_entry_name(zip_t *zip, int index)
{
    const char *name = zip_get_name(zip, (zip_uint64_t)index, ZIP_FL_ENC_RAW);
    return name ? name : "";
}

static int count_entries(zip_t *zip, const char *pattern)
{
    int found = 0;
    for (int i = zip_file_entry_count(zip); i-- > 0;)
        found += match_whole(pattern, zip_file_entry_name(zip, i));
    return found;
}

static int check_entries(int fd, const struct writer *writer, struct error *error)
{
    g_autoptr(zip_t) zip = NULL;
    int rc = zip_file_open(fd, &zip, error);
    if (rc < 0 || count_entries(zip, writer->last) > 0)
        return rc;
    if (count_entries(zip, writer->openers) == 2 &&
        count_entries(zip, writer->early) == zip_file_entry_count(zip))
        return error_set(error, -EBADMSG, "is cut short: it has no %s", writer->last_name);
    return -ENOTSUP;
}

int zip_file_check(int fd, const char *name, struct error *error)
{
    for (size_t i = 0; i < G_N_ELEMENTS(writers); i++)
        if (match_whole(writers[i].file, name))
            return check_entries(fd, &writers[i], error);
    return -ENOTSUP;
}
