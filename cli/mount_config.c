#include "cli/mount_config.h"

#include "base/scope.h"
#include "cli/config.h"
#include "fs/mounts.h"

int option_when_full(const char *text, void *field, struct error *error)
{
    bool skip = g_ascii_strcasecmp(text, "skip") == 0;
    if (!skip && g_ascii_strcasecmp(text, "fail") != 0)
        return error_set(error, -EINVAL, "'%s' is neither fail nor skip", text);
    *(enum when_full *)field = skip ? WHEN_FULL_SKIP : WHEN_FULL_FAIL;
    return 0;
}

#define RULE(field) offsetof(struct run_rules, rules.field)

static const struct option_spec run_options[] = {
    {"keep", "N", option_count, RULE(keep), NULL, "", false},
    {"mirror-every", "N", option_count, RULE(mirror_every), NULL, "", false},
    {"when-full", "fail|skip", option_when_full, RULE(when_full), NULL, "", false},
    {"trash", "TIME", option_duration, RULE(trash), NULL, "", false},
    {0},
};

static void run_rules_free(void *item)
{
    g_free(((struct run_rules *)item)->path);
    g_free(item);
}

static void *open_run(void *target, const char *path)
{
    struct cache_config *config = &((struct arguments *)target)->mount.cache;
    if (!config->runs)
        config->runs = g_ptr_array_new_with_free_func(run_rules_free);
    struct run_rules *run = g_new(struct run_rules, 1);
    *run = (struct run_rules){g_strdup(path), {.trash = -1}};
    g_ptr_array_add(config->runs, run);
    return run;
}

int mount_config_load(struct arguments *arguments, GHashTable *given, struct error *error)
{
    static const struct config_sections runs = {"run", run_options, open_run};
    static const struct config_kind kind = {"config file", "mount",
                                            "'keep = 3' or 'read-only = true'", &runs};
    return arguments->config_file ? config_load(&kind, arguments->config_file,
                                                command_mount.options, given, arguments, error)
                                  : 0;
}

static int compare_runs(const void *left, const void *right)
{
    return strcmp((*(struct run_rules *const *)left)->path,
                  (*(struct run_rules *const *)right)->path);
}

int mount_config_place_runs(struct cache_config *config, struct error *error)
{
    if (!config->runs)
        return 0;
    g_autoptr(GHashTable) seen = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct run_rules, run, config->runs) {
        g_autofree char *absolute = g_canonicalize_filename(run->path, config->mountpoint);
        const char *inside = mounts_below(absolute, config->mountpoint);
        if (!inside)
            return error_set(error, -EINVAL, "[run %s] is not in %s; give a path relative to that",
                             run->path, config->mountpoint);
        g_free(run->path);
        run->path = g_strdup(inside);
        if (!g_hash_table_add(seen, run->path))
            return error_set(error, -EINVAL, "[run %s] is there twice; merge the two", run->path);
    }
    g_ptr_array_sort(config->runs, compare_runs);
    return 0;
}

char *mount_default_caches(void)
{
    return g_build_filename(geteuid() == 0 ? "/var/cache" : g_get_user_cache_dir(), "ckptfs", NULL);
}

/* The name depends only on the mountpoint, so mounting again finds any work that was not
 * archived. */
char *mount_default_cache(const char *mountpoint)
{
    g_autofree char *parent = mount_default_caches();
    g_autofree char *name = g_path_get_basename(mountpoint);
    g_autofree char *digest = g_compute_checksum_for_string(G_CHECKSUM_SHA256, mountpoint, -1);
    return g_strdup_printf("%s/%.64s-%.12s", parent, name, digest);
}
