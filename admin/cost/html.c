/* A report as a page. The charts are bars inside its tables, so they need no script, and each
 * figure can be read and copied. */
#include "admin/cost/report.h"
#include "base/json.h"
#include "base/text.h"

#define OPEN_ROWS 12

static const char style[] =
    ":root{color-scheme:light dark;--page:#f5f6f8;--card:#fff;--text:#1c2330;--dim:#5b6575;"
    "--line:#e2e5ea;--kept:#2f6db5;--hidden:#d9730d;--saved:#1b8a5a}"
    "@media(prefers-color-scheme:dark){:root{--page:#14171c;--card:#1e232b;--text:#e6e9ee;"
    "--dim:#9aa4b2;--line:#323945;--kept:#6aa5e8;--hidden:#f0a04b;--saved:#4cc38a}}"
    "*{box-sizing:border-box}"
    "body{margin:0 auto;max-width:68rem;padding:1.5rem 1rem;background:var(--page);"
    "color:var(--text);font:15px/1.45 system-ui,sans-serif}"
    "h1{font-size:1.4rem;margin:0;overflow-wrap:anywhere}h2{font-size:1.05rem;margin:0 0 .5rem}"
    "p,summary,li,small{color:var(--dim)}p{margin:.25rem 0 .75rem}summary{cursor:pointer}"
    "section,.cards div{background:var(--card);border:1px solid var(--line);border-radius:8px;"
    "padding:1rem}section{margin-top:1rem;overflow-x:auto}"
    ".cards{display:grid;gap:1rem;grid-template-columns:repeat(auto-fit,minmax(10rem,1fr))}"
    ".cards b{display:block;font-size:1.5rem}"
    "table{width:100%;min-width:40rem;border-collapse:collapse;table-layout:fixed}"
    "th,td{padding:.3rem .5rem;text-align:right;font-variant-numeric:tabular-nums}"
    "th{color:var(--dim);font-size:.8rem;border-bottom:1px solid var(--line)}"
    "th:first-child,td:first-child{text-align:left;width:30%;overflow-wrap:anywhere}"
    "th:nth-child(2),td:nth-child(2){width:28%}"
    "@media(max-width:44rem){table{min-width:0;font-size:.8rem}th,td{padding:.3rem .2rem}"
    "th:nth-child(2),td:nth-child(2){width:12%}}"
    ".bar{display:flex;height:.9rem}.bar i{display:block}"
    ".key{display:inline-block;width:.7rem;height:.7rem;margin:0 .3rem 0 .8rem}"
    ".key:first-child{margin-left:0}"
    ".kept{background:var(--kept)}.hidden{background:var(--hidden)}.saved{background:var(--saved)}";

static void put_text(GString *page, const char *before, const char *text, const char *after)
{
    g_autofree char *printable = text_printable(text);
    g_autofree char *escaped = g_markup_escape_text(printable, -1);
    g_string_append_printf(page, "%s%s%s", before, escaped, after);
}

static void put_dollars(GString *page, double dollars)
{
    g_autofree char *text = price_text(dollars);
    put_text(page, "<td>", text, "</td>");
}

/* `part` of `whole` is drawn in another colour, and `scale` is the full width. */
static void put_bar(GString *page, double whole, double part, const char *colour, double scale)
{
    double percent = scale > 0 ? 100 / scale : 0;
    g_string_append_printf(page,
                           "<td><div class=\"bar\"><i class=\"kept\" style=\"width:%.2f%%\"></i>"
                           "<i class=\"%s\" style=\"width:%.2f%%\"></i></div></td>",
                           MAX(whole - part, 0) * percent, colour, MAX(part, 0) * percent);
}

static void put_card(GString *page, const char *label, char *figure, const char *detail)
{
    put_text(page, "<div>", label, "");
    put_text(page, "<b>", figure, "</b>");
    put_text(page, "<small>", detail, "</small></div>");
    g_free(figure);
}

static void put_cards(GString *page, const json_t *report)
{
    const json_t *total = json_object_get(report, "total");
    double bytes = report_number(total, "bytes");
    g_autofree char *requests = price_text(report_number(total, "request_dollars"));
    g_autofree char *fees = g_strdup_printf("with %s of request fees", requests);
    g_autofree char *billed =
        g_strdup_printf("%.1f billed GB", bytes / report_number(report, "gb_bytes"));
    g_autofree char *runs = g_strdup_printf("in %.0f objects", report_number(total, "objects"));
    g_string_append(page, "<div class=\"cards\">");
    put_card(page, "Cost a month", price_text(report_number(total, "dollars")), fees);
    put_card(page, "Stored", text_size((uint64_t)bytes), billed);
    put_card(page, "Checkpoints", g_strdup_printf("%.0f", report_number(total, "checkpoints")),
             runs);
    put_card(page, "Hidden cost a month", price_text(report_number(total, "hidden_dollars")),
             "trash, uploads, old versions");
    g_string_append(page, "</div>");
}

static void put_savings(GString *page, const json_t *report)
{
    double total = report_number(json_object_get(report, "total"), "dollars");
    g_string_append(page, "<section><h2>What each step would save, by itself</h2>"
                          "<p><i class=\"key kept\"></i>left<i class=\"key saved\"></i>saved</p>"
                          "<table><tr><th>Step<th><th>Saves a month<th>Leaves<th>Costs once</tr>");
    size_t index;
    json_t *saving;
    json_array_foreach (json_object_get(report, "savings"), index, saving) {
        double saved = report_number(saving, "dollars");
        put_text(page, "<tr><td>", json_get_text(saving, "description"), "</td>");
        put_bar(page, total, saved, "saved", total);
        put_dollars(page, saved);
        put_dollars(page, total - saved);
        put_dollars(page, report_number(saving, "one_time_dollars"));
        g_string_append(page, "</tr>\n");
    }
    g_string_append(page, "</table></section>\n");
}

static void put_row(GString *page, const json_t *row, double scale)
{
    g_autofree char *size = text_size((uint64_t)report_number(row, "bytes"));
    put_text(page, "<tr><td>", json_get_text(row, "name"), "</td>");
    put_bar(page, report_number(row, "dollars"), report_number(row, "hidden_dollars"), "hidden",
            scale);
    put_dollars(page, report_number(row, "dollars"));
    put_text(page, "<td>", size, "</td>");
    if (json_object_get(row, "finish_saves_dollars"))
        put_dollars(page, report_number(row, "finish_saves_dollars"));
    else
        g_string_append_printf(page, "<td>%.0f</td>", report_number(row, "objects"));
    g_string_append(page, "</tr>\n");
}

static void put_rows(GString *page, const json_t *rows, const char *title, const char *last_column)
{
    size_t count = json_array_size(rows);
    g_string_append_printf(page,
                           "<section><h2>By %s</h2><p><i class=\"key kept\"></i>visible"
                           "<i class=\"key hidden\"></i>hidden</p><table><tr><th>Name<th>"
                           "<th>A month<th>Size<th>%s</tr>",
                           title, last_column);
    for (size_t i = 0; i < count; i++) {
        if (i == OPEN_ROWS)
            g_string_append_printf(page, "</table><details><summary>%zu more</summary><table>",
                                   count - i);
        put_row(page, json_array_get(rows, i), report_number(json_array_get(rows, 0), "dollars"));
    }
    g_string_append_printf(page, "</table>%s</section>\n", count > OPEN_ROWS ? "</details>" : "");
}

char *report_html(const json_t *report)
{
    GString *page =
        g_string_new("<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">"
                     "<meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">"
                     "<meta http-equiv=\"Content-Security-Policy\" "
                     "content=\"default-src 'none';style-src 'unsafe-inline'\">");
    put_text(page, "<title>Cost of ", json_get_text(report, "archive"), "</title>");
    g_string_append_printf(page, "<style>%s</style></head><body>\n", style);
    put_text(page, "<h1>Cost of ", json_get_text(report, "archive"), "</h1>");
    g_autoptr(GDateTime) time =
        g_date_time_new_from_unix_utc((gint64)report_number(report, "time"));
    g_autofree char *date = g_date_time_format(time, "%F %H:%M UTC");
    put_text(page, "<p>As listed at ", date, "</p>\n");

    put_cards(page, report);
    put_savings(page, report);
    put_rows(page, json_object_get(report, "runs"), "run", "Finish saves");
    put_rows(page, json_object_get(report, "owners"), "owner", "Objects");
    put_rows(page, json_object_get(report, "classes"), "storage class", "Objects");
    put_rows(page, json_object_get(report, "contents"), "content", "Objects");
    g_string_append(page, "<ul>");
    size_t index;
    json_t *note;
    json_array_foreach (json_object_get(report, "notes"), index, note)
        put_text(page, "<li>", json_string_value(note), "</li>");
    return g_string_free(g_string_append(page, "</ul></body></html>\n"), FALSE);
}
