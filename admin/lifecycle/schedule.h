/* ckptfs's lifecycle rules for one prefix of a bucket. Pure; lifecycle.h applies them. */
#pragma once

#include "backends/archive/record.h"

#define SCHEDULE_INSTANT_DAYS 30
#define SCHEDULE_DEEP_DAYS 365
/* No record is larger than this, so a rule for larger objects cannot affect records, even without a
 * tag filter. */
#define SCHEDULE_FOREIGN_SIZE RECORD_MAX_SIZE
#define SCHEDULE_RULES 6

/* Days, where 0 is never. */
struct actions {
    unsigned instant; /* these three count from an object's creation */
    unsigned deep;
    unsigned expire;
    unsigned versions; /* from when a version is replaced */
    unsigned uploads;  /* from when an upload begins */
    unsigned markers;  /* 1 to remove the delete markers that hide no version */
};

struct rule {
    char *id;
    const char *covers; /* in words */
    const char *role;   /* the value of TAG_ROLE that it filters on, or NULL */
    uint64_t larger_than;
    struct actions actions; /* with none, a rule of this id is to be removed */
    const char *folder;     /* below the prefix and with a final slash, or NULL */
};

struct schedule {
    char *bucket;
    char *prefix; /* "", or with a final slash */
    struct rule rules[SCHEDULE_RULES];
};

/* For `path` in the archive at `location`. Only checkpoints that are not pinned ever expire.
 * -EINVAL if objects would leave a class before its minimum duration. The caller clears `schedule`,
 * even then. */
int schedule_make(const char *location, const char *path, const struct actions *actions,
                  bool include_foreign, struct schedule *schedule, struct error *error);
void schedule_clear(struct schedule *schedule);
#define auto_schedule __attribute__((cleanup(schedule_clear)))

bool rule_is_empty(const struct rule *rule);

/* The caller frees these: what a rule does in words, its <Rule>, and a resource with all. */
char *rule_text(const struct rule *rule);
char *rule_xml(const struct schedule *schedule, const struct rule *rule, bool enabled);
char *schedule_terraform(const struct schedule *schedule);
