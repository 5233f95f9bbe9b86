/* Where the shim meets the stand-in for the CUDA runtime. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The runtime defines this, and the shim calls it for each launch. run() takes a copy of the `size`
 * bytes at `closure`, aligned as by malloc(), and runs the whole grid: at once, or at each replay
 * of a graph. `name` lasts for ever. */
cudaError_t standin_submit(cudaStream_t stream, const char *name, void (*run)(const void *closure),
                           const void *closure, size_t size);

/* The shim defines this: whether blocks, and the threads of each, run from the last to the first.
 */
void shim_set_descending(bool descending);

#ifdef __cplusplus
}
#endif
