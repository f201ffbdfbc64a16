/* A directory may hold the model twice, as model.safetensors and pytorch_model.bin for example.
 * Then one may be left from an earlier save, or be incomplete, and only a comparison can tell. */
#pragma once

#include "formats/export/catalog.h"

/* Compares each of the catalog's rivals with its model: names and shapes, and with `read_values`
 * the values too. EXPORT_AMBIGUOUS names both if they disagree. The files of a rival that adds
 * nothing are put in `catalog->duplicates`. */
int rivals_compare(struct catalog *catalog, bool has_config, bool read_values, struct error *error);

/* Reads the twins of the tensors that are kept. One that differs is left over. A matrix that
 * differs between ranks gives EXPORT_UNSUPPORTED, since it is no statistic but that rank's own
 * weight. */
int twins_compare(struct catalog *catalog, struct error *error);
