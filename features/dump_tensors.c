/* DumpTensors: the tensors themselves, for the questions that no statistic answers. */
#include <math.h>
#include <stdbool.h>

#include <fp8scope/feature.h>

static const f8s_parameter high_precision_tensor = {
    .size = sizeof(f8s_parameter),
    .type = F8S_PARAMETER_BOOLEAN,
    .name = "high_precision_tensor",
    .help = "the values before the cast; the default if neither is given",
    .fallback = "",
};

static const f8s_parameter quantized_tensor = {
    .size = sizeof(f8s_parameter),
    .type = F8S_PARAMETER_BOOLEAN,
    .name = "quantized_tensor",
    .help = "each copy: its codes, its scales and its decoded values",
    .fallback = "false",
};

static const f8s_parameter directory = {
    .size = sizeof(f8s_parameter),
    .type = F8S_PARAMETER_TEXT,
    .name = "directory",
    .help = "where the files go",
    .fallback = "tensor_dumps",
};

static const f8s_parameter *const parameters[] = {&high_precision_tensor, &quantized_tensor,
                                                  &directory, NULL};

static f8s_status watch(const f8s_site *site) {
    const f8s_services *services = site->services;
    double given = services->number(site, high_precision_tensor.name);
    bool copies = services->number(site, quantized_tensor.name) != 0;
    bool values = isnan(given) ? !copies : given != 0;
    if (!values && !copies)
        return F8S_OK;
    return services->dump(site, services->text(site, directory.name, 0),
                          (values ? F8S_DUMP_VALUES : 0) | (copies ? F8S_DUMP_COPIES : 0));
}

const f8s_feature dump_tensors_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_TENSOR,
    .name = "DumpTensors",
    .help = "Writes tensors as safetensors files",
    .parameters = parameters,
    .watch = watch,
};
