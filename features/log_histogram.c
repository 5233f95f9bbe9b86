/* LogHistogram: where a tensor lies against a format's window. */
#include <fp8scope/feature.h>

static f8s_status watch(const f8s_site *site) {
    return site->services->log_histogram(site);
}

const f8s_feature log_histogram_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_TENSOR,
    .name = "LogHistogram",
    .help = "Logs how many elements have each exponent",
    .watch = watch,
};
