/* The CPU as a device: the reference's table, with what is done faster written over it. */
#pragma once

#include "kernels/backend.h"

struct cpu_device {
    struct device device;
    struct backend backend;
    void *workspace;
    size_t workspace_size;
};

/* Memory for the length of one operation, kept for the next. It holds anything. */
f8s_status cpu_workspace(struct device *device, size_t size, void **memory);

f8s_status cpu_gemm(struct device *device, const struct gemm_job *job);
