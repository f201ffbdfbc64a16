/* Conversions between Jansson's values and GLib's. Results are the caller's. */
#pragma once

#include <glib.h>
#include <jansson.h>
#include <stdint.h>

/* A field of an untrusted object, borrowed. NULL unless it is a string. */
const char *json_get_text(const json_t *json, const char *field);
/* 0 unless the field is an integer that is not negative. */
int64_t json_get_count(const json_t *json, const char *field);

/* As a base64 string. NULL, or a value that is no string, gives NULL. */
json_t *json_from_bytes(GBytes *bytes);
GBytes *json_to_bytes(const json_t *json);

/* Estimates the memory that parsing `text` would take, in units of under 100 bytes: 1 for each
 * comma and colon, and 3 for each object and array. The text's length is no guide, because a tiny
 * value takes a hundred times its length in memory. */
size_t json_weight(const char *text, size_t length);

json_t *json_from_strings(const GPtrArray *strings);
/* Appends copies of the strings in a JSON array. */
void json_to_strings(const json_t *array, GPtrArray *strings);
