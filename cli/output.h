/* What commands print. Text from the daemon is made printable here. */
#pragma once

#include <glib.h>
#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

/* Cells, row by row. */
struct table {
    const char *alignment; /* 'l' or 'r' for each column */
    GPtrArray *cells;
};

struct table table_new(const char *alignment);
/* Adds the next cell. */
void table_add(struct table *table, const char *format, ...) G_GNUC_PRINTF(2, 3);
/* Adds the next cells, up to a NULL. */
void table_add_cells(struct table *table, ...) G_GNUC_NULL_TERMINATED;
/* Prints it and frees its cells. */
void table_print(struct table *table, FILE *out);

/* A field of an object, or "" or 0 if it is missing or null. */
const char *field_text(const json_t *object, const char *key);
long long field_number(const json_t *object, const char *key);
static inline bool field_flag(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

/* A number of bytes as "1.5 GiB", and a time as "5m02s ago". The caller frees them. */
char *field_size(const json_t *object, const char *key);
char *field_age(const json_t *object, const char *key);

/* Prints the path unchanged, as a script needs it, except that it is made printable for a
 * terminal. */
void print_path(const char *path);
void print_json(const json_t *value);
/* "VERB 3 items (1.5 GiB)", from {items, bytes}. */
void print_tally(const char *verb, const json_t *tally);
/* A line on stderr, "LABEL: PATH: WHY", for each of an array of {path, why}. */
void print_reasons(const char *label, const json_t *reasons);

/* One line on stderr, with control characters escaped. */
void print_failure(const char *text);
void print_warning(const char *format, ...) G_GNUC_PRINTF(1, 2);
