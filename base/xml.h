/* XML replies as small trees. Attributes are dropped. */
#pragma once

#include <glib.h>

#define S3_NAMESPACE "http://s3.amazonaws.com/doc/2006-03-01/"

typedef struct xml {
    char *name;
    GString *text;
    GPtrArray *children;
} Xml;

/* NULL unless `text` is one whole document with no DOCTYPE, at most 16 deep and of at most 100,000
 * elements. */
struct xml *xml_parse(const char *text, size_t length);
void xml_free(struct xml *node);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Xml, xml_free)

/* The first child with this name, or NULL. `node` may be NULL. */
const struct xml *xml_child(const struct xml *node, const char *name);
/* The text of the first child with this name, or NULL. `node` may be NULL. */
const char *xml_text(const struct xml *node, const char *name);
