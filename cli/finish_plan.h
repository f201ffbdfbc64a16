/* Which checkpoints `ckptfs finish` exports. docs/retention.md has the rules, and describes the
 * receipt: the file that says where the weights came from, and that lets a second try carry on. */
#pragma once

#include "cli/client.h"

#define FINISH_FOLDER "weights"
#define FINISH_RECEIPT "finish.json"

enum role_index {
    FINISH_BEST,
    FINISH_FINAL,
    FINISH_ROLES
};

struct role {
    const char *name;
    const json_t *source; /* its save in the survey; NULL if there is none, or none any more */
    json_t *receipt;      /* its part of the receipt; NULL if the run has no such checkpoint */
    json_t *remains;      /* the files of an earlier export that is no longer whole, or NULL */
    bool is_staged;       /* this try has exported it */
    bool lacks_files; /* an older ckptfs exported it, and did not keep all that this one would */
};

struct finish_plan {
    const struct client *client; /* located at the run */
    bool force;
    bool keep_optimizer;
    json_t *survey; /* from cache_finish_survey() */
    json_t *receipt;
    struct role roles[FINISH_ROLES];
};

void finish_plan_clear(struct finish_plan *plan);
#define auto_finish_plan __attribute__((cleanup(finish_plan_clear)))

/* Given the first four fields, reads any earlier receipt and chooses the roles. `best` is the
 * user's choice as a path in the mount, or NULL. */
int finish_plan_make(struct finish_plan *plan, const char *best, struct error *error);

/* Returns `rc`, the result of reading a save. If the save is cold, the message then says so. */
int finish_explain_cold(const struct finish_plan *plan, const json_t *save, int rc,
                        struct error *error);

/* `name` in the run's weights folder, as a path in the mount or as an absolute one. The caller
 * frees them. */
char *finish_output(const struct finish_plan *plan, const char *name);
char *finish_absolute_output(const struct finish_plan *plan, const char *name);

static inline bool role_is_exported(const struct role *role)
{
    return json_is_string(json_object_get(role->receipt, "weights"));
}
