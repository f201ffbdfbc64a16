#include "fs/control/guest.h"

#include <sys/socket.h>

#include "base/path.h"
#include "base/scope.h"
#include "cache/vfs.h"

int guest_identify(struct guest *guest, struct cache *cache, int socket)
{
    *guest = (struct guest){cache, (uid_t)-1, g_array_new(false, true, sizeof(gid_t))};
    struct ucred peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) < 0)
        return -errno;
    socklen_t size = 0;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, NULL, &size) < 0 && errno != ERANGE)
        return -errno;
    g_array_set_size(guest->groups, size / sizeof(gid_t));
    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, guest->groups->data, &size) < 0)
        return -errno;
    g_array_append_val(guest->groups, peer.gid);
    guest->uid = peer.uid;
    return 0;
}

void guest_clear(struct guest *guest)
{
    g_clear_pointer(&guest->groups, g_array_unref);
}

static int look_up(const struct guest *guest, const char *path, struct stat *attributes)
{
    struct cache_call call = {.cache = guest->cache};
    int rc;
    do {
        cache_enter(guest->cache, CACHE_SHARED);
        rc = cache_stat(&call, path, attributes);
        cache_leave(guest->cache);
    } while (cache_should_retry(&call, &rc));
    return rc;
}

bool guest_permits(const struct guest *guest, const struct stat *attributes, int wanted)
{
    if (wanted & OR_OWNER && attributes->st_uid == guest->uid)
        return true;
    wanted &= ~OR_OWNER;
    unsigned shift = 0;
    for (unsigned i = 0; i < guest->groups->len; i++)
        if (g_array_index(guest->groups, gid_t, i) == attributes->st_gid)
            shift = 3;
    if (attributes->st_uid == guest->uid)
        shift = 6;
    if (S_ISDIR(attributes->st_mode))
        wanted |= X_OK;
    return ((int)(attributes->st_mode >> shift) & wanted) == wanted;
}

/* Each directory above `path` must be searchable. Those at or below `listed` must be readable
 * too. */
static int reach(const struct guest *guest, const char *path, const char *listed,
                 struct stat *attributes)
{
    for (size_t length = 0; path[length]; length += 1 + strcspn(path + length + 1, "/")) {
        g_autofree char *directory = g_strndup(path, length);
        int rc = look_up(guest, directory, attributes);
        if (rc < 0)
            return rc;
        if (!S_ISDIR(attributes->st_mode))
            return -ENOTDIR;
        if (!guest_permits(guest, attributes, path_within(directory, listed) ? R_OK : 0))
            return -EACCES;
    }
    return look_up(guest, path, attributes);
}

int guest_access(const struct guest *guest, const char *path, int wanted)
{
    struct stat attributes;
    int rc = reach(guest, path, path, &attributes);
    return rc < 0 || guest_permits(guest, &attributes, wanted) ? rc : -EACCES;
}

bool guest_may_remove(const struct guest *guest, const char *path)
{
    g_autofree char *parent = path_parent(path);
    struct stat above, entry;
    if (reach(guest, path, path, &entry) < 0 || look_up(guest, parent, &above) < 0)
        return false;
    bool sticky = (above.st_mode & S_ISVTX) && above.st_uid != guest->uid;
    return guest_permits(guest, &above, W_OK) && (!sticky || entry.st_uid == guest->uid) &&
           (!S_ISDIR(entry.st_mode) || guest_permits(guest, &entry, W_OK));
}

/* A path that has left the tree, such as a save that was set aside, is checked by its parent. */
static bool may_see(const struct guest *guest, const char *listed, const json_t *name)
{
    const char *path = json_string_value(name);
    if (!path)
        return false;
    struct stat attributes;
    int rc = reach(guest, path, listed, &attributes);
    if (rc == -ENOENT) {
        g_autofree char *parent = path_parent(path);
        rc = reach(guest, parent, listed, &attributes);
    }
    return rc == 0 && (!S_ISDIR(attributes.st_mode) || guest_permits(guest, &attributes, R_OK));
}

/* `items` holds paths, or objects that have one as `field`. */
static void censor_list(const struct guest *guest, const char *listed, json_t *items,
                        const char *field)
{
    for (size_t i = json_array_size(items); i-- > 0;) {
        json_t *item = json_array_get(items, i);
        if (!may_see(guest, listed, json_is_object(item) ? json_object_get(item, field) : item))
            json_array_remove(items, i);
    }
}

static void censor_status(const struct guest *guest, const char *listed, json_t *status)
{
    censor_list(guest, listed, json_object_get(status, "conflicts"), "path");
    censor_list(guest, listed, json_object_get(status, "runs"), "run");
    json_t *jobs = json_object_get(status, "jobs");
    censor_list(guest, listed, jobs, "run");
    for (size_t i = 0; i < json_array_size(jobs); i++)
        censor_list(guest, listed, json_object_get(json_array_get(jobs, i), "waiting"), "path");
    json_t *backlog = json_object_get(status, "backlog");
    if (!may_see(guest, listed, json_object_get(backlog, "uploading")))
        json_object_set_new(backlog, "uploading", json_null());
    json_t *disk = json_object_get(status, "disk");
    censor_list(guest, listed, json_object_get(disk, "lost"), "path");
    const char *withheld = "shown only to root and the user who mounted";
    json_object_set_new(json_object_get(status, "last_error"), "message", json_string(withheld));
    if (json_is_string(json_object_get(disk, "last_error")))
        json_object_set_new(disk, "last_error", json_string(withheld));
}

int guest_censor(const struct guest *guest, const char *path, int code, json_t **result,
                 struct error *error)
{
    if (json_is_array(*result)) {
        censor_list(guest, path, *result, "path");
    } else if (json_object_get(*result, "backlog")) {
        censor_status(guest, path, *result);
    } else if (json_is_string(*result) && !may_see(guest, path, *result)) {
        g_clear_pointer(result, json_decref);
        return error_set(error, -EACCES, "the newest checkpoint there is not yours to read");
    }
    return code;
}

int guest_censor_error(int code, struct error *error)
{
    if (code == -ENOENT)
        return error_set(error, code, "it has no checkpoint that can be read whole");
    if (code == -ETIMEDOUT)
        return error_set(error, code, "timed out");
    if (code == -EACCES)
        return error_set(error, code, "Permission denied");
    if (code < 0)
        return error_set(error, code, "%s; root and the user who mounted are told more",
                         g_strerror(-code));
    return code;
}
