#include "cli/self.h"

#include <errno.h>
#include <string.h>

char *self_path(void)
{
    /* After an upgrade, the new program has taken this one's name. */
    char *path = g_file_read_link("/proc/self/exe", NULL);
    if (path && g_str_has_suffix(path, " (deleted)"))
        path[strlen(path) - strlen(" (deleted)")] = '\0';
    return path ? path : g_strdup("ckptfs");
}

int self_run(const char *const *words, char **output, struct error *error)
{
    g_autofree char *self = self_path();
    g_autoptr(GPtrArray) line = g_ptr_array_new();
    g_ptr_array_add(line, self);
    for (; *words; words++)
        g_ptr_array_add(line, (char *)*words);
    g_ptr_array_add(line, NULL);
    g_autofree char *out = NULL;
    g_autofree char *complaint = NULL;
    g_autoptr(GError) failure = NULL;
    int status;
    if (!g_spawn_sync(NULL, (char **)line->pdata, NULL, G_SPAWN_SEARCH_PATH, NULL, NULL, &out,
                      &complaint, &status, &failure))
        return error_set(error, -ECHILD, "%s", failure->message);
    const char *cause = g_strchomp(complaint);
    if (status != 0)
        return error_set(error, -ECHILD, "%s",
                         cause + (g_str_has_prefix(cause, "ckptfs: ") ? strlen("ckptfs: ") : 0));
    if (output)
        *output = g_steal_pointer(&out);
    return 0;
}
