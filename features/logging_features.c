#include "features/builtin.h"

extern const f8s_feature log_tensor_stats_feature, log_fp8_tensor_stats_feature,
    log_nvfp4_tensor_stats_feature, log_gemm_error_feature, log_histogram_feature,
    log_outliers_feature, dump_tensors_feature, capture_on_anomaly_feature, trace_feature;

const f8s_feature *const logging_features[] = {
    &log_tensor_stats_feature,
    &log_fp8_tensor_stats_feature,
    &log_nvfp4_tensor_stats_feature,
    &log_gemm_error_feature,
    &log_histogram_feature,
    &log_outliers_feature,
    &dump_tensors_feature,
    &capture_on_anomaly_feature,
    &trace_feature,
    NULL,
};
