#include "cache/model/space.h"

#include "cache/disk/ballast.h"

/* The disk can refuse a write although it reports free space, as under a user's quota. */
#define ATTEMPTS_WITH_ROOM 3
#define POLL (50 * MILLISECOND)

static bool has_room(const struct cache *cache)
{
    struct disk_space disk = disk_measure_space(cache->disk);
    return disk.free_bytes >= SPACE_WANTED_BYTES && disk.free_inodes >= SPACE_WANTED_INODES;
}

bool space_await(struct cache *cache, unsigned *attempts)
{
    if (has_room(cache))
        return ++*attempts <= ATTEMPTS_WITH_ROOM;
    int64_t deadline = clock_steady() + cache->config->store.timeout + state_long_quiet(cache);
    LOCK_SCOPE(&cache->lock);
    uint64_t releases = cache->releases;
    /* While the cache is being opened there is no scheduler. */
    bool hopeful = cache->passes_begun > 0;
    while (hopeful && cache->releases == releases) {
        uint64_t pass = cache->passes_begun + 1;
        cache->room_wanted = cache->room_urgent = true;
        state_wake_scheduler(cache);
        while (cache->passes_done < pass && !cache->cancelled)
            clock_wait(&cache->progress, &cache->lock, POLL);
        if (has_room(cache))
            return true;
        hopeful = cache->room_coming && !cache->cancelled && clock_steady() < deadline;
        if (hopeful && cache->releases == releases)
            clock_wait(&cache->progress, &cache->lock, POLL);
    }
    /* Another thread may have made a little room since the call failed. */
    return cache->releases != releases || ++*attempts <= 1;
}
