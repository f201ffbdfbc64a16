/* What one name says, without a look at the disk. Returned strings are the caller's. */
#pragma once

#include <glib.h>
#include <stdbool.h>
#include <stdint.h>

/* Stands for a number in the name of a save or a series. */
#define NAME_MASK "#"
#define NAME_RAY_DIRECTORY "checkpoint_\\d{4}-\\d\\d-\\d\\d_\\d\\d-\\d\\d-\\d\\d(\\.\\d+)?"
/* Ends the name of the empty file that NeMo keeps beside a save while it writes or deletes it. */
#define NAME_UNFINISHED "-unfinished"

struct numbering {
    int64_t step; /* -1 for a name that carries a time instead */
    bool is_epoch;
    char *save;   /* the name with the numbers masked that differ between ranks */
    char *series; /* the name with all numbers masked */
};

void numbering_clear(struct numbering *numbering);
#define auto_numbering __attribute__((cleanup(numbering_clear)))

/* These return false, and leave `numbering` alone, if the name carries no step. */
bool name_number(const char *name, bool is_directory, struct numbering *numbering);
bool name_number_bare(const char *name, struct numbering *numbering);
/*
 * The first group of `pattern` is the step. With NULL, a word such as "step" must come before it.
 */
bool name_number_by(const GRegex *pattern, const char *name, struct numbering *numbering);
/* By the first of `patterns` that fits. */
bool name_number_by_patterns(const GPtrArray *patterns, const char *name,
                             struct numbering *numbering);

/* Whether a file of this name holds a model's or an optimizer's tensors. */
bool name_is_tensor_file(const char *name);
/* Whether a directory is named like such a file: last.ckpt/. */
bool name_is_tensor_directory(const char *name);
/* Stable-Baselines3 gives a model whatever name it is told, with .zip at the end. */
bool name_may_be_zipped_model(const char *name);

/* The file that this one is saved with: the index of TensorFlow's data file, or the model of
 * Stable-Baselines3's replay buffer. Any other name unchanged. */
char *name_of_bundle(const char *name);
/* Whether name_of_bundle() gives this name for others too. */
bool name_leads_bundle(const char *name);

/* What safetensors calls a file until it is written, whatever its final name. */
bool name_is_anonymous_temporary(const char *name);
/* From Python's tempfile, which Ignite saves through, as do programs that save no tensors. */
bool name_is_python_temporary(const char *name);
bool name_is_orbax_temporary(const char *name);
/* The name that a temporary one is going to be renamed to, or NULL for other names. */
char *name_after_rename(const char *name, bool is_directory);
/* Whether the entry is surely tensor data that its writer has yet to rename. */
bool name_is_temporary_save(const char *name, bool is_directory);
