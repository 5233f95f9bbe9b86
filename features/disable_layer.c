/* DisableQuantizationLayer: a layer as if there were no recipe. */
#include <fp8scope/feature.h>

static f8s_status plan(const f8s_site *site) {
    return site->services->disable(site);
}

const f8s_feature disable_layer_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_LAYER,
    .name = "DisableQuantizationLayer",
    .deprecated_name = "DisableFP8Layer",
    .help = "Runs all three GEMMs of a layer in high precision",
    .plan = plan,
};
