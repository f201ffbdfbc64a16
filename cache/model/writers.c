#include "cache/model/writers.h"

#include <glib.h>

void writers_add(struct writers **writers, uint64_t process)
{
    if (!*writers)
        *writers = g_new0(struct writers, 1);
    if (!writers_have(*writers, process) && (*writers)->count < MAX_WRITERS)
        (*writers)->processes[(*writers)->count++] = process;
}

bool writers_have(const struct writers *writers, uint64_t process)
{
    for (unsigned i = 0; writers && i < writers->count; i++)
        if (writers->processes[i] == process)
            return true;
    return false;
}

bool writers_overlap(const struct writers *left, const struct writers *right)
{
    for (unsigned i = 0; left && i < left->count; i++)
        if (left->processes[i] && writers_have(right, left->processes[i]))
            return true;
    return false;
}
