/* Pieces of the regular expressions for names, as formats/match.h takes them. */
#pragma once

#define WORD(words) "(?<![a-z])(?:" words ")(?![a-z])"

#define MODEL_WORD                                                                            \
    WORD("model|ckpt|chkpt|checkpoint|weights?|optim|optimizer|params|adapter|variables|ema|" \
         "train_?state|state_?dict")
#define OUTPUT_WORDS                                                                        \
    "preds?|predictions?|logits|samples?|activations?|embeddings|features|latents|outputs|" \
    "results|rollouts?|attn|attention|grads|gradients|dataset|metrics|stats"
#define OPTIMIZER_WORDS "opt|optim|optimi[sz]ers?"

/* These come before a number. Plurals are left out, because steps=1000 is a setting of a run. */
#define STEP_WORDS "(?:global)?step"
#define ITERATION_WORDS "iter|iteration"
#define SAVE_WORDS "checkpoint|ckpt|chkpt"
#define COUNTER_WORDS STEP_WORDS "|" ITERATION_WORDS "|" SAVE_WORDS "|epoch"
#define RANK_WORDS "rank|shard|part|process|proc|worker|node|host|gpu|[tpdem]p"

/* A whole number that is not the start of 7b, 1e-4, 0.5 or a date. */
#define COUNT                                                               \
    "(?!\\d{4}-\\d\\d-\\d\\d|20\\d\\d[01]\\d[0-3]\\d[-_]\\d{4})(\\d{1,18})" \
    "(?![a-z\\d]|\\.\\d)"
#define COUNTER(words) "(?<![a-z])(?:" words ")[-_=]?" COUNT

/* Any number, a score that has diverged included. */
#define NUMBER "(?:(?<==)-)?\\d+(?:\\.\\d+)?(?:e[-+]\\d+)?|(?<==)-?(?:nan|inf)(?![a-z])"
