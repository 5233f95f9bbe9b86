#include "core/weight_cache.h"

#include "core/context.h"

static bool cache_serves(const struct weight_cache *cache, const struct pass *pass,
                         const struct argument *weight, unsigned wanted) {
    /* An evaluation's cast recorded no amax or statistic, so training must make its own. */
    return (cache->orientations & wanted) == wanted &&
           (cache->mode == PASS_TRAINING || pass->mode == PASS_EVALUATE) &&
           cache->step_serial == pass->layer->context->step_serial &&
           cache->plan_version == pass->layer->plan_version &&
           cache->dtype == weight->matrix.dtype && cache->compute == pass->compute;
}

/* Room for both copies from the start, so that the memory stays put under a captured graph. */
static f8s_status reserve(struct weight_cache *cache, const struct pass *pass,
                          const struct argument *weight) {
    struct pass_operand both;
    TRY(pass_describe(pass, F8S_WEIGHT, weight, WANT_BOTH, &both));
    return buffer_reserve(pass->layer->context->device, &cache->memory,
                          operand_size(&both.operand));
}

f8s_status weight_cache_cast(struct weight_cache *cache, const struct pass *pass,
                             const struct argument *weight, unsigned wanted, bool unchanged,
                             struct pass_operand *operand) {
    if (unchanged && !weight->quantized && cache_serves(cache, pass, weight, wanted)) {
        TRY(pass_describe(pass, F8S_WEIGHT, weight, cache->orientations, operand));
        operand_place(&operand->operand, cache->memory.memory);
        operand->request.micro_batch = cache->micro_batch;
        return F8S_OK;
    }
    if (pass->mode != PASS_RECOMPUTE)
        cache->orientations = 0;
    if (pass->mode == PASS_RECOMPUTE || weight->quantized)
        return pass_cast(pass, F8S_WEIGHT, weight, wanted, NULL, operand);

    TRY(reserve(cache, pass, weight));
    TRY(pass_describe(pass, F8S_WEIGHT, weight, wanted, operand));
    operand_place(&operand->operand, cache->memory.memory);
    TRY(pass_quantize(pass, operand));
    *cache = (struct weight_cache){.memory = cache->memory,
                                   .orientations = wanted,
                                   .mode = pass->mode,
                                   .micro_batch = pass->micro_batch,
                                   .step_serial = pass->layer->context->step_serial,
                                   .plan_version = pass->layer->plan_version,
                                   .dtype = weight->matrix.dtype,
                                   .compute = pass->compute};
    return F8S_OK;
}
