/* What the name of a save says that it is for. Pure and thread-safe. */
#pragma once

#include <stdbool.h>

/* Whether the name has the word "best": best.pt, model_best.pth.tar, best_checkpoint_2.pt. */
bool name_is_best(const char *name);

/* Whether someone else ranks this save: its name says "best", or carries a score as in acc=0.9 and
 * weights.03-0.25.h5. A setting such as lr=0.01 is no score, nor is one in a name that says "last".
 * `path` is a member's name, or the path of a file from the member down. Below the member, only the
 * path of a tensor file counts: epoch=0-val/loss=0.31.ckpt. */
bool name_is_curated(const char *path);

/* Whether trainers overwrite a save of this name in order to resume from it: last.ckpt, latest.pt,
 * checkpoint_last.pt, ckpt.pt. False for a name with a step, and for best, averaged and final
 * weights. Ask only about the members of unnumbered saves: a pointer can have such a name too. */
bool name_is_rolling_save(const char *name);

/* Whether `path`, from a save's member down, is one file's name that a slash in a metric's name has
 * split: epoch=0-val/loss=0.31.ckpt. If the save has no other file, a trainer resumes from this
 * file and not from the folder. */
bool name_is_split_by_metric(const char *path);

/* Whether a directory of this name holds one piece of each save, and those beside it hold the rest:
 * rank1/, optimizer/. */
bool name_is_piece_directory(const char *name);
