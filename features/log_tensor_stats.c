/* LogTensorStats: what a tensor holds, before any cast. */
#include "features/listed_statistics.h"

static const f8s_parameter stats = {
    .size = sizeof(f8s_parameter),
    .type = F8S_PARAMETER_TENSOR_STATISTICS,
    .name = "stats",
    .help = "such as cur_amax, std or dynamic_range",
    .fallback = "[min, max, mean, std, cur_amax]",
};

static const f8s_parameter *const parameters[] = {&stats, NULL};

const f8s_feature log_tensor_stats_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_TENSOR,
    .name = "LogTensorStats",
    .help = "Logs statistics of a tensor's values",
    .parameters = parameters,
    .watch = log_listed_statistics,
};
