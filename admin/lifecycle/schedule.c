#include "admin/lifecycle/schedule.h"

#include <errno.h>
#include <inttypes.h>

#include "admin/cost/prices.h"
#include "backends/archive/tags.h"
#include "backends/s3/s3.h"

/* It is part of each rule's id, which may have 255 bytes. */
#define MAX_PREFIX 230

static int check_stay(enum store_class storage, unsigned enters, unsigned leaves,
                      struct error *error)
{
    unsigned minimum = (unsigned)(default_prices.classes[storage].minimum_duration / DAY);
    if (!enters || !leaves || leaves >= enters + minimum)
        return 0;
    return error_set(error, -EINVAL,
                     "objects would enter %s after %u days and leave after %u, but it bills for "
                     "%u: leave after %u or more, or skip that class with 'never'",
                     store_class_name(storage), enters, leaves, minimum, enters + minimum);
}

static int check_actions(const struct actions *actions, struct error *error)
{
    return check_stay(STORE_GLACIER_IR, actions->instant, actions->deep ?: actions->expire, error)
               ?: check_stay(STORE_DEEP_ARCHIVE, actions->deep, actions->expire, error);
}

static int split_location(const char *location, const char *path, struct schedule *schedule,
                          struct error *error)
{
    if (!g_str_has_prefix(location, S3_SCHEME))
        return error_set(error, -EINVAL,
                         "%s is a directory, and only a bucket has lifecycle rules; `ckptfs gc` "
                         "and `ckptfs finish` work on both",
                         location);
    g_autofree char *whole = g_strconcat(location + strlen(S3_SCHEME), "/", path, NULL);
    g_auto(GStrv) names = g_strsplit(whole, "/", -1);
    g_autoptr(GString) prefix = g_string_new("");
    for (char **name = names + 1; *name; name++)
        if (**name)
            g_string_append_printf(prefix, "%s/", *name);
    schedule->bucket = g_strdup(names[0]);
    schedule->prefix = g_strdup(prefix->str);
    if (!g_regex_match_simple("^[\\w.-]+$", names[0], G_REGEX_RAW | G_REGEX_DOLLAR_ENDONLY, 0) ||
        prefix->len > MAX_PREFIX || !g_utf8_validate(prefix->str, -1, NULL) ||
        g_regex_match_simple("[[:cntrl:]]", prefix->str, 0, 0))
        return error_set(
            error, -EINVAL,
            "give s3://BUCKET/PREFIX, with up to %d bytes of printable UTF-8 in PREFIX",
            MAX_PREFIX);
    return 0;
}

static char *rule_id(const struct schedule *schedule, const char *name)
{
    return g_strconcat("ckptfs:", name, ":", schedule->prefix, NULL);
}

int schedule_make(const char *location, const char *path, const struct actions *actions,
                  bool include_foreign, struct schedule *schedule, struct error *error)
{
    *schedule = (struct schedule){0};
    int rc = split_location(location, path, schedule, error);
    if (rc < 0)
        return rc;
    struct actions kept = {actions->instant, actions->deep, 0, actions->versions, 0, 0};
    struct actions expiring = kept;
    expiring.expire = actions->expire;
    if (actions->expire && actions->expire <= actions->instant)
        expiring.instant = 0;
    if (actions->expire && actions->expire <= actions->deep)
        expiring.deep = 0;

    struct rule *rules = schedule->rules;
    rules[0] = (struct rule){
        rule_id(schedule, "checkpoints"), "checkpoints", TAG_ROLE_CHECKPOINT, 0, expiring, NULL};
    rules[1] = (struct rule){
        rule_id(schedule, "kept"), "weights, pins, other files", TAG_ROLE_KEEP, 0, kept, NULL};
    rules[2] = (struct rule){rule_id(schedule, "large"),
                             "any object over 64 MiB",
                             NULL,
                             SCHEDULE_FOREIGN_SIZE,
                             include_foreign ? kept : (struct actions){0},
                             NULL};
    /* S3 allows no filter but a prefix here. */
    rules[3] = (struct rule){rule_id(schedule, "uploads"),
                             "any unfinished upload",
                             NULL,
                             0,
                             {.uploads = actions->uploads},
                             NULL};
    rules[4] = (struct rule){rule_id(schedule, "markers"), "delete markers",
                             .actions.markers = actions->versions > 0};
    /* The records of a path in the archive are not below that path. */
    rules[5] =
        (struct rule){rule_id(schedule, "records"), "records",
                      .actions.versions = *path ? 0 : actions->versions, .folder = ARCHIVE_OWN "/"};
    return check_actions(&kept, error) ?: check_actions(&expiring, error);
}

void schedule_clear(struct schedule *schedule)
{
    g_free(schedule->bucket);
    g_free(schedule->prefix);
    for (size_t i = 0; i < SCHEDULE_RULES; i++)
        g_free(schedule->rules[i].id);
    *schedule = (struct schedule){0};
}

enum form {
    AS_TEXT,
    AS_XML,
    AS_TERRAFORM,
};

/* Each action is written as `before`, its days, then `after`; or as `before` alone. */
static const struct {
    size_t offset;
    struct {
        const char *before;
        const char *after;
    } forms[3];
} action_forms[] = {
    {offsetof(struct actions, instant),
     {{", Glacier Instant Retrieval after ", "d"},
      {"<Transition><Days>", "</Days><StorageClass>GLACIER_IR</StorageClass></Transition>"},
      {"    transition {\n      days          = ",
       "\n      storage_class = \"GLACIER_IR\"\n    }\n"}}},
    {offsetof(struct actions, deep),
     {{", Deep Archive after ", "d"},
      {"<Transition><Days>", "</Days><StorageClass>DEEP_ARCHIVE</StorageClass></Transition>"},
      {"    transition {\n      days          = ",
       "\n      storage_class = \"DEEP_ARCHIVE\"\n    }\n"}}},
    {offsetof(struct actions, expire),
     {{", DELETED after ", "d"},
      {"<Expiration><Days>", "</Days></Expiration>"},
      {"    expiration {\n      days = ", "\n    }\n"}}},
    {offsetof(struct actions, versions),
     {{", old versions deleted after ", "d"},
      {"<NoncurrentVersionExpiration><NoncurrentDays>",
       "</NoncurrentDays></NoncurrentVersionExpiration>"},
      {"    noncurrent_version_expiration {\n      noncurrent_days = ", "\n    }\n"}}},
    {offsetof(struct actions, uploads),
     {{", aborted after ", "d"},
      {"<AbortIncompleteMultipartUpload><DaysAfterInitiation>",
       "</DaysAfterInitiation></AbortIncompleteMultipartUpload>"},
      {"    abort_incomplete_multipart_upload {\n      days_after_initiation = ", "\n    }\n"}}},
    {offsetof(struct actions, markers),
     {{", removed once they hide nothing", NULL},
      {"<Expiration><ExpiredObjectDeleteMarker>true</ExpiredObjectDeleteMarker></Expiration>",
       NULL},
      {"    expiration {\n      expired_object_delete_marker = true\n    }\n", NULL}}},
};

static void put_actions(GString *out, const struct rule *rule, enum form form)
{
    for (size_t i = 0; i < G_N_ELEMENTS(action_forms); i++) {
        unsigned days = G_STRUCT_MEMBER(unsigned, &rule->actions, action_forms[i].offset);
        if (days)
            g_string_append(out, action_forms[i].forms[form].before);
        if (days && action_forms[i].forms[form].after)
            g_string_append_printf(out, "%u%s", days, action_forms[i].forms[form].after);
    }
}

bool rule_is_empty(const struct rule *rule)
{
    return memcmp(&rule->actions, &(struct actions){0}, sizeof rule->actions) == 0;
}

char *rule_text(const struct rule *rule)
{
    GString *text = g_string_new("");
    put_actions(text, rule, AS_TEXT);
    return g_string_free(g_string_erase(text, 0, text->len ? 2 : 0), FALSE);
}

char *rule_xml(const struct schedule *schedule, const struct rule *rule, bool enabled)
{
    g_autofree char *id = g_markup_escape_text(rule->id, -1);
    g_autofree char *prefix = g_markup_printf_escaped("%s%s", schedule->prefix, rule->folder ?: "");
    bool filtered = rule->role || rule->larger_than;
    bool joined = filtered && *prefix;
    GString *xml = g_string_new("");
    g_string_printf(xml, "<Rule><ID>%s</ID><Filter>%s", id, joined ? "<And>" : "");
    if (*prefix || !filtered)
        g_string_append_printf(xml, "<Prefix>%s</Prefix>", prefix);
    if (rule->role)
        g_string_append_printf(xml, "<Tag><Key>" TAG_ROLE "</Key><Value>%s</Value></Tag>",
                               rule->role);
    if (rule->larger_than)
        g_string_append_printf(xml, "<ObjectSizeGreaterThan>%" PRIu64 "</ObjectSizeGreaterThan>",
                               rule->larger_than);
    g_string_append_printf(xml, "%s</Filter><Status>%s</Status>", joined ? "</And>" : "",
                           enabled ? "Enabled" : "Disabled");
    put_actions(xml, rule, AS_XML);
    return g_string_free(g_string_append(xml, "</Rule>"), FALSE);
}

static char *hcl_escape(const char *text)
{
    GString *escaped = g_string_new(text);
    g_string_replace(escaped, "\\", "\\\\", 0);
    g_string_replace(escaped, "\"", "\\\"", 0);
    g_string_replace(escaped, "${", "$${", 0);
    g_string_replace(escaped, "%{", "%%{", 0);
    return g_string_free(escaped, FALSE);
}

static void put_hcl_filter(GString *out, const char *prefix, const struct rule *rule)
{
    g_string_append(out, "    filter {\n");
    if (rule->role && *prefix)
        g_string_append_printf(out,
                               "      and {\n        prefix = \"%s\"\n"
                               "        tags   = { " TAG_ROLE " = \"%s\" }\n      }\n",
                               prefix, rule->role);
    else if (rule->role)
        g_string_append_printf(
            out, "      tag {\n        key   = \"" TAG_ROLE "\"\n        value = \"%s\"\n      }\n",
            rule->role);
    else if (rule->larger_than && *prefix)
        g_string_append_printf(out,
                               "      and {\n        prefix                   = \"%s\"\n"
                               "        object_size_greater_than = %" PRIu64 "\n      }\n",
                               prefix, rule->larger_than);
    else if (rule->larger_than)
        g_string_append_printf(out, "      object_size_greater_than = %" PRIu64 "\n",
                               rule->larger_than);
    else
        g_string_append_printf(out, "      prefix = \"%s%s\"\n", prefix, rule->folder ?: "");
    g_string_append(out, "    }\n");
}

char *schedule_terraform(const struct schedule *schedule)
{
    GString *out = g_string_new(
        "# A bucket has one lifecycle configuration, and this resource replaces all of it.\n"
        "# If the bucket has other rules, put them and these in one resource.\n"
        "resource \"aws_s3_bucket_lifecycle_configuration\" \"ckptfs\" {\n");
    g_string_append_printf(out, "  bucket = \"%s\"\n", schedule->bucket);
    g_autofree char *prefix = hcl_escape(schedule->prefix);
    for (const struct rule *rule = schedule->rules; rule < schedule->rules + SCHEDULE_RULES;
         rule++) {
        if (rule_is_empty(rule))
            continue;
        g_autofree char *id = hcl_escape(rule->id);
        g_string_append_printf(out, "\n  rule {\n    id     = \"%s\"\n    status = \"Enabled\"\n",
                               id);
        put_hcl_filter(out, prefix, rule);
        put_actions(out, rule, AS_TERRAFORM);
        g_string_append(out, "  }\n");
    }
    return g_string_free(g_string_append(out, "}\n"), FALSE);
}
