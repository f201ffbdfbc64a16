/* Some servers accept a rule and drop part of it. One that drops the tag from a filter would expire
 * the whole prefix, records and all. So the rules are written disabled and read back, and only then
 * enabled and read back again. */
#include "admin/lifecycle/apply.h"

#include <errno.h>

#include "backends/archive/tags.h"
#include "base/clock.h"
#include "base/scope.h"
#include "base/text.h"
#include "base/xml.h"

#define MAX_RULES 1000
/* AWS may go on giving the old rules for a while. */
#define PROPAGATION (60 * SECOND)
#define POLL (500 * MILLISECOND)

static bool is_one_of(const struct xml *node, const char *const *names)
{
    return g_strv_contains(names, node->name);
}

static char *join_sorted(GPtrArray *parts)
{
    g_ptr_array_sort(parts, text_compare);
    g_ptr_array_add(parts, NULL);
    return g_strjoinv(" ", (char **)parts->pdata);
}

/* Appends a canonical form of `node` for comparing rules. It ignores what servers differ in: order,
 * wrapper elements and default values. */
static void add_meaning(GPtrArray *parts, const struct xml *node)
{
    static const char *const wrappers[] = {"Filter", "And", NULL};
    static const char *const defaults[] = {"", "0", "false", NULL};
    g_autoptr(GPtrArray) inner = g_ptr_array_new_with_free_func(g_free);
    FOR_EACH (struct xml, child, node->children)
        add_meaning(is_one_of(node, wrappers) ? parts : inner, child);
    g_autofree char *text = node->children->len ? join_sorted(inner) : g_strdup(node->text->str);
    bool literal = is_one_of(node, (const char *[]){"Prefix", "Value", NULL});
    if (!is_one_of(node, wrappers) && (literal ? *text : !g_strv_contains(defaults, text)))
        g_ptr_array_add(parts, g_strdup_printf("%s(%s)", node->name, text));
}

/* The canonical form of a rule's filter, or of the whole rule. The id is left out, because a server
 * invents one for a rule that has none. */
static char *meaning_of(const struct xml *rule, bool filter_only)
{
    g_autoptr(GPtrArray) parts = g_ptr_array_new_with_free_func(g_free);
    FOR_EACH (struct xml, child, rule->children)
        if (filter_only ? is_one_of(child, (const char *[]){"Filter", "Prefix", NULL})
                        : !g_str_equal(child->name, "ID"))
            add_meaning(parts, child);
    return join_sorted(parts);
}

/* `xml` may be NULL. The result has the rules as its only children. */
static struct xml *parse_rules(const char *xml)
{
    xml = xml ?: "<LifecycleConfiguration/>";
    struct xml *root = xml_parse(xml, strlen(xml));
    g_assert(root); /* it was parsed when it arrived, or written here */
    for (guint i = root->children->len; i-- > 0;)
        if (!g_str_equal(((struct xml *)root->children->pdata[i])->name, "Rule"))
            xml_free(g_ptr_array_steal_index(root->children, i));
    return root;
}

static char *meaning_of_all(const char *xml)
{
    g_autoptr(Xml) root = parse_rules(xml);
    g_autoptr(GPtrArray) parts = g_ptr_array_new_with_free_func(g_free);
    FOR_EACH (struct xml, rule, root->children) {
        g_autofree char *meaning = meaning_of(rule, false);
        g_ptr_array_add(parts, g_strconcat(meaning, ";", NULL));
    }
    return join_sorted(parts);
}

static bool mean_the_same(const char *left, const char *right)
{
    g_autofree char *first = meaning_of_all(left);
    g_autofree char *second = meaning_of_all(right);
    return g_str_equal(first, second);
}

static int explain_difference(const char *sent, const char *stored, struct error *error)
{
    g_autoptr(Xml) wanted = parse_rules(sent);
    g_autoptr(Xml) found = parse_rules(stored);
    /* Look for an altered filter first, since that is the more dangerous change. */
    for (int filter_only = true; filter_only >= false; filter_only--)
        FOR_EACH (struct xml, rule, wanted->children)
            FOR_EACH (struct xml, other, found->children) {
                const char *id = xml_text(rule, "ID");
                if (!id || g_strcmp0(id, xml_text(other, "ID")) != 0)
                    continue;
                g_autofree char *before = meaning_of(rule, filter_only);
                g_autofree char *after = meaning_of(other, filter_only);
                if (!g_str_equal(before, after))
                    return error_set(
                        error, -EBADMSG,
                        "the store altered the %s of rule '%s', from [%.250s] to [%.250s]",
                        filter_only ? "filter" : "actions", id, before, after);
            }
    return error_set(error, -EBADMSG, "the store was given %u rules, and gives back %u that differ",
                     wanted->children->len, found->children->len);
}

static void write_node(GString *out, const struct xml *node)
{
    g_autofree char *text = g_markup_escape_text(node->children->len ? "" : node->text->str, -1);
    g_string_append_printf(out, "<%s>%s", node->name, text);
    FOR_EACH (struct xml, child, node->children)
        write_node(out, child);
    g_string_append_printf(out, "</%s>", node->name);
}

/* AWS refuses to mix rules that have a filter with those of the old style, which have a bare
 * prefix. */
static void write_rule(GString *out, const struct xml *rule)
{
    g_string_append(out, "<Rule>");
    FOR_EACH (struct xml, child, rule->children) {
        bool bare = g_str_equal(child->name, "Prefix") && !xml_child(rule, "Filter");
        g_string_append(out, bare ? "<Filter>" : "");
        write_node(out, child);
        g_string_append(out, bare ? "</Filter>" : "");
    }
    g_string_append(out, "</Rule>");
}

/* NULL if that leaves no rule. */
static char *merge(const struct schedule *schedule, const char *others, bool enabled)
{
    g_autoptr(GString) rules = g_string_new(others);
    for (size_t i = 0; i < SCHEDULE_RULES; i++) {
        g_autofree char *xml = rule_xml(schedule, &schedule->rules[i], enabled);
        g_string_append(rules, rule_is_empty(&schedule->rules[i]) ? "" : xml);
    }
    return rules->len ? g_strdup_printf("<LifecycleConfiguration xmlns=\"" S3_NAMESPACE
                                        "\">%s</LifecycleConfiguration>",
                                        rules->str)
                      : NULL;
}

static bool is_ours(const struct schedule *schedule, const struct xml *rule)
{
    for (size_t i = 0; i < SCHEDULE_RULES; i++)
        if (g_strcmp0(xml_text(rule, "ID"), schedule->rules[i].id) == 0)
            return true;
    return false;
}

static const struct xml *filter_of(const struct xml *rule)
{
    const struct xml *filter = xml_child(rule, "Filter") ?: rule;
    return xml_child(filter, "And") ?: filter;
}

/* Of the objects below `prefix`, which have ckptfs's tags or none. */
static bool expires_versions(const struct xml *rule, const char *prefix, bool tagged)
{
    const struct xml *filter = filter_of(rule);
    const struct xml *tag = xml_child(filter, "Tag");
    return g_strcmp0(xml_text(rule, "Status"), "Enabled") == 0 &&
           xml_child(rule, "NoncurrentVersionExpiration") &&
           (!tag || (tagged && g_strcmp0(xml_text(tag, "Key"), TAG_ROLE) == 0)) &&
           g_str_has_prefix(prefix, xml_text(filter, "Prefix") ?: "");
}

static bool harms_records(const struct xml *rule, const char *records)
{
    const struct xml *filter = filter_of(rule);
    const char *prefix = xml_text(filter, "Prefix") ?: "";
    guint64 size = g_ascii_strtoull(xml_text(filter, "ObjectSizeGreaterThan") ?: "", NULL, 10);
    if (g_strcmp0(xml_text(rule, "Status"), "Enabled") != 0 || xml_child(filter, "Tag") ||
        size >= SCHEDULE_FOREIGN_SIZE ||
        !(g_str_has_prefix(records, prefix) || g_str_has_prefix(prefix, records)))
        return false;
    FOR_EACH (struct xml, action, rule->children)
        if (g_str_equal(action->name, "Expiration")
                ? xml_child(action, "Days") || xml_child(action, "Date")
                : g_str_equal(action->name, "Transition") &&
                      store_class_needs_restore(
                          store_class_named(xml_text(action, "StorageClass"))))
            return true;
    return false;
}

int lifecycle_read(struct store *store, const struct schedule *schedule, struct bucket_rules *rules,
                   struct error *error)
{
    *rules = (struct bucket_rules){.hazards = g_ptr_array_new_with_free_func(g_free)};
    int rc =
        store->ops->check(store, error) ?: store->ops->get_lifecycle(store, &rules->stored, error);
    if (rc < 0)
        return error_prefix(error, rc, "cannot read the bucket's rules");
    g_autoptr(Xml) root = parse_rules(rules->stored.xml);
    g_autofree char *records = g_strconcat(schedule->prefix, ARCHIVE_OWN "/", NULL);
    GString *others = g_string_new("");
    FOR_EACH (struct xml, rule, root->children) {
        rules->expires_versions |= expires_versions(rule, schedule->prefix, true);
        rules->expires_records |= expires_versions(rule, records, false);
        if (is_ours(schedule, rule))
            continue;
        write_rule(others, rule);
        rules->other_count++;
        if (harms_records(rule, records))
            g_ptr_array_add(rules->hazards, g_strdup(xml_text(rule, "ID") ?: ""));
    }
    rules->others = g_string_free(others, FALSE);
    g_autofree char *wanted = merge(schedule, rules->others, true);
    rules->in_place = mean_the_same(wanted, rules->stored.xml);
    return 0;
}

static void clear_lifecycle(struct store_lifecycle *lifecycle)
{
    g_free(lifecycle->xml);
    g_free(lifecycle->small_objects);
}

void bucket_rules_clear(struct bucket_rules *rules)
{
    clear_lifecycle(&rules->stored);
    g_free(rules->others);
    g_clear_pointer(&rules->hazards, g_ptr_array_unref);
}

/* `earlier` (NULL-terminated) has the canonical forms of the bucket's previous rules, which the
 * server may keep returning for a while. */
static int confirm(struct store *store, const char *sent, const char *const *earlier,
                   struct error *error)
{
    for (int64_t deadline = clock_steady() + PROPAGATION;; clock_sleep(POLL)) {
        __attribute__((cleanup(clear_lifecycle))) struct store_lifecycle stored = {0};
        int rc = store->ops->get_lifecycle(store, &stored, error);
        if (rc < 0 || mean_the_same(sent, stored.xml))
            return rc;
        g_autofree char *meaning = meaning_of_all(stored.xml);
        if (!g_strv_contains(earlier, meaning) || clock_steady() > deadline)
            return explain_difference(sent, stored.xml, error);
    }
}

static int undo(struct store *store, const struct bucket_rules *before, int rc, struct error *error)
{
    struct error cause = *error;
    struct error second;
    if (store->ops->set_lifecycle(store, &before->stored, &second) < 0)
        return error_set(error, -ENOTRECOVERABLE, "%.500s; and undoing the change failed: %.400s",
                         cause.message, second.message);
    return error_set(error, rc, "%.900s; the bucket's rules are as they were", cause.message);
}

int lifecycle_apply(struct store *store, const struct schedule *schedule,
                    const struct bucket_rules *before, struct error *error)
{
    if (before->other_count > MAX_RULES - SCHEDULE_RULES)
        return error_set(error, -E2BIG, "the bucket has %u other rules, and S3 allows %d in all",
                         before->other_count, MAX_RULES);
    g_autofree char *disabled = merge(schedule, before->others, false);
    g_autofree char *enabled = merge(schedule, before->others, true);
    struct store_lifecycle next = {disabled, before->stored.small_objects};
    int rc = store->ops->set_lifecycle(store, &next, error);
    if (rc == -EINVAL || rc == -EOPNOTSUPP)
        return error_prefix(error, rc,
                            "the store refuses the rules; turn off the actions that it lacks, as "
                            "for MinIO with --instant-after never --deep-after never "
                            "--uploads-after never");
    if (rc == -EACCES)
        return rc;

    g_autofree char *at_first = meaning_of_all(before->stored.xml);
    g_autofree char *on_trial = meaning_of_all(disabled);
    next.xml = enabled;
    rc = rc ?: confirm(store, disabled, (const char *[]){at_first, NULL}, error)
                ?: store->ops->set_lifecycle(store, &next, error)
                       ?: confirm(store, enabled, (const char *[]){at_first, on_trial, NULL}, error);
    return rc < 0 ? undo(store, before, rc, error) : 0;
}
