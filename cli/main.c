#include <errno.h>

#include "cli/command.h"
#include "cli/mount_helper.h"
#include "cli/output.h"
#include "cli/run_environment.h"
#include "cli/suggest.h"
#include "formats/export/serve.h"
#include "fs/control/protocol.h"

static const struct command *const commands[] = {
    &command_run,     &command_mount, &command_unmount,   &command_ls,     &command_status,
    &command_latest,  &command_wait,  &command_mirror,    &command_fetch,  &command_evict,
    &command_pin,     &command_unpin, &command_verify,    &command_rm,     &command_undelete,
    &command_restore, &command_join,  &command_adopt,     &command_export, &command_finish,
    &command_cost,    &command_gc,    &command_lifecycle, &command_doctor,
};

static void print_overview(FILE *out)
{
    (void)fputs("Usage: ckptfs COMMAND [ARGUMENTS]\n\n"
                "A filesystem for training checkpoints: saves run at the speed of the local disk,\n"
                "and are mirrored to S3 or a directory in the background.\n\nCommands:\n",
                out);
    for (size_t i = 0; i < G_N_ELEMENTS(commands); i++)
        (void)fprintf(out, "  %-11s%s\n", commands[i]->name, commands[i]->summary);
    (void)fputs("\n`ckptfs COMMAND --help` describes one; `ckptfs --version` prints the version.\n"
                "Exit status: 0 done, 1 failed or timed out, 2 bad usage.\n",
                out);
}

static unsigned required_operands(const struct command *command)
{
    return g_strv_length((char **)command->operands) - command->optional_operands;
}

static void print_help(const struct command *command)
{
    printf("Usage: ckptfs %s", command->name);
    for (unsigned i = 0; command->operands[i]; i++)
        printf(i < required_operands(command) ? " %s" : " [%s]", command->operands[i]);
    printf("%s [OPTIONS]%s\n\n%s\n\nOptions:\n", command->repeats_operand ? "..." : "",
           command->takes_command ? " -- COMMAND..." : "", command->description);
    options_print(command->options, stdout);
}

static const struct command *find_command(const char *name, struct error *error)
{
    struct suggestion nearest = {.typed = name};
    for (size_t i = 0; i < G_N_ELEMENTS(commands); i++) {
        if (g_str_equal(name, commands[i]->name))
            return commands[i];
        suggestion_consider(&nearest, commands[i]->name);
    }
    /* "umount" is equally close to "mount", which is the opposite of what was meant. */
    if (g_str_equal(name, "umount"))
        nearest.best = command_unmount.name;
    g_autofree char *hint =
        nearest.best ? g_strdup_printf(" (did you mean %s?)", nearest.best) : g_strdup("");
    error_set(error, -EINVAL, "unknown command '%s'%s; see `ckptfs --help`", name, hint);
    return NULL;
}

static int check_operands(const struct invocation *invocation, struct error *error)
{
    const char *const *names = invocation->command->operands;
    unsigned wanted = g_strv_length((char **)names);
    unsigned given = invocation->line.operands->len;
    char *const *rest = invocation->line.rest;
    if (invocation->command->takes_command && !(rest && *rest))
        return error_set(error, -EINVAL, "COMMAND is missing; put it last, after --");
    if (invocation->command->takes_command)
        given -= g_strv_length((char **)rest);
    if (given > wanted && !invocation->command->repeats_operand)
        return error_set(error, -EINVAL, "unexpected argument '%s'", operand(invocation, wanted));
    for (unsigned i = 0; i < MAX(given, required_operands(invocation->command)); i++) {
        if (i >= given || !*operand(invocation, i))
            return error_set(error, -EINVAL, "%s is %s", names[MIN(i, wanted - 1)],
                             i >= given ? "missing" : "empty");
    }
    return 0;
}

static int parse_and_run(struct invocation *invocation, char *const *words, struct error *error)
{
    const struct command *command = invocation->command;
    if (options_parse(command->options, words, invocation->arguments, &invocation->line, error) <
        0) {
        if (command->takes_command && invocation->line.operands->len > 1)
            error_set(error, -EINVAL, "unexpected argument '%s'; put -- before COMMAND",
                      operand(invocation, 1));
        return EXIT_USAGE;
    }
    if (invocation->line.wants_help) {
        print_help(command);
        return EXIT_DONE;
    }
    return check_operands(invocation, error) < 0 ? EXIT_USAGE : command->run(invocation, error);
}

/* The caller frees the table. A command that borrows a mount's options starts its daemon in the
 * background. */
static struct option_spec *gather_options(const struct command *command)
{
    GArray *all = g_array_new(true, true, sizeof(struct option_spec));
    const struct command *owners[] = {command, command->borrows_from[0], command->borrows_from[1]};
    for (size_t i = 0; i < G_N_ELEMENTS(owners) && owners[i]; i++)
        for (const struct option_spec *option = owners[i]->options; option->name; option++)
            if (i == 0 || !g_str_equal(option->name, "foreground"))
                g_array_append_val(all, *option);
    return (struct option_spec *)g_array_free(all, false);
}

static int run_command(const char *name, char *const *words, struct error *error)
{
    const struct command *found = find_command(name, error);
    if (!found)
        return EXIT_USAGE;
    g_autofree struct option_spec *options = gather_options(found);
    struct command *command = (struct command[]){*found};
    command->options = options;
    g_autofree struct arguments *arguments =
        g_malloc0(MAX(command->arguments_size, sizeof *arguments));
    arguments->timeout = CONTROL_NO_TIMEOUT;
    struct invocation invocation = {.command = command, .arguments = arguments};
    int status = parse_and_run(&invocation, words, error);
    if (status == EXIT_USAGE && *error->message) {
        struct error cause = *error;
        error_set(error, -EINVAL, "%s; see `ckptfs %s --help`", cause.message, name);
    }
    command_line_clear(&invocation.line);
    options_clear(command->options, arguments);
    arguments_clear(arguments);
    return status;
}

static int run(char *const *words, struct error *error)
{
    static const char *const help[] = {"--help", "-h", "help", NULL};
    if (g_str_equal(words[0], "--version")) {
        puts("ckptfs " CKPTFS_VERSION);
        return EXIT_DONE;
    }
    if (!g_strv_contains(help, words[0]))
        return run_command(words[0], words + 1, error);
    if (words[1])
        return run_command(words[1], (char *[]){"--help", NULL}, error);
    print_overview(stdout);
    return EXIT_DONE;
}

static int run_as_helper(char *const *words, struct error *error)
{
    g_auto(GStrv) translated = NULL;
    if (mount_helper_translate(words, &translated, error) < 0)
        return HELPER_EXIT_USAGE;
    int status = *translated ? run(translated, error) : EXIT_DONE;
    return status == EXIT_DONE    ? status
           : status == EXIT_USAGE ? HELPER_EXIT_USAGE
                                  : HELPER_EXIT_FAILED;
}

int main(int count, char **words)
{
    if (count < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    if (g_str_equal(words[1], SERVE_COMMAND))
        serve_weights(words + 2);
    struct error error = {0};
    g_auto(GStrv) worker = run_as_worker(words + 1);
    int status =
        (mount_helper_is_name(words[0]) ? run_as_helper : run)(worker ? worker : words + 1, &error);
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == EXIT_DONE)
        status =
            exit_status(error_system(&error, -(errno ? errno : EIO), "cannot write the output"));
    if (status != EXIT_DONE && *error.message)
        print_failure(error.message);
    return status;
}
