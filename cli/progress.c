#include "cli/progress.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"

#define ERASE_REST "\033[K"
/* A rate measured over a shorter time would be too noisy. */
#define SHORTEST_SAMPLE (500 * MILLISECOND)

char *progress_describe(struct progress *progress, const struct cache_progress *report, int64_t now)
{
    if (!g_str_equal(progress->activity, report->activity) || report->done < progress->first) {
        g_strlcpy(progress->activity, report->activity, sizeof progress->activity);
        progress->started = now;
        progress->first = report->done;
    }
    if (report->total == 0)
        return g_strdup(report->activity);

    uint64_t done = MIN(report->done, report->total);
    g_autofree char *done_text = text_size(done);
    g_autofree char *total_text = text_size(report->total);
    g_autofree char *amount =
        g_strdup_printf("%s %s of %s (%d%%)", report->activity, done_text, total_text,
                        (int)(100.0 * (double)done / (double)report->total));
    int64_t elapsed = now - progress->started;
    if (elapsed < SHORTEST_SAMPLE || done <= progress->first)
        return g_steal_pointer(&amount);

    double rate = (double)(done - progress->first) / (double)elapsed;
    double left = (double)(report->total - done) / rate;
    g_autofree char *rate_text = text_size((uint64_t)(rate * SECOND));
    g_autofree char *left_text = text_duration((int64_t)MIN(left, 999.0 * DAY));
    return g_strdup_printf("%s, %s/s, %s left", amount, rate_text, left_text);
}

int progress_show(void *context, const struct cache_progress *report)
{
    struct progress *progress = context;
    g_autofree char *line = progress_describe(progress, report, clock_steady());
    /* Cut the line to the terminal's width, because a wrapped line cannot be redrawn. */
    struct winsize window = {0};
    (void)ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    (void)fprintf(stderr, "\r%.*s" ERASE_REST, window.ws_col ? window.ws_col - 1 : 79, line);
    progress->shown = true;
    return 0;
}

void progress_end(const struct progress *progress)
{
    if (progress->shown)
        (void)fputs("\r" ERASE_REST, stderr);
}
