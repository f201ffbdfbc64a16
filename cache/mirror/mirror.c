#include "cache/mirror/mirror.h"

#include "cache/model/unit.h"

struct mirror *mirror_new(void)
{
    struct mirror *mirror = g_new0(struct mirror, 1);
    clock_condition_init(&mirror->worker_wake);
    mirror->rates_at = clock_steady();
    return mirror;
}

void mirror_free(struct mirror *mirror)
{
    for (int lane = 0; lane < LANE_COUNT; lane++)
        g_queue_clear_full(&mirror->queues[lane], (GDestroyNotify)unit_unref);
    g_queue_clear_full(&mirror->commits, g_free);
    g_free(mirror);
}
