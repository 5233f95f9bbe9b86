#include "features/builtin.h"

extern const f8s_feature fake_quant_feature, override_dtype_feature, per_tensor_scaling_feature,
    disable_gemm_feature, disable_layer_feature, set_recipe_feature;

const f8s_feature *const precision_features[] = {
    &fake_quant_feature,
    &override_dtype_feature,
    &per_tensor_scaling_feature,
    &disable_gemm_feature,
    &disable_layer_feature,
    &set_recipe_feature,
    NULL,
};
