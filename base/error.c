#include "base/error.h"

#include <stdarg.h>

static void write_message(struct error *error, const char *cause, const char *format, va_list args)
    G_GNUC_PRINTF(3, 0);

static void write_message(struct error *error, const char *cause, const char *format, va_list args)
{
    if (!error)
        return;
    g_autofree char *context = g_strdup_vprintf(format, args);
    g_autofree char *line = g_strjoin(": ", context, cause, NULL);
    g_strlcpy(error->message, line, sizeof error->message);

    /* A message must be valid UTF-8 to go into JSON, but it may quote a server or have been
     * truncated in the middle of a character. */
    const char *bad;
    while (!g_utf8_validate(error->message, -1, &bad))
        error->message[bad - error->message] = '?';
}

int error_set(struct error *error, int code, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    write_message(error, NULL, format, args);
    va_end(args);
    return code;
}

int error_prefix(struct error *error, int code, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    write_message(error, error ? error->message : NULL, format, args);
    va_end(args);
    return code;
}

int error_system(struct error *error, int code, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    write_message(error, g_strerror(-code), format, args);
    va_end(args);
    return code;
}
