#include "admin/cost/prices.h"

#include <math.h>
#include <string.h>

#define SMALLEST_BILLED (128 << 10)
/* The overhead that the two cold classes bill for each object: one part for its index, and one in
 * standard storage for its name. */
#define COLD_OVERHEAD (32 << 10)
#define STANDARD_OVERHEAD (8 << 10)
/* An expedited restore of objects over this size goes at no more than this many bytes a second. */
#define EXPEDITED_SIZE 250e6
#define EXPEDITED_RATE 300e6

const struct prices default_prices = {
    .gb = UINT64_C(1) << 30,
    .classes =
        {
            [STORE_STANDARD] = {0.023, 0.005, 0.0004, {0}, {0}, 0, 0},
            [STORE_INTELLIGENT_TIERING] = {0.023, 0.005, 0.0004, {0, 0, 0.03}, {0, 0, 10}, 0, 0},
            [STORE_STANDARD_IA] = {0.0125, 0.01, 0.001, {0.01}, {0}, 30 * DAY, SMALLEST_BILLED},
            [STORE_ONEZONE_IA] = {0.01, 0.01, 0.001, {0.01}, {0}, 30 * DAY, SMALLEST_BILLED},
            [STORE_GLACIER_IR] = {0.004, 0.02, 0.01, {0.03}, {0}, 90 * DAY, SMALLEST_BILLED},
            [STORE_GLACIER] = {0.0036, 0.03, 0.0004, {0.01, 0, 0.03}, {0.05, 0, 10}, 90 * DAY, 0},
            [STORE_DEEP_ARCHIVE] =
                {0.00099, 0.05, 0.0004, {0.02, 0.0025}, {0.1, 0.025}, 180 * DAY, 0},
            [STORE_OTHER_CLASS] = {0.023, 0.005, 0.0004, {0}, {0}, 0, 0},
        },
};

/* 0 where there is no such tier. */
static const int64_t restore_delays[STORE_CLASS_COUNT][STORE_TIER_COUNT] = {
    [STORE_INTELLIGENT_TIERING] = {12 * HOUR, 48 * HOUR, 5 * MINUTE},
    [STORE_GLACIER] = {5 * HOUR, 12 * HOUR, 5 * MINUTE},
    [STORE_DEEP_ARCHIVE] = {12 * HOUR, 48 * HOUR},
};

double price_month(const struct prices *prices, enum store_class storage, double bytes)
{
    return prices->classes[storage].storage * bytes / (double)prices->gb;
}

double price_object_month(const struct prices *prices, enum store_class storage, uint64_t size)
{
    double month =
        price_month(prices, storage, (double)MAX(size, prices->classes[storage].minimum_size));
    if (store_class_needs_restore(storage))
        month += price_month(prices, storage, COLD_OVERHEAD) +
                 price_month(prices, STORE_STANDARD, STANDARD_OVERHEAD);
    return month;
}

double price_early_removal(const struct prices *prices, enum store_class storage, uint64_t size,
                           int64_t age)
{
    int64_t left = MAX(prices->classes[storage].minimum_duration - MAX(age, 0), 0);
    return price_object_month(prices, storage, size) * (double)left / PRICE_MONTH;
}

double price_puts(const struct prices *prices, enum store_class storage, double requests)
{
    return prices->classes[storage].put * requests / 1000;
}

double price_read(const struct prices *prices, enum store_class storage, uint64_t bytes,
                  uint64_t objects)
{
    const struct class_prices *rates = &prices->classes[storage];
    /* The retrieval of a cold object was paid for with its restore. */
    double rate = store_class_needs_restore(storage) ? 0 : rates->retrieval[STORE_TIER_STANDARD];
    return rate * (double)bytes / (double)prices->gb + rates->get * (double)objects / 1000;
}

bool price_restore(const struct prices *prices, enum store_class storage, enum store_tier tier,
                   uint64_t bytes, uint64_t objects, unsigned days, struct restore_quote *quote)
{
    *quote = (struct restore_quote){.delay = restore_delays[storage][tier]};
    if (!quote->delay)
        return !restore_delays[storage][STORE_TIER_STANDARD];
    if (tier == STORE_TIER_EXPEDITED && (double)bytes > EXPEDITED_SIZE * (double)objects)
        quote->delay += (int64_t)ceil((double)bytes / EXPEDITED_RATE) * SECOND;
    const struct class_prices *rates = &prices->classes[storage];
    quote->retrieval = rates->retrieval[tier] * (double)bytes / (double)prices->gb;
    quote->requests = rates->restore[tier] * (double)objects / 1000;
    if (store_class_needs_restore(storage))
        quote->copy = price_month(prices, STORE_STANDARD, (double)bytes) * days * DAY / PRICE_MONTH;
    quote->total = quote->retrieval + quote->requests + quote->copy;
    return true;
}

char *price_text(double dollars)
{
    if (dollars > 0 && dollars < 0.005)
        return g_strdup("<$0.01");
    GString *text = g_string_new(NULL);
    g_string_printf(text, "%.2f", fabs(dollars));
    for (gssize at = (gssize)(text->len - strlen("000.00")); at > 0; at -= 3)
        g_string_insert_c(text, at, ',');
    g_string_prepend(text, dollars <= -0.005 ? "-$" : "$");
    return g_string_free(text, FALSE);
}
