/* Running on many ranks, over a communicator that you already have. fp8scope.h states the common
 * rules, and docs/ranks.md the shapes.
 *
 * A call that is *collective* must be made by every rank of its group, in the same order and with
 * the same shapes and flags. The first call that shows a communicator to a context is collective:
 * the context makes a duplicate, so that its traffic never meets yours. Keep the communicator until
 * f8s_close. If a rank does not answer in time, the others get F8S_ERROR_COMM from that call, or on
 * a GPU from a later one, and the group is of no further use.
 */
#ifndef FP8SCOPE_RANKS_H
#define FP8SCOPE_RANKS_H

#include <fp8scope/linear.h>
#include <fp8scope/quantize.h>

#ifdef __cplusplus
extern "C" {
#endif

struct f8s_transport;

/* A group of ranks. Make one with f8s_ranks_nccl(), or f8s_ranks_mpi() of fp8scope/mpi.h. */
typedef struct f8s_ranks {
    uint32_t size;
    uint32_t timeout_ms; /* default: ten minutes; the first that a context sees for a group holds */
    const struct f8s_transport *transport; /* NULL for the device's own */
    intptr_t communicator;
} f8s_ranks;

/* The ranks of an ncclComm_t, for a context on that communicator's GPU. */
static inline f8s_ranks f8s_ranks_nccl(void *communicator) {
    f8s_ranks ranks = {sizeof(f8s_ranks), 0, NULL, (intptr_t)communicator};
    return ranks;
}

/* Casts this rank's rows of a tensor, and fills `result` with those of all the quantizer's ranks in
 * order: bit for bit what f8s_quantize makes of the whole. Codes and scales are sent, unless a
 * shard cuts a block; then the dense rows are, with a warning. Collective. */
f8s_status f8s_all_gather(f8s_quantizer *quantizer, const f8s_tensor *shard, f8s_quantized *result);

typedef struct f8s_reduce_args {
    uint32_t size;
    uint32_t flags; /* none yet */
    const f8s_ranks *ranks;
    const f8s_tensor *tensor; /* dense */
    const char *scheme;       /* to send the terms in, as "e4m3/1x128"; default: as they are */
    f8s_linear *linear;       /* if set, the sum is logged as this layer's grad_weight */
} f8s_reduce_args;

/* Replaces a tensor with its sum over the ranks. Terms are added in FP32 and in the order of the
 * ranks, and every rank gets the same bits. Collective. */
f8s_status f8s_all_reduce(f8s_context *context, const f8s_reduce_args *args);

#ifdef __cplusplus
}
#endif

#endif
