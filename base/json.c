#include "base/json.h"

#include "base/scope.h"

const char *json_get_text(const json_t *json, const char *field)
{
    return json_string_value(json_object_get(json, field));
}

int64_t json_get_count(const json_t *json, const char *field)
{
    return MAX(json_integer_value(json_object_get(json, field)), 0);
}

json_t *json_from_bytes(GBytes *bytes)
{
    if (!bytes)
        return NULL;
    g_autofree char *text = g_base64_encode(g_bytes_get_data(bytes, NULL), g_bytes_get_size(bytes));
    return json_string(text);
}

GBytes *json_to_bytes(const json_t *json)
{
    if (!json_is_string(json))
        return NULL;
    gsize size;
    guchar *data = g_base64_decode(json_string_value(json), &size);
    return g_bytes_new_take(data, size);
}

size_t json_weight(const char *text, size_t length)
{
    size_t weight = 0;
    gboolean in_string = FALSE;
    for (size_t i = 0; i < length; i++) {
        if (text[i] == '"')
            in_string = !in_string;
        else if (in_string)
            i += text[i] == '\\';
        else if (text[i] == '{' || text[i] == '[')
            weight += 3;
        else if (text[i] == ',' || text[i] == ':')
            weight++;
    }
    return weight;
}

json_t *json_from_strings(const GPtrArray *strings)
{
    json_t *array = json_array();
    FOR_EACH (char, text, strings)
        json_array_append_new(array, json_string(text));
    return array;
}

void json_to_strings(const json_t *array, GPtrArray *strings)
{
    for (size_t i = 0; i < json_array_size(array); i++)
        if (json_is_string(json_array_get(array, i)))
            g_ptr_array_add(strings, g_strdup(json_string_value(json_array_get(array, i))));
}
