/* OverrideDtype: another element, scaling or option for some operands. */
#include <fp8scope/feature.h>

static const f8s_parameter dtype = {
    .size = sizeof(f8s_parameter),
    .type = F8S_PARAMETER_SCHEME,
    .name = "dtype",
    .help = "a scheme, such as e5m2/1x128 or bf16; a bare element keeps the recipe's scaling",
};

static const f8s_parameter *const parameters[] = {&dtype, NULL};

static f8s_status plan(const f8s_site *site) {
    return site->services->set_scheme(site, site->services->text(site, dtype.name, 0));
}

const f8s_feature override_dtype_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_OPERAND,
    .name = "OverrideDtype",
    .help = "Casts a tensor to another scheme than the recipe's",
    .parameters = parameters,
    .plan = plan,
};
