/* FakeQuant: the error of one cast, apart from all others in its GEMM. */
#include <fp8scope/feature.h>

static const f8s_parameter quant_format = {
    .size = sizeof(f8s_parameter),
    .type = F8S_PARAMETER_SCHEME,
    .name = "quant_format",
    .help = "a scheme, such as e4m3, e2m1/mx or NVFP4",
};

static const f8s_parameter *const parameters[] = {&quant_format, NULL};

static f8s_status plan(const f8s_site *site) {
    return site->services->fake_quantize(site, site->services->text(site, quant_format.name, 0));
}

const f8s_feature fake_quant_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_OPERAND,
    .name = "FakeQuant",
    .help = "Quantizes and decodes a tensor, and runs its GEMM in high precision",
    .parameters = parameters,
    .plan = plan,
};
