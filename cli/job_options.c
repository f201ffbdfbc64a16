#include "cli/job_options.h"

#include <errno.h>

#include "job/replica_set.h"

#define OWN(field) offsetof(struct job_arguments, field)

/* The first that is set counts. torchrun comes first, since it may number the nodes its own way. */
static const char *const job_variables[] = {"SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "PET_RDZV_ID",
                                            NULL};
static const char *const nodes_variables[] = {"GROUP_WORLD_SIZE",     "PET_NNODES",
                                              "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES",
                                              "SLURM_NNODES",         NULL};
static const char *const rank_variables[] = {"GROUP_RANK", "PET_NODE_RANK", "SLURM_NODEID", NULL};

struct setting {
    const char *text;
    const char *source; /* a flag or a variable */
};

static int find(const char *given, const char *flag, const char *const *variables,
                struct setting *setting, struct error *error)
{
    *setting = (struct setting){given, flag};
    for (const char *const *name = variables; *name && !(setting->text && *setting->text); name++)
        *setting = (struct setting){g_getenv(*name), *name};
    if (setting->text && *setting->text)
        return 0;
    g_autofree char *names = g_strjoinv(", ", (char **)variables);
    return error_set(error, -EINVAL, "give %s, since none of %s is set", flag, names);
}

static int find_number(const char *given, const char *flag, const char *const *variables,
                       unsigned least, unsigned most, int *number, struct error *error)
{
    struct setting setting;
    guint64 value;
    int rc = find(given, flag, variables, &setting, error);
    if (rc < 0)
        return rc;
    if (!g_ascii_string_to_unsigned(setting.text, 10, least, most, &value, NULL))
        return error_set(error, -EINVAL, "%s: '%s' is not a whole number from %u to %u",
                         setting.source, setting.text, least, most);
    *number = (int)value;
    return 0;
}

bool job_has_size(const struct job_arguments *arguments)
{
    struct setting setting;
    struct error ignored;
    return find(arguments->nodes, "--nodes", nodes_variables, &setting, &ignored) == 0;
}

json_t *job_describe(const struct job_arguments *arguments, struct error *error)
{
    struct setting job;
    int nodes = 0, rank = 0;
    if (find_number(arguments->nodes, "--nodes", nodes_variables, 1, JOB_MAX_NODES, &nodes, error) <
        0)
        return NULL;
    const char *name = arguments->job ? arguments->job : nodes == 1 ? "alone" : NULL;
    const char *number = arguments->rank ? arguments->rank : nodes == 1 ? "0" : NULL;
    if (find(name, "--job", job_variables, &job, error) < 0 ||
        find_number(number, "--rank", rank_variables, 0, (unsigned)nodes - 1, &rank, error) < 0)
        return NULL;
    const char *needy = arguments->peer_address     ? "--peer-address"
                        : arguments->replicas       ? "--replicas"
                        : arguments->peer_bandwidth ? "--peer-bandwidth"
                                                    : NULL;
    if (needy && !arguments->peers) {
        error_set(error, -EINVAL, "%s needs --peers", needy);
        return NULL;
    }
    int replicas = 0;
    if (find_number(arguments->replicas ? arguments->replicas : "1", "--replicas",
                    (const char *const[]){NULL}, 0, REPLICAS_MAX, &replicas, error) < 0)
        return NULL;
    const char *interfaces = arguments->peers ? g_getenv("NCCL_SOCKET_IFNAME") : NULL;
    json_t *options =
        json_pack("{ss si sI si si sb ss* ss*}", "job", job.text, "replicas", replicas,
                  "peer_bandwidth", (json_int_t)arguments->peer_bandwidth, "nodes", nodes, "rank",
                  rank, "peers", arguments->peers, "peer_address", arguments->peer_address,
                  "interfaces", interfaces && *interfaces ? interfaces : NULL);
    if (!options)
        error_set(error, -EINVAL, "%s or the address is not UTF-8", job.source);
    return options;
}

const struct option_spec job_options[] = {
    {"job", "ID", option_text, OWN(job), NULL, "the job's name (default: Slurm's or torchrun's)",
     false},
    {"nodes", "N", option_text, OWN(nodes), NULL, "how many nodes it has (default: likewise)",
     false},
    {"rank", "R", option_text, OWN(rank), NULL, "this node's number, from 0 (default: likewise)",
     false},
    {"peers", NULL, option_flag, OWN(peers), NULL,
     "connect the nodes directly, so that they see one directory", false},
    {"peer-address", "HOST[:PORT]", option_text, OWN(peer_address), NULL,
     "where to listen (default: NCCL_SOCKET_IFNAME's, or the host's)", false},
    {"replicas", "N", option_text, OWN(replicas), NULL,
     "how many other nodes get a replica of each part (default: 1)", false},
    {"peer-bandwidth", "RATE", option_rate, OWN(peer_bandwidth), NULL,
     "bytes a second at which this node fetches replicas (default: no limit)", false},
    OPTION_TIMEOUT,
    {0},
};
