/* LogGemmError: the error that reaches a GEMM's result, which its operands' errors do not tell. */
#include "features/listed_statistics.h"

static const f8s_parameter stats = {
    .size = sizeof(f8s_parameter),
    .type = F8S_PARAMETER_GEMM_STATISTICS,
    .name = "stats",
    .help = "such as gemm_sqnr_db or nvfp4_gemm_cosine",
    .fallback = "[gemm_sqnr_db, gemm_cosine, gemm_norm_ratio]",
};

static const f8s_parameter *const parameters[] = {&stats, NULL};

const f8s_feature log_gemm_error_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_GEMM,
    .name = "LogGemmError",
    .help = "Runs a GEMM on unquantized operands too, and logs how the results differ",
    .parameters = parameters,
    .watch = log_listed_statistics,
};
