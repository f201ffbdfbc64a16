#include "formats/pointer.h"

#include <fcntl.h>
#include <limits.h>
#include <string.h>

#include "base/file.h"
#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"
#include "formats/document.h"
#include "formats/match.h"

static void add_target(GPtrArray *targets, const char *name)
{
    if (path_is_plain(name) && !strchr(name, '/') &&
        !g_ptr_array_find_with_equal_func(targets, name, g_str_equal, NULL))
        g_ptr_array_add(targets, g_strdup(name));
}

/* A path leads to the checkpoint, or to a file in it. */
static void read_path(const char *text, GPtrArray *targets)
{
    g_auto(GStrv) parts = g_strsplit(text, "/", 0);
    if (strlen(text) >= PATH_MAX || strpbrk(text, "\r\n") ||
        g_strv_contains((const char *const *)parts, ".."))
        return;
    for (unsigned i = g_strv_length(parts); i > 0; i--)
        add_target(targets, parts[i - 1]);
}

static int64_t read_step(const char *text)
{
    return match_whole("\\d{1,18}", text) ? g_ascii_strtoll(text, NULL, 10) : -1;
}

/* Megatron-LM's name for that step. */
static void read_iteration(const char *text, GPtrArray *targets)
{
    int64_t step = read_step(text);
    if (step >= 0)
        g_ptr_array_add(targets, g_strdup_printf("iter_%07" G_GINT64_FORMAT, step));
    else if (g_str_equal(text, "release"))
        add_target(targets, text);
}

/* A text protocol buffer: the latest prefix, then all that are kept, oldest first. */
static void read_tensorflow_state(const char *text, GPtrArray *targets)
{
    static const char *const fields[] = {
        "\\s*model_checkpoint_path:\\s*\"(.*[^/\\\\])\"\\s*",
        "\\s*all_model_checkpoint_paths:\\s*\"(.*[^/\\\\])\"\\s*",
    };
    g_auto(GStrv) lines = g_strsplit(text, "\n", 0);
    for (size_t field = 0; field < G_N_ELEMENTS(fields); field++) {
        for (unsigned line = g_strv_length(lines); line > 0; line--) {
            g_autofree char *escaped = match_group(fields[field], lines[line - 1]);
            if (!escaped)
                continue;
            g_autofree char *prefix = g_strcompress(escaped);
            g_autofree char *index = g_strconcat(path_name(prefix), ".index", NULL);
            add_target(targets, index);
        }
    }
}

static void add_ray_result(const json_t *result, GPtrArray *targets)
{
    const char *name = json_string_value(json_object_get(result, "checkpoint_dir_name"));
    if (name)
        add_target(targets, name);
}

static void read_ray_snapshot(const char *text, GPtrArray *targets)
{
    json_auto_t *snapshot = NULL;
    if (document_parse_json(text, strlen(text), &snapshot) < 0)
        return;
    add_ray_result(json_object_get(snapshot, "latest_checkpoint_result"), targets);
    const json_t *results = json_object_get(snapshot, "checkpoint_results");
    for (size_t i = json_array_size(results); i > 0; i--)
        add_ray_result(json_array_get(results, i - 1), targets);
}

/* Any other word says that the file is about something else, as in last_loss.txt. */
#define WHICH "(?:latest|last|newest|best)"
#define WHAT \
    "(?:checkpoint(?:ed)?|ckpt|model|saved?|global|step|iter(?:ation)?|epoch|tag|name|path)"
#define POINTER_NAME "\\.?(?:" WHAT "[-_]?)*" WHICH "(?:[-_]?" WHAT ")*(?:\\.txt)?"

/* The first that fits is taken. */
static const struct pointer_format {
    const char *name;
    void (*read)(const char *text, GPtrArray *targets);
} formats[] = {
    {"latest_checkpointed_iteration\\.txt", read_iteration},
    {"checkpoint", read_tensorflow_state},
    {"checkpoint_manager_snapshot\\.json", read_ray_snapshot},
    {POINTER_NAME, read_path},
};

static const struct pointer_format *format_of(const char *name)
{
    for (size_t i = 0; i < G_N_ELEMENTS(formats); i++)
        if (match_whole(formats[i].name, name))
            return &formats[i];
    return NULL;
}

bool pointer_has_name(const char *name)
{
    return format_of(name) != NULL;
}

/* Without the blanks around it. NULL unless it is text of a pointer's size. */
static char *strip_text(GBytes *text)
{
    size_t size = 0;
    const char *data = g_bytes_get_data(text, &size);
    if (size == 0 || size > POINTER_MAX_SIZE || memchr(data, 0, size))
        return NULL;
    size_t bom = text_bom_length(data, size);
    return g_strstrip(g_strndup(data + bom, size - bom));
}

GPtrArray *pointer_targets(const char *name, GBytes *text)
{
    GPtrArray *targets = g_ptr_array_new_with_free_func(g_free);
    const struct pointer_format *format = format_of(name);
    g_autofree char *stripped = format ? strip_text(text) : NULL;
    if (stripped)
        format->read(stripped, targets);
    return targets;
}

int64_t pointer_step(const char *name, GBytes *text)
{
    g_autofree char *stripped = match_whole(POINTER_NAME, name) ? strip_text(text) : NULL;
    return stripped ? read_step(stripped) : -1;
}

GBytes *pointer_read(int directory_fd, const char *name)
{
    if (!format_of(name))
        return NULL;
    auto_close int fd = file_open_beneath(directory_fd, name, O_RDONLY | O_NONBLOCK, 0);
    GBytes *text = NULL;
    return fd >= 0 && document_read(fd, POINTER_MAX_SIZE, &text) == 0 ? text : NULL;
}
