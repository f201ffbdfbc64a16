#include "cache/commands/join_warnings.h"

#include "base/path.h"
#include "cache/commands/latest.h"
#include "job/carry.h"

static bool is_made_up_for(const struct notice *lost, const struct board *board,
                           const GPtrArray *carried)
{
    FOR_EACH (struct carried, one, carried)
        if (notice_precedes(lost, one->set->save) ||
            notice_is_of(lost, one->set->save->directory, one->set->save->name))
            return true;
    return board_supersedes(board, lost, true);
}

/* Rank 0 also knows of the saves of which no joining node has a part. Returns how many. */
static unsigned warn_of_lost_saves(struct command *command, const struct board *board,
                                   const GPtrArray *carried)
{
    unsigned count = 0;
    FOR_EACH (struct notice, notice, board->notices) {
        if (notice->state != NOTICE_TORN || is_made_up_for(notice, board, carried))
            continue;
        g_autofree char *path = path_join(notice->directory, notice->name);
        command_warn(command, path, "the last job's %s could not be committed: %s", path,
                     notice->why ? notice->why : "it is torn");
        count++;
    }
    return count;
}

bool join_warn(struct command *command, const struct roll_call *roll_call,
               const struct leader *leader, const GPtrArray *carried)
{
    const char *run = roll_call->run;
    if (roll_call->old_ranks)
        command_warn(command, run,
                     "the job keeps no replicas, since ckptfs is too old for them on %s",
                     roll_call->old_ranks);
    unsigned flaws =
        leader && leader->board ? warn_of_lost_saves(command, leader->board, carried) : 0;
    flaws += latest_explain(command, run, roll_call->resume, carried);
    bool lost = flaws > 0 && !roll_call->resume;
    if (lost)
        command_warn(command, run,
                     "/%s has been saved to before, but has no whole checkpoint to resume from",
                     run);
    return lost;
}
