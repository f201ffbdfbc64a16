#include "peer/message.h"

#include <limits.h>

#include "base/json.h"
#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"

/* Enough for a listing of half a million names. */
#define MAX_WEIGHT (UINT64_C(4) << 20)
#define MAX_ID (UINT32_MAX - 1)

static const char *const change_names[] = {"unlink",    "rmdir",      "rename",
                                           "supersede", "attributes", NULL};

json_t *peer_parse(const char *text, size_t length)
{
    json_auto_t *json =
        json_weight(text, length) <= MAX_WEIGHT ? json_loadb(text, length, 0, NULL) : NULL;
    return json_is_object(json) ? json_incref(json) : NULL;
}

const char *peer_path(const json_t *json, const char *field, const char *run)
{
    const char *path = json_string_value(json_object_get(json, field));
    bool sound = path && strlen(path) <= PEER_MAX_PATH && path_within(path, run) &&
                 (!*path || path_is_plain(path));
    return sound ? path : NULL;
}

static const char *inner_path(const json_t *json, const char *field, const char *run)
{
    const char *path = peer_path(json, field, run);
    return path && !g_str_equal(path, run) ? path : NULL;
}

struct peer_file *peer_file_new(const char *path)
{
    struct peer_file *file = g_atomic_rc_box_new0(struct peer_file);
    file->path = g_strdup(path);
    return file;
}

struct peer_file *peer_file_copy(const struct peer_file *file, const char *path)
{
    struct peer_file *copy = (g_atomic_rc_box_dup)(sizeof *file, file);
    copy->path = g_strdup(path);
    copy->target = g_strdup(file->target);
    copy->xattrs = json_deep_copy(file->xattrs);
    copy->text = file->text ? g_bytes_ref(file->text) : NULL;
    return copy;
}

struct peer_file *peer_file_ref(struct peer_file *file)
{
    return g_atomic_rc_box_acquire(file);
}

static void clear_file(void *item)
{
    struct peer_file *file = item;
    g_free(file->path);
    g_free(file->target);
    json_decref(file->xattrs);
    g_bytes_unref(file->text);
}

void peer_file_unref(struct peer_file *file)
{
    if (file)
        box_release(file, clear_file);
}

json_t *peer_file_to_json(const struct peer_file *file)
{
    return json_pack("{ss si sI sI sI sI sI ss* so* si sI sb so*}", "path", file->path, "mode",
                     (int)file->mode, "uid", (json_int_t)file->uid, "gid", (json_int_t)file->gid,
                     "mtime", (json_int_t)file->mtime, "size", (json_int_t)file->size, "inode",
                     (json_int_t)file->inode, "target", file->target, "xattrs",
                     json_deep_copy(file->xattrs), "owner", (int)file->owner, "stamp",
                     (json_int_t)file->stamp, "archived", file->archived, "text",
                     json_from_bytes(file->text));
}

static bool is_within(json_int_t number, json_int_t most)
{
    return number >= 0 && number <= most;
}

struct peer_file *peer_file_from_json(json_t *json, const char *run, unsigned nodes)
{
    const char *path = inner_path(json, "path", run);
    json_int_t mode, uid, gid, mtime, size, owner;
    const char *target = NULL;
    json_t *xattrs = json_object_get(json, "xattrs");
    if (!path ||
        json_unpack(json, "{sI sI sI sI sI sI s?s}", "mode", &mode, "uid", &uid, "gid", &gid,
                    "mtime", &mtime, "size", &size, "owner", &owner, "target", &target) < 0 ||
        !is_within(mode, S_IFMT | ALLPERMS) || !is_within(uid, MAX_ID) || !is_within(gid, MAX_ID) ||
        size < 0 || !is_within(owner, (json_int_t)nodes - 1) || (xattrs && !json_is_object(xattrs)))
        return NULL;
    bool is_link = S_ISLNK(mode) && target && *target && strlen(target) < PATH_MAX;
    if (!is_link && (target || !(S_ISREG(mode) || S_ISDIR(mode))))
        return NULL;

    g_autoptr(peer_file) file = peer_file_new(path);
    file->mode = (mode_t)mode & (S_ISREG(mode) ? ~(mode_t)(S_ISUID | S_ISGID) : ~(mode_t)0);
    file->uid = (uid_t)uid;
    file->gid = (gid_t)gid;
    file->mtime = mtime;
    file->size = (uint64_t)size;
    file->inode = (uint64_t)json_integer_value(json_object_get(json, "inode"));
    file->target = g_strdup(target);
    file->xattrs = json_deep_copy(xattrs);
    file->owner = (unsigned)owner;
    file->stamp = json_get_count(json, "stamp");
    file->archived = json_is_true(json_object_get(json, "archived"));
    file->text = json_to_bytes(json_object_get(json, "text"));
    if (file->text &&
        (!S_ISREG(mode) || size > PEER_MAX_TEXT || g_bytes_get_size(file->text) != file->size))
        return NULL;
    return g_steal_pointer(&file);
}

GPtrArray *peer_file_array_new(void)
{
    return g_ptr_array_new_with_free_func((GDestroyNotify)peer_file_unref);
}

json_t *peer_files_to_json(const GPtrArray *files)
{
    json_t *json = json_array();
    FOR_EACH (struct peer_file, file, files)
        json_array_append_new(json, peer_file_to_json(file));
    return json;
}

GPtrArray *peer_files_from_json(const json_t *json, const char *run, unsigned nodes)
{
    if (!json_is_array(json) || json_array_size(json) > PEER_MAX_ITEMS)
        return NULL;
    g_autoptr(GPtrArray) files = peer_file_array_new();
    for (size_t i = 0; i < json_array_size(json); i++) {
        struct peer_file *file = peer_file_from_json(json_array_get(json, i), run, nodes);
        if (!file)
            return NULL;
        g_ptr_array_add(files, file);
    }
    return g_steal_pointer(&files);
}

struct peer_change peer_change_new(enum peer_change_type type, unsigned origin, const char *path)
{
    return (struct peer_change){.type = type,
                                .id = token_new(),
                                .origin = origin,
                                .path = path,
                                .mode = PEER_UNCHANGED,
                                .uid = PEER_UNCHANGED,
                                .gid = PEER_UNCHANGED,
                                .mtime = PEER_UNCHANGED};
}

static json_t *if_changed(int64_t number)
{
    return number == PEER_UNCHANGED ? NULL : json_integer(number);
}

json_t *peer_change_to_json(const struct peer_change *change)
{
    return json_pack("{ss ss si ss ss* so* sO* so* so* so* so* ss* sO* si sb ss*}", "type",
                     change_names[change->type], "id", change->id.text, "origin",
                     (int)change->origin, "path", change->path, "to", change->to, "no_replace",
                     change->no_replace ? json_true() : NULL, "parents", change->parents, "mode",
                     if_changed(change->mode), "uid", if_changed(change->uid), "gid",
                     if_changed(change->gid), "mtime", if_changed(change->mtime), "xattr",
                     change->xattr, "value", change->value, "owner", (int)change->owner, "absorbed",
                     change->absorbed, "round", change->round.text[0] ? change->round.text : NULL);
}

static bool is_settable(json_int_t number, json_int_t most)
{
    return number == PEER_UNCHANGED || is_within(number, most);
}

bool peer_change_from_json(json_t *json, const char *run, struct peer_change *change)
{
    const char *type, *id, *xattr = NULL;
    json_int_t origin, mode, uid, gid, mtime;
    mode = uid = gid = mtime = PEER_UNCHANGED;
    if (json_unpack(json, "{ss ss sI s?I s?I s?I s?I s?s}", "type", &type, "id", &id, "origin",
                    &origin, "mode", &mode, "uid", &uid, "gid", &gid, "mtime", &mtime, "xattr",
                    &xattr) < 0 ||
        text_index(change_names, type) < 0)
        return false;
    *change = (struct peer_change){
        .type = (enum peer_change_type)text_index(change_names, type),
        .origin = (unsigned)origin,
        .path = inner_path(json, "path", run),
        .to = inner_path(json, "to", run),
        .owner = (unsigned)MIN(json_get_count(json, "owner"), INT_MAX),
        .absorbed = json_is_true(json_object_get(json, "absorbed")),
        .no_replace = json_is_true(json_object_get(json, "no_replace")),
        .parents = json_object_get(json, "parents"),
        .mode = mode,
        .uid = uid,
        .gid = gid,
        .mtime = mtime,
        .xattr = xattr,
        .value = json_object_get(json, "value"),
    };
    token_parse(json_string_value(json_object_get(json, "round")), &change->round);
    return token_parse(id, &change->id) && is_within(origin, INT_MAX) && change->path &&
           (change->type == PEER_RENAME) == (change->to != NULL) && is_settable(mode, ALLPERMS) &&
           is_settable(uid, MAX_ID) && is_settable(gid, MAX_ID) &&
           (!change->value || json_is_string(change->value));
}

bool peer_change_moves(const struct peer_change *change, const char *path)
{
    return change->type <= PEER_RENAME &&
           (path_overlaps(change->path, path) || (change->to && path_overlaps(change->to, path)));
}

struct peer_change peer_change_restrict(const struct peer_change *change,
                                        const struct peer_file *file)
{
    struct peer_change allowed = *change;
    if (change->mode != PEER_UNCHANGED && !S_ISDIR(file->mode))
        allowed.mode &= ~(S_ISUID | S_ISGID);
    return allowed;
}
