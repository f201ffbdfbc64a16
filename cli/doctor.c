#include "cli/doctor.h"

#include "cli/client.h"
#include "cli/mount_config.h"
#include "cli/output.h"
#include "cli/target.h"
#include "fs/control/protocol.h"
#include "peer/address.h"

static const char *const results[] = {"ok", "skipped", "warning", "failed"};

void doctor_find(json_t *findings, const char *check, enum finding finding, const char *remedy,
                 const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    g_autofree char *text = g_strdup_vprintf(format, arguments);
    va_end(arguments);
    g_autofree char *detail = g_utf8_make_valid(text, -1);
    json_array_append_new(findings,
                          json_pack("{ss ss ss ss?}", "check", check, "result", results[finding],
                                    "detail", detail, "remedy", remedy));
}

static void print_findings(const json_t *findings)
{
    struct table table = table_new("lll");
    for (size_t i = 0; i < json_array_size(findings); i++) {
        const json_t *finding = json_array_get(findings, i);
        table_add_cells(&table, field_text(finding, "result"), field_text(finding, "check"),
                        field_text(finding, "detail"), NULL);
        if (*field_text(finding, "remedy"))
            table_add_cells(&table, "", "  remedy", field_text(finding, "remedy"), NULL);
    }
    table_print(&table, stdout);
}

static void check_archive(const struct invocation *invocation, json_t *findings)
{
    const struct arguments *arguments = invocation->arguments;
    if (!operand(invocation, 0)) {
        doctor_find(findings, "archive", FINDING_SKIPPED, NULL, "none was given");
        return;
    }
    auto_target struct target target = {0};
    struct error error;
    if (target_open(invocation, &target, &error) == EXIT_DONE)
        doctor_check_archive(findings, target.store, arguments->mount.cache.read_only);
    else
        doctor_find(
            findings, "credentials", FINDING_FAILED,
            "check ARCHIVE; for S3, set the AWS_* variables, give --profile, or attach a role",
            "%s", error.message);
}

/* Finds nothing unless the operand is in a mount that has peers. */
static void check_peers(const struct invocation *invocation, json_t *findings)
{
    auto_client struct client client = {0};
    json_auto_t *peers = NULL;
    if (!operand(invocation, 0) ||
        client_locate(&client, operand(invocation, 0), FOLLOW_SYMLINK, NULL) < 0 ||
        client_call(&client, "probe-peers", CONTROL_NO_TIMEOUT, &peers, NULL) < 0)
        return;
    size_t reached = 0;
    for (size_t i = 0; i < json_array_size(peers); i++) {
        const char *why = field_text(json_array_get(peers, i), "why");
        reached += !*why;
        if (*why)
            doctor_find(findings, "peers", FINDING_FAILED,
                        "if it is mounted and in the job, " ADDRESS_ADVICE, "%s", why);
    }
    if (reached > 0)
        doctor_find(findings, "peers", FINDING_OK, NULL, "%zu answered", reached);
}

static char *find_cache(const struct invocation *invocation)
{
    const struct cache_config *config = &invocation->arguments->mount.cache;
    auto_client struct client client = {0};
    json_auto_t *status = NULL;
    if (config->directory)
        return mounts_resolve(config->directory);
    if (operand(invocation, 0) &&
        client_locate(&client, operand(invocation, 0), FOLLOW_SYMLINK, NULL) == 0 &&
        client_call(&client, "status", config->store.timeout, &status, NULL) == 0)
        return g_strdup(field_text(status, "cache"));
    return mount_default_caches();
}

static int load_config(struct invocation *invocation, struct error *error)
{
    int rc = mount_config_load(invocation->arguments, invocation->line.given, error);
    if (rc == 0 && !operand(invocation, 0) && invocation->arguments->archive)
        g_ptr_array_add(invocation->line.operands, invocation->arguments->archive);
    return rc;
}

static int run_doctor(struct invocation *invocation, struct error *error)
{
    if (load_config(invocation, error) < 0)
        return EXIT_USAGE;
    json_auto_t *findings = json_array();
    g_autofree char *cache = find_cache(invocation);
    doctor_check_machine(findings, cache);
    check_archive(invocation, findings);
    check_peers(invocation, findings);
    if (invocation->arguments->json)
        print_json(findings);
    else
        print_findings(findings);

    unsigned failed = 0;
    for (size_t i = 0; i < json_array_size(findings); i++)
        failed +=
            g_str_equal(field_text(json_array_get(findings, i), "result"), results[FINDING_FAILED]);
    return failed ? exit_status(error_set(error, -EINVAL, "%u check%s failed", failed,
                                          failed == 1 ? "" : "s"))
                  : EXIT_DONE;
}

const struct command command_doctor = {
    .name = "doctor",
    .operands = {"ARCHIVE"},
    .optional_operands = 1,
    .summary = "check this machine and an archive, and suggest remedies",
    .description = "Makes a trial mount, and tries on ARCHIVE what a mount needs of it. ARCHIVE "
                   "may be a path\n"
                   "in a mount. Exits with 1 if a check fails; a warning does not count.",
    .options =
        (const struct option_spec[]){{"cache", "DIR", option_path, ARGUMENT(mount.cache.directory),
                                      NULL, "where the cache is to be", false},
                                     {"config", "FILE", option_path, ARGUMENT(config_file), NULL,
                                      "check what this config file of a mount says", false},
                                     {"read-only", NULL, option_flag,
                                      ARGUMENT(mount.cache.read_only), NULL,
                                      "write nothing to the archive", false},
                                     OPTIONS_STORE,
                                     OPTION_JSON,
                                     {0}},
    .run = run_doctor,
};
