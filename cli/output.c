#include "cli/output.h"

#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"

struct table table_new(const char *alignment)
{
    return (struct table){alignment, g_ptr_array_new_with_free_func(g_free)};
}

void table_add(struct table *table, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    g_autofree char *text = g_strdup_vprintf(format, args);
    va_end(args);
    g_ptr_array_add(table->cells, text_printable(text));
}

void table_add_cells(struct table *table, ...)
{
    va_list args;
    va_start(args, table);
    for (const char *text; (text = va_arg(args, const char *));)
        table_add(table, "%s", text);
    va_end(args);
}

static int display_width(const char *text)
{
    int width = 0;
    for (; *text; text = g_utf8_next_char(text)) {
        gunichar character = g_utf8_get_char(text);
        if (!g_unichar_iszerowidth(character))
            width += g_unichar_iswide(character) ? 2 : 1;
    }
    return width;
}

void table_print(struct table *table, FILE *out)
{
    size_t columns = strlen(table->alignment);
    g_autoptr(GPtrArray) cells = g_steal_pointer(&table->cells);
    g_autofree int *widths = g_new0(int, columns);
    for (size_t i = 0; i < cells->len; i++)
        widths[i % columns] = MAX(widths[i % columns], display_width(cells->pdata[i]));

    for (size_t row = 0; row < cells->len; row += columns) {
        g_autoptr(GString) line = g_string_new(NULL);
        for (size_t column = 0; column < columns; column++) {
            const char *text = cells->pdata[row + column];
            int padding = widths[column] - display_width(text);
            int before = table->alignment[column] == 'r' ? padding : 0;
            g_string_append_printf(line, "%*s%s%*s  ", before, "", text, padding - before, "");
        }
        (void)fprintf(out, "%s\n", g_strchomp(line->str));
    }
}

const char *field_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

long long field_number(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return json_is_real(value) ? (long long)json_real_value(value) : json_integer_value(value);
}

char *field_size(const json_t *object, const char *key)
{
    return text_size((uint64_t)field_number(object, key));
}

char *field_age(const json_t *object, const char *key)
{
    /* Another node's clock may be ahead. */
    int64_t now = clock_wall() / SECOND;
    int64_t then = field_number(object, key);
    g_autofree char *age = text_duration((now - CLAMP(then, 0, now)) * SECOND);
    return g_strconcat(age, " ago", NULL);
}

void print_path(const char *path)
{
    g_autofree char *printable = text_printable(path);
    puts(isatty(STDOUT_FILENO) ? printable : path);
}

void print_json(const json_t *value)
{
    json_dumpf(value, stdout, JSON_INDENT(2) | JSON_ENCODE_ANY);
    putchar('\n');
}

void print_tally(const char *verb, const json_t *tally)
{
    long long items = field_number(tally, "items");
    g_autofree char *size = field_size(tally, "bytes");
    printf("%s %lld item%s (%s)\n", verb, items, items == 1 ? "" : "s", size);
}

void print_reasons(const char *label, const json_t *reasons)
{
    size_t index;
    json_t *reason;
    json_array_foreach (reasons, index, reason) {
        g_autofree char *path = text_printable(field_text(reason, "path"));
        g_autofree char *why = text_printable(field_text(reason, "why"));
        (void)fprintf(stderr, "%s: %s: %s\n", label, path, why);
    }
}

void print_failure(const char *text)
{
    g_autofree char *line = text_printable(text);
    (void)fprintf(stderr, "ckptfs: %s\n", line);
}

void print_warning(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    g_autofree char *text = g_strdup_vprintf(format, arguments);
    va_end(arguments);
    g_autofree char *line = g_strconcat("warning: ", text, NULL);
    print_failure(line);
}
