/* A layer's cast weight, kept for the other micro-batches of the step.
 *
 * It lasts no longer than the step, so every step records the weight's amax and statistics, and a
 * resumed run, which has no cache, has the bits of one that never stopped. */
#pragma once

#include "core/pass.h"

struct weight_cache {
    struct buffer memory;
    unsigned orientations; /* that it holds; 0 if it is empty */
    enum pass_mode mode;   /* of the forward that filled it */
    uint32_t micro_batch;  /* likewise */
    uint64_t step_serial, plan_version;
    f8s_dtype dtype, compute;
};

/* Casts a checked weight, or if it is `unchanged` reuses an earlier cast that has what is wanted.
 */
f8s_status weight_cache_cast(struct weight_cache *cache, const struct pass *pass,
                             const struct argument *weight, unsigned wanted, bool unchanged,
                             struct pass_operand *operand);
