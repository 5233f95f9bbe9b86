/* All that the CUDA module exports. This header needs no CUDA toolkit. */
#pragma once

#include "kernels/backend.h"

#define CUDA_MODULE_FILE "libfp8scope_cuda.so"
#define CUDA_MODULE_ENTRY "fp8scope_cuda_module"

/* The module shares the library's inner structs, so the two must come from one release. */
struct cuda_module {
    const char *version; /* stays first in every release */
    size_t backend_size; /* catches a stale module between releases */

    /* The variant is a GPU's number; the default is the calling thread's current GPU. */
    f8s_status (*open)(struct device_request *request, struct device **device);
};

const struct cuda_module *fp8scope_cuda_module(void);
