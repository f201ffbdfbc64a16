/* Sizes, durations and names as people type and read them. Returned strings are the caller's. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/*
 * "4096", "10G", "10GiB", "1.5 tb". Every suffix is a power of 1024, with or without "iB" or "B".
 */
int text_parse_size(const char *text, uint64_t *bytes, struct error *error);
/* "2", "0.5", "250ms", "90s", "10m", "12h", "1d". A bare number is seconds. */
int text_parse_duration(const char *text, int64_t *nanoseconds, struct error *error);

/* How many bytes of UTF-8's byte order mark to skip: 3 or 0. */
size_t text_bom_length(const char *text, size_t length);

/* The place of `text` in a NULL-terminated list, or -1. */
int text_index(const char *const *list, const char *text);
/* For sorting an array of strings. */
int text_compare(const void *left, const void *right);
/* An array that owns copies of the strings. */
GPtrArray *text_array_copy(const GPtrArray *strings);

char *text_size(uint64_t bytes);
char *text_duration(int64_t nanoseconds);
/* Escapes control characters, so that a file name can neither forge a line nor drive a terminal. */
char *text_printable(const char *text);
