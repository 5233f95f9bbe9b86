/* Spans as NVTX ranges, and through CUPTI what they launch. struct backend says what each call
 * does. */
#pragma once

#include "kernels/cuda/gpu.h"

void gpu_span_begin(struct gpu *gpu, int64_t id, const char *label);
void gpu_span_end(struct gpu *gpu);
f8s_status gpu_trace_start(struct gpu *gpu);
f8s_status gpu_trace_collect(struct gpu *gpu, activity_sink sink, void *user);

/* Leaves CUPTI to other profilers again. */
void gpu_trace_close(struct gpu *gpu);
