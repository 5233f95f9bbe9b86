/* A CUDA module from another release, of which only the version may be read. */
#include "kernels/cuda/module.h"

const struct cuda_module *fp8scope_cuda_module(void) {
    static const struct cuda_module module = {.version = "0.0.1"};
    return &module;
}
