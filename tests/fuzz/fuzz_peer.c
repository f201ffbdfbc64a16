#include "base/path.h"
#include "base/scope.h"
#include "peer/message.h"
#include "tests/fuzz/fuzz.h"

#define NODES 4

static void check_path(const char *path)
{
    g_assert(g_str_has_prefix(path, "run/") && path_is_plain(path) &&
             strlen(path) <= PEER_MAX_PATH);
}

/* Rank 0 passes on what it has parsed, so that must parse again. */
static void check_files(const json_t *json)
{
    g_autoptr(GPtrArray) files = peer_files_from_json(json, "run", NODES);
    if (!files)
        return;
    FOR_EACH (struct peer_file, file, files) {
        check_path(file->path);
        g_assert(file->owner < NODES && !file->target == !S_ISLNK(file->mode));
        g_assert(!S_ISREG(file->mode) || !(file->mode & (S_ISUID | S_ISGID)));
        g_assert(!file->text || g_bytes_get_size(file->text) == file->size);
    }
    json_auto_t *written = peer_files_to_json(files);
    g_autoptr(GPtrArray) again = peer_files_from_json(written, "run", NODES);
    g_assert(again && again->len == files->len);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    json_auto_t *request = peer_parse((const char *)data, size);
    const char *path = peer_path(request, "path", "run");
    if (path && !g_str_equal(path, "run"))
        check_path(path);
    check_files(json_object_get(request, "files"));

    struct peer_change change;
    if (!peer_change_from_json(json_object_get(request, "change"), "run", &change))
        return 0;
    check_path(change.path);
    if (change.to)
        check_path(change.to);
    check_files(change.parents);
    json_auto_t *written = peer_change_to_json(&change);
    struct peer_change again;
    g_assert(peer_change_from_json(written, "run", &again) && again.type == change.type);
    return 0;
}
