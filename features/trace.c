/* Trace: where a layer's time goes. */
#include <fp8scope/feature.h>

static f8s_status watch(const f8s_site *site) {
    return site->services->trace(site);
}

const f8s_feature trace_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_LAYER,
    .name = "Trace",
    .help = "Records a timeline of a layer's casts, GEMMs and inspection",
    .watch = watch,
};
