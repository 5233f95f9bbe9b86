/* PerTensorScaling: current scaling for some operands, under any recipe. */
#include <fp8scope/feature.h>

static f8s_status plan(const f8s_site *site) {
    return site->services->set_scheme(site, "/tensor");
}

const f8s_feature per_tensor_scaling_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_OPERAND,
    .name = "PerTensorScaling",
    .help = "Casts a tensor to FP8 with one scale, from its current amax",
    .plan = plan,
};
