#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "backends/archive/tags.h"
#include "cli/command.h"
#include "cli/mount_config.h"
#include "cli/store_options.h"
#include "fs/mounts.h"

static int option_command(const char *text, void *field, struct error *error)
{
    g_autoptr(GError) failure = NULL;
    char ***words = field;
    g_clear_pointer(words, g_strfreev);
    if (!g_shell_parse_argv(text, NULL, words, &failure))
        return error_set(error, -EINVAL, "%s", failure->message);
    /* Make the path absolute, because the daemon changes its working directory. */
    g_autofree char *program = g_find_program_in_path(**words);
    if (!program)
        return error_set(error, -ENOENT, "'%s' is not a program that can be run", **words);
    g_free(**words);
    **words = g_canonicalize_filename(program, NULL);
    return 0;
}

static int option_pattern(const char *text, void *field, struct error *error)
{
    g_autoptr(GError) failure = NULL;
    g_autoptr(GRegex) regex = g_regex_new(text, 0, 0, &failure);
    if (!regex)
        return error_set(error, -EINVAL, "%s", failure->message);
    return option_list(text, field, error);
}

static int option_tag(const char *text, void *field, struct error *error)
{
    int rc = store_check_tag(text, *(char ***)field, error);
    if (rc < 0)
        return rc;
    g_autofree char *key = g_strndup(text, strcspn(text, "="));
    if (g_str_equal(key, TAG_ROLE))
        return error_set(error, -EINVAL, "the key '" TAG_ROLE "' is ckptfs's own");
    rc = option_list(text, field, error);
    char **tags = *(char ***)field;
    unsigned replaced =
        (tags_find(tags, TAG_EXPERIMENT) != NULL) + (tags_find(tags, TAG_OWNER) != NULL);
    if (g_strv_length(tags) - replaced > STORE_MAX_TAGS - TAGS_AUTOMATIC)
        return error_set(error, -EINVAL,
                         "S3 takes %d tags, and ckptfs sets %d: give at most %d others",
                         STORE_MAX_TAGS, TAGS_AUTOMATIC, STORE_MAX_TAGS - TAGS_AUTOMATIC);
    return rc;
}

static int option_encryption(const char *text, void *field, struct error *error)
{
    bool kms = g_ascii_strcasecmp(text, "aws:kms") == 0 || g_ascii_strcasecmp(text, "kms") == 0;
    if (!kms && g_ascii_strcasecmp(text, "AES256") != 0 && g_ascii_strcasecmp(text, "s3") != 0)
        return error_set(error, -EINVAL, "'%s' is neither s3 (AES256) nor kms (aws:kms)", text);
    *(enum store_encryption *)field = kms ? STORE_SSE_KMS : STORE_SSE_S3;
    return 0;
}

static int option_kms_key(const char *text, void *field, struct error *error)
{
    if (strlen(text) > STORE_MAX_KMS_KEY ||
        !g_regex_match_simple("^[!-~]+$", text, G_REGEX_RAW | G_REGEX_DOLLAR_ENDONLY, 0))
        return error_set(error, -EINVAL,
                         "give a key's id, alias or ARN: up to %d ASCII characters, without spaces",
                         STORE_MAX_KMS_KEY);
    g_strlcpy(field, text, STORE_MAX_KMS_KEY + 1);
    return 0;
}

#define CACHE(field) ARGUMENT(mount.cache.field)

static const struct option_spec options[] = {
    {"cache", "DIR", option_path, CACHE(directory), NULL,
     "the local tier (default: under /var/cache/ckptfs, or ~/.cache/ckptfs)", false},
    {"cache-size", "SIZE", option_size, CACHE(size_limit), NULL,
     "keep the cache under this size, such as 500G (default: the disk's)", false},
    {"keep", "N", option_count, CACHE(rules.keep), "3",
     "checkpoints of each series to keep on local disk", false},
    {"mirror-every", "N", option_count, CACHE(rules.mirror_every), "1",
     "archive every Nth; the rest are dropped as they age", false},
    {"when-full", "fail|skip", option_when_full, CACHE(rules.when_full), "fail",
     "skip drops superseded checkpoints that await upload", false},
    {"trash", "TIME", option_duration, CACHE(rules.trash), "1d",
     "how long removed checkpoints can be undeleted", false},
    {"settle", "TIME", option_duration, CACHE(settle), "2", "quiet seconds before a save is sealed",
     false},
    {"pattern", "REGEX", option_pattern, CACHE(patterns), NULL, "another name for checkpoints",
     true},
    {"tag", "KEY=VALUE", option_tag, CACHE(store.tags), NULL, "a tag for every object in S3", true},
    {"node", "NAME", option_text, CACHE(node), NULL,
     "this machine's name in the archive (default: the host name)", false},
    OPTIONS_STORE,
    {"sse", "s3|kms", option_encryption, CACHE(store.encryption), NULL,
     "have S3 encrypt every object (default: as the bucket says)", false},
    {"sse-kms-key", "KEY", option_kms_key, CACHE(store.kms_key), NULL,
     "the KMS key's id, alias or ARN; implies --sse kms", false},
    {"max-bandwidth", "RATE", option_rate, CACHE(store.max_bandwidth), NULL,
     "bytes a second for all uploads, such as 200M", false},
    {"allow-other", NULL, option_flag, ARGUMENT(mount.session.allow_other), NULL,
     "let other users in, as file modes allow", false},
    {"read-only", NULL, option_flag, CACHE(read_only), NULL, "change neither files nor the archive",
     false},
    {"no-passthrough", NULL, option_flag, ARGUMENT(mount.session.no_passthrough), NULL,
     "serve all reads and writes from the daemon", false},
    {"metrics", "HOST:PORT", option_text, ARGUMENT(mount.metrics), NULL,
     "serve Prometheus metrics there; a bare PORT is on loopback", false},
    {"on-commit", "COMMAND", option_command, CACHE(on_commit), NULL,
     "run this, with the path added, for each save that is committed", false},
    {"archive", "ARCHIVE", option_text, ARGUMENT(archive), NULL,
     "s3://BUCKET/PREFIX or a directory; for `mount`, in place of the operand", false},
    {"mountpoint", "DIR", option_path, CACHE(mountpoint), NULL, "where to mount it; likewise",
     false},
    {"foreground", NULL, option_flag, ARGUMENT(mount.foreground), NULL,
     "stay attached, and log to stderr", false},
    {"config", "FILE", option_path, ARGUMENT(config_file), NULL,
     "read these options from an INI file; flags override it", false},
    {0},
};

static char *default_cache(const char *mountpoint, struct error *error)
{
    g_autofree char *parent = mount_default_caches();
    if (g_mkdir_with_parents(parent, 0700) == 0)
        return mount_default_cache(mountpoint);
    error_set(error, -errno, "cannot create %s (%s); choose a directory with --cache", parent,
              g_strerror(errno));
    return NULL;
}

static int find_places(const struct invocation *invocation, struct error *error)
{
    struct arguments *arguments = invocation->arguments;
    struct cache_config *cache = &arguments->mount.cache;
    g_autofree char *configured = (char *)g_steal_pointer(&cache->mountpoint);
    const char *archive = operand(invocation, 0) ? operand(invocation, 0) : arguments->archive;
    const char *mountpoint = operand(invocation, 1) ? operand(invocation, 1) : configured;
    if (!archive || !mountpoint)
        return error_set(error, -EINVAL, "%s is missing", archive ? "MOUNTPOINT" : "ARCHIVE");
    cache->mountpoint = mounts_resolve(mountpoint);
    int rc = store_options_locate(&cache->store, archive, error);
    return rc < 0 ? rc : mount_config_place_runs(cache, error);
}

static int run_mount(struct invocation *invocation, struct error *error)
{
    struct arguments *arguments = invocation->arguments;
    struct cache_config *cache = &arguments->mount.cache;
    if (mount_config_load(arguments, invocation->line.given, error) < 0 ||
        find_places(invocation, error) < 0)
        return EXIT_USAGE;

    g_autofree char *directory =
        cache->directory ? (char *)cache->directory : default_cache(cache->mountpoint, error);
    if (!directory)
        return EXIT_FAILED;
    cache->directory = mounts_resolve(directory);
    if (!cache->node)
        cache->node = g_strdup(g_get_host_name());
    return exit_status(daemon_run(&arguments->mount, error));
}

const struct command command_mount = {
    .name = "mount",
    .operands = {"ARCHIVE", "MOUNTPOINT"},
    .optional_operands = 2,
    .summary = "mount an archive, with a cache on local disk",
    .description = "Mounts ARCHIVE, which is s3://BUCKET/PREFIX or a directory, and returns when "
                   "the mount is\n"
                   "usable. The daemon logs to " DAEMON_LOG
                   " in the cache. The AWS_* variables and files apply.",
    .options = options,
    .run = run_mount,
};
