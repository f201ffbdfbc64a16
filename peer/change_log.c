/* The file's first line has the format's version and the position. Each later line is a change, as
 * the JSON array [NUMBER, CHANGE]. */
#include "peer/change_log.h"

#include <fcntl.h>
#include <inttypes.h>

#include "base/file.h"
#include "base/scope.h"

#define HEADER_FORMAT "%c %019" PRId64 "\n"
#define HEADER_LENGTH 22
#define VERSION '1'
#define UNTRUSTED '0'

static void write_header(const struct change_log *log)
{
    char header[HEADER_LENGTH + 1];
    g_snprintf(header, sizeof header, HEADER_FORMAT, log->incomplete ? UNTRUSTED : VERSION,
               log->position);
    /* A file that is cut short is refused too. */
    if (file_write_exactly(log->fd, header, HEADER_LENGTH, 0) < 0 && ftruncate(log->fd, 0) < 0)
        return;
}

static int load(struct change_log *log)
{
    g_autoptr(GMappedFile) file = g_mapped_file_new_from_fd(log->fd, false, NULL);
    size_t length = file ? g_mapped_file_get_length(file) : 0;
    const char *text = length >= HEADER_LENGTH ? g_mapped_file_get_contents(file) : NULL;
    if (!text || *text != VERSION || text[HEADER_LENGTH - 1] != '\n')
        return -EBADMSG;
    log->position = g_ascii_strtoll(text + 1, NULL, 10);
    log->size = HEADER_LENGTH;
    int64_t last = 0;
    for (const char *end; (end = memchr(text + log->size, '\n', length - (size_t)log->size));
         log->size = end + 1 - text) {
        json_auto_t *line = json_loadb(text + log->size, (size_t)(end - text - log->size), 0, NULL);
        json_int_t number;
        json_t *change;
        if (json_unpack(line, "[Io]", &number, &change) < 0 || (last && number != last + 1))
            return -EBADMSG;
        if (number > log->position) {
            log->unfinished = json_incref(change);
            break;
        }
        g_queue_push_tail(&log->changes, json_incref(change));
        last = number;
    }
    return last && last != log->position ? -EBADMSG : 0;
}

int change_log_open(int directory_fd, const char *name, bool fresh, struct change_log *log)
{
    *log = (struct change_log){.size = HEADER_LENGTH};
    log->fd = file_open_beneath(directory_fd, name, O_RDWR | (fresh ? O_CREAT | O_TRUNC : 0),
                                fresh ? 0600 : 0);
    if (log->fd < 0 || !fresh)
        return log->fd < 0 ? log->fd : load(log);
    write_header(log);
    return 0;
}

void change_log_close(struct change_log *log)
{
    if (log->fd >= 0 && fsync(log->fd) < 0) {
        log->incomplete = true;
        write_header(log);
    }
    scope_close(&log->fd);
    g_queue_clear_full(&log->changes, (GDestroyNotify)json_decref);
    json_decref(log->unfinished);
}

void change_log_intend(struct change_log *log, const json_t *change)
{
    g_autofree char *text = json_dumps(change, JSON_COMPACT);
    g_autofree char *line = g_strdup_printf("[%" PRId64 ",%s]\n", log->position + 1, text);
    log->intended_size = log->size + (off_t)strlen(line);
    if (!log->incomplete && file_write_exactly(log->fd, line, strlen(line), log->size) < 0) {
        log->incomplete = true;
        write_header(log);
    }
}

void change_log_finish(struct change_log *log, json_t *change, bool made)
{
    if (made) {
        g_queue_push_tail(&log->changes, json_deep_copy(change));
        log->size = log->intended_size;
        log->position++;
    } else if (!log->incomplete) {
        log->incomplete = ftruncate(log->fd, log->size) < 0;
    }
    log->intended_size = 0;
    write_header(log);
}

void change_log_trim(struct change_log *log, int64_t position)
{
    while (log->changes.length > 0 && change_log_trimmed(log) < position)
        json_decref(g_queue_pop_head(&log->changes));
    if (log->changes.length > 0 || log->intended_size || log->size == HEADER_LENGTH)
        return;
    log->size = HEADER_LENGTH;
    log->incomplete = ftruncate(log->fd, log->size) < 0;
    write_header(log);
}

void change_log_begin(struct change_log *log, json_t *change)
{
    change_log_intend(log, change);
    json_decref(log->unfinished);
    log->unfinished = json_incref(change);
}

void change_log_set_position(struct change_log *log, int64_t position)
{
    log->position = position;
    write_header(log);
    log->size = MAX(log->size, log->intended_size);
    log->intended_size = 0;
    g_clear_pointer(&log->unfinished, json_decref);
    change_log_trim(log, position);
}
