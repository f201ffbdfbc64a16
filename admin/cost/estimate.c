#include "admin/cost/estimate.h"

#include <math.h>

#include "backends/archive/blocks.h"

#define ESTIMATE_VERSION 1
#define WEIGHT_BYTES 2
/* The room that a mount keeps for the next save. */
#define HEADROOM 1.25

struct counts {
    double saves;
    double mirrored;
    double retained;
    double trashed; /* at any one time, once rotation has begun */
};

static struct counts count(const struct plan *plan)
{
    struct counts counts = {.saves = floor((double)plan->duration / (double)plan->save_every)};
    /* The newest is mirrored when the run ends, whether or not it is an Nth. */
    counts.mirrored = ceil(counts.saves / plan->mirror_every);
    counts.retained = plan->retain
                          ? MIN(ceil((double)plan->retain / plan->mirror_every), counts.mirrored)
                          : counts.mirrored;
    counts.trashed = MIN(ceil((double)plan->trash / (double)plan->save_every / plan->mirror_every),
                         counts.mirrored - counts.retained);
    return counts;
}

static double price_for(const struct prices *prices, enum store_class storage, double bytes,
                        double time)
{
    return price_month(prices, storage, bytes) * time / PRICE_MONTH;
}

/* What is billed for saves after they have left the trash, and the least that a colder class bills.
 */
static json_t *price_surcharges(const struct plan *plan, const struct prices *prices,
                                struct counts counts, double each)
{
    const struct class_prices *classes = prices->classes;
    double removed = (counts.mirrored - counts.retained) * each;
    double life = (double)plan->retain * (double)plan->save_every + (double)plan->trash +
                  (double)plan->versions;
    double unused = MAX((double)classes[STORE_STANDARD].minimum_duration - life, 0);
    return json_pack("{sf sf sf sf}", "version_dollars",
                     price_for(prices, STORE_STANDARD, removed, (double)plan->versions),
                     "early_deletion_dollars", price_for(prices, STORE_STANDARD, removed, unused),
                     "instant_minimum_dollars",
                     price_for(prices, STORE_GLACIER_IR, counts.retained * each,
                               (double)classes[STORE_GLACIER_IR].minimum_duration),
                     "deep_minimum_dollars",
                     price_for(prices, STORE_DEEP_ARCHIVE, counts.retained * each,
                               (double)classes[STORE_DEEP_ARCHIVE].minimum_duration));
}

static json_t *size_up(const struct plan *plan, const struct prices *prices, struct counts counts,
                       int bytes_per_parameter)
{
    double checkpoint = plan->parameters * bytes_per_parameter;
    double each = checkpoint * plan->runs;
    double archived = counts.retained * each;
    double peak = counts.retained + counts.trashed;
    /* The archive grows evenly up to its peak, and stays there. */
    double average = peak * (1 - peak / counts.mirrored / 2) * each;
    double parts = ceil(checkpoint / (double)blocks_part_size((uint64_t)checkpoint)) + 2;
    double weights = plan->parameters * WEIGHT_BYTES * MIN(counts.saves, 2) * plan->runs;
    double local = checkpoint * (MIN(plan->keep, counts.saves) + HEADROOM);
    double rate = checkpoint * SECOND / (double)plan->save_every / plan->mirror_every;
    json_t *sizes = json_pack("{si sI sI sI sI sI}", "bytes_per_parameter", bytes_per_parameter,
                              "checkpoint_bytes", llround(checkpoint), "local_bytes",
                              llround(local), "upload_rate", llround(rate), "peak_bytes",
                              llround(peak * each), "archived_bytes", llround(archived));
    json_object_update_new(
        sizes, json_pack("{sf sf sf sf sf sf}", "training_dollars",
                         price_for(prices, STORE_STANDARD, average, (double)plan->duration),
                         "request_dollars",
                         price_puts(prices, STORE_STANDARD, parts * counts.mirrored * plan->runs),
                         "standard_dollars", price_month(prices, STORE_STANDARD, archived),
                         "instant_dollars", price_month(prices, STORE_GLACIER_IR, archived),
                         "deep_dollars", price_month(prices, STORE_DEEP_ARCHIVE, archived),
                         "finished_dollars", price_month(prices, STORE_STANDARD, weights)));
    json_object_update_new(sizes, price_surcharges(plan, prices, counts, each));
    return sizes;
}

json_t *estimate_new(const struct plan *plan, const struct prices *prices)
{
    struct counts counts = count(plan);
    return json_pack("{si sI si sI sI sI so so}", "version", ESTIMATE_VERSION, "gb_bytes",
                     (json_int_t)prices->gb, "runs", (int)plan->runs, "saves",
                     (json_int_t)counts.saves, "mirrored", (json_int_t)counts.mirrored, "retained",
                     (json_int_t)counts.retained, "low",
                     size_up(plan, prices, counts, ESTIMATE_LOW_BYTES), "high",
                     size_up(plan, prices, counts, ESTIMATE_HIGH_BYTES));
}
