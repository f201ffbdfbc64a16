#include "base/xml.h"

#include <expat.h>
#include <limits.h>
#include <stdbool.h>

#include "base/scope.h"

#define MAX_DEPTH 16
#define MAX_ELEMENTS 100000

struct builder {
    XML_Parser parser;
    struct xml *root;
    struct xml *open[MAX_DEPTH];
    unsigned depth;
    unsigned elements;
    bool refused; /* Expat may make a few more calls after it is stopped */
};

void xml_free(struct xml *node)
{
    if (!node)
        return;
    FOR_EACH (struct xml, child, node->children)
        xml_free(child);
    g_ptr_array_unref(node->children);
    g_string_free(node->text, TRUE);
    g_free(node->name);
    g_free(node);
}

static void refuse(struct builder *builder)
{
    builder->refused = true;
    XML_StopParser(builder->parser, XML_FALSE);
}

static void on_start(void *context, const char *name, const char **attributes G_GNUC_UNUSED)
{
    struct builder *builder = context;
    if (builder->depth == MAX_DEPTH || ++builder->elements > MAX_ELEMENTS)
        refuse(builder);
    if (builder->refused)
        return;
    struct xml *node = g_new(struct xml, 1);
    *node = (struct xml){g_strdup(name), g_string_new(""), g_ptr_array_new()};
    if (builder->depth > 0)
        g_ptr_array_add(builder->open[builder->depth - 1]->children, node);
    else
        builder->root = node;
    builder->open[builder->depth++] = node;
}

static void on_end(void *context, const char *name G_GNUC_UNUSED)
{
    struct builder *builder = context;
    if (!builder->refused)
        builder->depth--;
}

static void on_text(void *context, const char *text, int length)
{
    struct builder *builder = context;
    if (!builder->refused)
        g_string_append_len(builder->open[builder->depth - 1]->text, text, length);
}

static void on_doctype(void *context, const char *name G_GNUC_UNUSED,
                       const char *system G_GNUC_UNUSED, const char *public G_GNUC_UNUSED,
                       int subset G_GNUC_UNUSED)
{
    refuse(context);
}

struct xml *xml_parse(const char *text, size_t length)
{
    /* A slow reply is kept alive with spaces, which XML forbids before its declaration. */
    for (; length > 0 && g_ascii_isspace(*text); length--)
        text++;
    struct builder builder = {.parser = XML_ParserCreate(NULL)};
    XML_SetUserData(builder.parser, &builder);
    XML_SetElementHandler(builder.parser, on_start, on_end);
    XML_SetCharacterDataHandler(builder.parser, on_text);
    XML_SetStartDoctypeDeclHandler(builder.parser, on_doctype);
    if (length > INT_MAX || XML_Parse(builder.parser, text, (int)length, XML_TRUE) != XML_STATUS_OK)
        g_clear_pointer(&builder.root, xml_free);
    XML_ParserFree(builder.parser);
    return builder.root;
}

const struct xml *xml_child(const struct xml *node, const char *name)
{
    if (node)
        FOR_EACH (struct xml, child, node->children)
            if (g_str_equal(child->name, name))
                return child;
    return NULL;
}

const char *xml_text(const struct xml *node, const char *name)
{
    const struct xml *child = xml_child(node, name);
    return child ? child->text->str : NULL;
}
