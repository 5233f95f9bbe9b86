#pragma once

#include "kernels/cuda/gpu.h"

extern const struct backend gpu_backend;

/* Frees a device, however far its opening got. */
void gpu_close(struct device *device);
