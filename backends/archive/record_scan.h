/* Every record that a scan comes across, for the commands that work without a mount. */
#pragma once

#include "backends/archive/record.h"

struct scanned_record {
    char *key;
    char *root;            /* where its archive begins: "" unless the store holds several */
    struct record *record; /* NULL if it has gone or cannot be used */
    char *problem;         /* why it cannot be used, or NULL */
};

/* An array that owns `struct scanned_record` items. */
GPtrArray *record_scan_new(void);
/* A store_visitor that adds the item to the ledger `context`, if it is a record. */
void record_scan_visit(void *context, const struct store_item *item);
/* Reads them all. Only a failure of the store is an error. */
int record_scan_read(struct store *store, GPtrArray *record_scan, struct error *error);

/* The end of `key`, starting at its ARCHIVE_OWN component, or NULL if it has none. */
const char *record_scan_own_part(const char *key);
/* What the record is about, as a path in its archive. The caller frees it. */
char *record_scan_path(const struct record *record);
