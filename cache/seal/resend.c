/* A file that was only appended to runs up a debt: the bytes that are sent a second time. The debt
 * may reach the file's size, and twice that is paid off in a day. So a day's uploads come to at
 * most four times the size. A small log is counted as a larger one, which keeps it fresh at no real
 * cost. */
#include "cache/seal/resend.h"

#define SMALLEST_COUNTED (UINT64_C(4) << 20)

/* A file that is rewritten is sent no faster than this many bytes a second. */
#define REWRITE_RATE (UINT64_C(1) << 20)
#define REWRITE_INTERVAL_MAX HOUR

static double debt_limit(uint64_t size)
{
    return (double)MAX(size, SMALLEST_COUNTED);
}

static double paid_per_nanosecond(uint64_t size)
{
    return 2 * debt_limit(size) / DAY;
}

static bool was_appended_to(const struct unit *unit, uint64_t size)
{
    return unit->kind == KIND_LOOSE && unit->rewrites == unit->sealed_rewrites &&
           size >= manifest_bytes(unit->sealed);
}

int64_t resend_time(const struct unit *unit, uint64_t size)
{
    int64_t at =
        unit->sealed_at + (int64_t)MIN(size / REWRITE_RATE, REWRITE_INTERVAL_MAX / SECOND) * SECOND;
    double excess = unit->sealing.resent + (double)manifest_bytes(unit->sealed) - debt_limit(size);
    if (!was_appended_to(unit, size) || excess <= 0)
        return at;
    return MAX(at, unit->sealing.resent_at + (int64_t)(excess / paid_per_nanosecond(size)));
}

void resend_note(struct unit *unit, uint64_t size)
{
    struct unit_sealing *sealing = &unit->sealing;
    int64_t now = clock_steady();
    double left =
        MAX(0, sealing->resent - (double)(now - sealing->resent_at) * paid_per_nanosecond(size));
    /* What a command has asked for past the limit is not held against later turns. */
    sealing->resent = was_appended_to(unit, size)
                          ? MIN(left + (double)manifest_bytes(unit->sealed), debt_limit(size))
                          : 0;
    sealing->resent_at = now;
}
