/* The steps that a forward and a backward share: casting an operand, and running a GEMM. They take
 * scratch, which the caller returns when the pass is over. */
#pragma once

#include "core/argument.h"
#include "core/layer.h"
#include "core/operand.h"

struct pass {
    struct layer *layer;
    const struct plan *plan; /* in backward, the one that the forward saved */
    enum pass_mode mode;
    uint32_t micro_batch;
    int earlier; /* as in struct cast_job */
    f8s_dtype compute;
    int32_t weight_age; /* these two as in struct layer_pass */
    const void *saved;
};

/* An operand on its way to the GEMMs. */
struct pass_operand {
    struct cast_request request;
    struct operand operand;
    const struct matrix *original; /* before the cast, if there is one */
    struct matrix gathered;        /* what `original` may point to */
};

struct cast_request pass_request(const struct pass *pass, f8s_role role,
                                 const struct matrix *source);

/* Refuses an operand that is quantized in a way that suits neither the plan nor its recipe. */
f8s_status pass_check_operand(const struct pass *pass, f8s_role role,
                              const struct argument *argument, unsigned wanted);

/* Lays out the wanted copies of a checked operand, using what the caller gave wherever it can. The
 * rest need a place, and then pass_quantize(). */
f8s_status pass_describe(const struct pass *pass, f8s_role role, const struct argument *argument,
                         unsigned wanted, struct pass_operand *operand);
f8s_status pass_quantize(const struct pass *pass, struct pass_operand *operand);

/* All three steps, with the copies placed as by operand_place_in_scratch(). An operand that the
 * layer gathers comes out whole, but for a copy at `columnwise_home`, which stays a shard if
 * pass_keeps_shard() says so. */
f8s_status pass_cast(const struct pass *pass, f8s_role role, const struct argument *argument,
                     unsigned wanted, void *columnwise_home, struct pass_operand *operand);

/* Whether a forward under this plan saves only this rank's shard of an operand, of `rows` in all,
 * so that backward has to gather it again. */
bool pass_keeps_shard(const struct layer *layer, const struct plan *plan, f8s_role role,
                      int64_t rows);

/* Runs one of the layer's GEMMs, sums the result over the ranks if the layer scatters it, and gives
 * it to its quantizer. `bias` may be NULL. */
f8s_status pass_multiply(const struct pass *pass, f8s_gemm_kind kind, const struct pass_operand *a,
                         const struct pass_operand *b, const struct matrix *bias,
                         const struct argument *result, bool accumulate);

/* Gives a result to its quantizer. It stays dense: a scheme in the plan rounds it in place. */
f8s_status pass_finish_dense(const struct pass *pass, f8s_role role, const struct matrix *result);

/* Shows the inspector, if it watches the layer, the dense tensors of a pass that has run. */
f8s_status pass_end(const struct pass *pass, bool is_backward,
                    const struct matrix *const tensors[ROLE_COUNT], const struct matrix *bias);
