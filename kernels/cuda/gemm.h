/* The back end's GEMM, for operands of any scheme, layout and shape. */
#pragma once

#include "kernels/cuda/gpu.h"

f8s_status gpu_gemm(struct gpu *gpu, const struct gemm_job *job);
