/* LogNvfp4TensorStats: TransformerEngine has a feature apart for FP4 casts. Here the two differ
 * only in their defaults. */
#include "features/listed_statistics.h"

static const f8s_parameter stats = {
    .size = sizeof(f8s_parameter),
    .type = F8S_PARAMETER_CAST_STATISTICS,
    .name = "stats",
    .help = "as for LogFp8TensorStats",
    .fallback = "[underflows%, mse]",
};

static const f8s_parameter *const parameters[] = {&stats, NULL};

const f8s_feature log_nvfp4_tensor_stats_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_TENSOR,
    .name = "LogNvfp4TensorStats",
    .help = "The same, under the name that TransformerEngine has for FP4",
    .parameters = parameters,
    .watch = log_listed_statistics,
};
