/* Whether a save plainly lacks the files of some ranks. For inspect.c and its checks. */
#pragma once

#include "formats/inspect.h"
#include "formats/pickle.h"

/* How many files or folders there should be, by what one of them records. 0 if none says. */
struct stated_ranks {
    uint64_t zero_partitions; /* DeepSpeed's zero_pp_rank_N */
    uint64_t model_parts;     /* Megatron-LM's mp_rank_NN/ */
};

/* Raises `stated` to what the pickle of a torch.save says. */
void ranks_read_stated(const struct pickle *pickle, struct stated_ranks *stated);

/* What is missing, for people, or NULL. Opens no file. The caller frees it. */
char *ranks_find_missing(const struct save *save, const struct stated_ranks *stated);
