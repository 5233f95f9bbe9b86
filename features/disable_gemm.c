/* DisableQuantizationGEMM: one GEMM as if there were no recipe. */
#include <fp8scope/feature.h>

static f8s_status plan(const f8s_site *site) {
    return site->services->disable(site);
}

const f8s_feature disable_gemm_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_GEMM,
    .name = "DisableQuantizationGEMM",
    .deprecated_name = "DisableFP8GEMM",
    .help = "Runs a GEMM in high precision",
    .plan = plan,
};
