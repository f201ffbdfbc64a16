#include "cli/prices.h"

#include <errno.h>
#include <string.h>

#include "cli/config.h"

#define MAX_PRICE 1e6
#define MAX_DAYS 36500

static int option_price(const char *text, void *field, struct error *error)
{
    const char *number = text + (*text == '$');
    double price = g_ascii_strtod(number, NULL);
    if (!g_regex_match_simple("^(\\d+\\.?\\d*|\\.\\d+)([eE]-?\\d+)?$", number, 0, 0) ||
        price > MAX_PRICE)
        return error_set(error, -EINVAL,
                         "'%s' is not a price: write dollars with a point, such as 0.023", text);
    *(double *)field = price;
    return 0;
}

static int option_days(const char *text, void *field, struct error *error)
{
    guint64 days;
    if (!g_ascii_string_to_unsigned(text, 10, 0, MAX_DAYS, &days, NULL))
        return error_set(error, -EINVAL, "'%s' is not a whole number of days up to %d", text,
                         MAX_DAYS);
    *(int64_t *)field = (int64_t)days * DAY;
    return 0;
}

static int option_gb(const char *text, void *field, struct error *error)
{
    bool binary = g_str_equal(text, "1073741824") || g_str_equal(text, "2^30");
    if (!binary && !g_str_equal(text, "1000000000") && !g_str_equal(text, "10^9"))
        return error_set(error, -EINVAL, "'%s' is neither 2^30 nor 10^9", text);
    *(uint64_t *)field = binary ? UINT64_C(1) << 30 : 1000000000;
    return 0;
}

#define KEY(name, parse, field)                                          \
    {                                                                    \
        name, "", parse, offsetof(struct prices, field), NULL, "", false \
    }
#define CLASS_KEYS(name, storage_class)                                                  \
    KEY(name, option_price, classes[storage_class].storage),                             \
        KEY(name "-put", option_price, classes[storage_class].put),                      \
        KEY(name "-get", option_price, classes[storage_class].get),                      \
        KEY(name "-retrieval", option_price, classes[storage_class].retrieval[0]),       \
        KEY(name "-minimum-days", option_days, classes[storage_class].minimum_duration), \
        KEY(name "-minimum-size", option_size, classes[storage_class].minimum_size)
#define TIER_KEYS(name, storage_class, tier)                                      \
    KEY(name "-retrieval", option_price, classes[storage_class].retrieval[tier]), \
        KEY(name "-restore", option_price, classes[storage_class].restore[tier])

static const struct option_spec keys[] = {
    KEY("gb", option_gb, gb),
    CLASS_KEYS("standard", STORE_STANDARD),
    CLASS_KEYS("intelligent-tiering", STORE_INTELLIGENT_TIERING),
    CLASS_KEYS("standard-ia", STORE_STANDARD_IA),
    CLASS_KEYS("onezone-ia", STORE_ONEZONE_IA),
    CLASS_KEYS("glacier-ir", STORE_GLACIER_IR),
    CLASS_KEYS("glacier", STORE_GLACIER),
    CLASS_KEYS("deep-archive", STORE_DEEP_ARCHIVE),
    CLASS_KEYS("other", STORE_OTHER_CLASS),
    TIER_KEYS("intelligent-tiering-expedited", STORE_INTELLIGENT_TIERING, STORE_TIER_EXPEDITED),
    KEY("glacier-restore", option_price, classes[STORE_GLACIER].restore[0]),
    TIER_KEYS("glacier-bulk", STORE_GLACIER, STORE_TIER_BULK),
    TIER_KEYS("glacier-expedited", STORE_GLACIER, STORE_TIER_EXPEDITED),
    KEY("deep-archive-restore", option_price, classes[STORE_DEEP_ARCHIVE].restore[0]),
    TIER_KEYS("deep-archive-bulk", STORE_DEEP_ARCHIVE, STORE_TIER_BULK),
    {0},
};

int prices_load(const struct arguments *arguments, struct prices *prices, struct error *error)
{
    static const struct config_kind kind = {"price file", "prices", "'standard = 0.023'", NULL};
    *prices = default_prices;
    const char *path = arguments->prices_file ?: g_getenv("CKPTFS_PRICES");
    return path && *path ? config_load(&kind, path, keys, NULL, prices, error) : 0;
}
