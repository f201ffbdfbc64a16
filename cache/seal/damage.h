/* Finds files that the disk has damaged: those that are marked as lost, and marked files, which
 * never change, whose size disagrees with the index.
 * Neither of these is called locked. */
#pragma once

#include "cache/seal/draft.h"

/* A loose file is sealed before it is synced, so a power cut can shorten it. If the archive does
 * not have it either, what is left becomes the file, as on any disk. Returns whether that happened.
 */
bool damage_forgive(const struct draft *draft);

/* Why the unit is torn, for the caller to free, or NULL. Damaged files leave held/, so that setting
 * the unit aside brings back stubs for them. */
char *damage_find(const struct draft *draft);
