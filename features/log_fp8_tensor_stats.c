/* LogFp8TensorStats: what a cast does to a tensor, or what another recipe's would. */
#include "features/listed_statistics.h"

static const f8s_parameter stats = {
    .size = sizeof(f8s_parameter),
    .type = F8S_PARAMETER_CAST_STATISTICS,
    .name = "stats",
    .help = "such as underflows%, mse_columnwise or mxfp8_sqnr_db",
    .fallback = "[underflows%, overflows%, sqnr_db]",
};

static const f8s_parameter *const parameters[] = {&stats, NULL};

const f8s_feature log_fp8_tensor_stats_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_TENSOR,
    .name = "LogFp8TensorStats",
    .help = "Logs the error of a tensor's cast, under any scheme",
    .parameters = parameters,
    .watch = log_listed_statistics,
};
