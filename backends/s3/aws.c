#include "backends/s3/aws.h"

#include <errno.h>

/* The first row whose prefix a region has applies. */
static const struct {
    const char *prefix;
    const char *domain;
    const char *dual_stack_domain;
} partitions[] = {
    {"cn-", "amazonaws.com.cn", "api.amazonwebservices.com.cn"},
    {"eusc-", "amazonaws.eu", "api.amazonwebservices.eu"},
    {"us-iso-", "c2s.ic.gov", "api.aws.ic.gov"},
    {"us-isob-", "sc2s.sgov.gov", "api.aws.scloud"},
    {"us-isof-", "csp.hci.ic.gov", "api.aws.hci.ic.gov"},
    {"eu-isoe-", "cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"},
    {"", "amazonaws.com", "api.aws"},
};

static int read_switch(const struct s3_profile *profile, const char *key, bool *on,
                       struct error *error)
{
    g_autofree char *upper = g_ascii_strup(key, -1);
    g_autofree char *variable = g_strconcat("AWS_", upper, NULL);
    g_autofree char *nested = g_strconcat("s3.", key, NULL);
    g_autofree char *text = g_strstrip(g_strdup(s3_variable(variable) ?: s3_profile_get(profile, nested) ?: s3_profile_get(profile, key) ?: "false"));
    *on = g_ascii_strcasecmp(text, "true") == 0;
    return *on || g_ascii_strcasecmp(text, "false") == 0
               ? 0
               : error_set(error, -EINVAL, "%s, or %s in the profile, must be true or false",
                           variable, key);
}

int aws_read_variant(const struct s3_profile *profile, struct aws_variant *variant,
                     struct error *error)
{
    return read_switch(profile, "use_fips_endpoint", &variant->fips, error)
               ?: read_switch(profile, "use_dualstack_endpoint", &variant->dual_stack, error);
}

char *aws_host(const char *service, const char *region, struct aws_variant variant)
{
    size_t row = 0;
    while (!g_str_has_prefix(region, partitions[row].prefix))
        row++;
    bool is_s3 = g_str_equal(service, "s3");
    /* In GovCloud, the usual endpoint of STS is its FIPS one. */
    bool fips =
        variant.fips && (is_s3 || variant.dual_stack || !g_str_has_prefix(region, "us-gov-"));
    return g_strconcat(service, fips ? "-fips." : ".",
                       variant.dual_stack && is_s3 ? "dualstack." : "", region, ".",
                       variant.dual_stack && !is_s3 ? partitions[row].dual_stack_domain
                                                    : partitions[row].domain,
                       NULL);
}

/* S3 passes on the errors of KMS, under their own names. */
bool aws_error_is_throttling(const char *code)
{
    return code &&
           g_regex_match_simple("Throttl|SlowDown|TooManyRequests|(Limit|Throughput)Exceeded", code,
                                G_REGEX_RAW, 0);
}

bool aws_error_may_pass(const char *code)
{
    return aws_error_is_throttling(code) ||
           (code &&
            g_regex_match_simple(
                "RequestTimeout|PriorRequestNotComplete|TransactionInProgress|InternalError|"
                "ServiceUnavailable|OperationAborted|IncompleteBody|IDPCommunicationError",
                code, G_REGEX_RAW, 0));
}
