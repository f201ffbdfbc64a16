#include "support.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct link {
    char path[32];
};

static struct link link_to(int fd)
{
    struct link link;
    snprintf(link.path, sizeof link.path, "/proc/self/fd/%d", fd);
    return link;
}

int fail(struct ckptfs_gpu_error *error, int code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (error)
        vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return code;
}

int fail_on(struct ckptfs_gpu_error *error, int code, int fd, const char *format, ...)
{
    char cause[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);

    char path[PATH_MAX];
    struct link link = link_to(fd);
    ssize_t length = readlink(link.path, path, sizeof path);
    if (length < 0)
        return fail(error, code, "descriptor %d: %s", fd, cause);
    /* Cut the start off a long path, so that the cause still fits in the message. */
    int shown = (int)MIN(length, 240);
    return fail(error, code, "%s%.*s: %s", shown < length ? "..." : "", shown,
                path + length - shown, cause);
}

int reopen(int fd, int flags)
{
    struct link link = link_to(fd);
    return open(link.path, flags | O_CLOEXEC);
}

int library_load(const char *variable, const char *const *names, library_user *use, void *context,
                 struct ckptfs_gpu_error *error)
{
    const int flags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;
    const char *chosen[] = {secure_getenv(variable), NULL};
    if (chosen[0] && *chosen[0])
        names = chosen;
    int rc = -ENOENT;
    for (int only_loaded = RTLD_NOLOAD, pass = 0; pass < 2; pass++, only_loaded = 0)
        for (const char *const *name = names; *name; name++) {
            void *library = dlopen(*name, flags | only_loaded);
            if (library && (rc = use(library, context, error)) != LIBRARY_UNFIT)
                return rc;
        }
    return rc == LIBRARY_UNFIT
               ? rc
               : fail(error, rc, "%s; add its folder to LD_LIBRARY_PATH, or set %s to its path",
                      dlerror(), variable);
}

bool library_find(void *library, const char *name, void *pointer, struct ckptfs_gpu_error *error)
{
    void *address = dlsym(library, name);
    if (!address)
        fail(error, 0, "%s", dlerror());
    memcpy(pointer, &address, sizeof address);
    return address;
}
