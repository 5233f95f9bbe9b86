/* What cuBLASLt 13.1 accepts on each architecture, from its manual and its release notes. Where the
 * manual is vague, the rule is TransformerEngine's. */
#include "tests/cuda/standins/cublaslt.h"

enum {
    SCALAR = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F,
    OUTER = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F,
    VEC128 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F,
    BLK128 = CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F,
    MX = CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0,
    NV = CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3
};

#define REFUSE_IF(condition, reason) \
    do {                             \
        if (condition)               \
            return reason;           \
    } while (0)

static bool has_bias(const struct lt_problem *problem) {
    return problem->operation.epilogue == CUBLASLT_EPILOGUE_BIAS;
}

static bool bias_is(const struct lt_problem *problem, cudaDataType_t type) {
    return !has_bias(problem) || problem->operation.bias_type == (int32_t)type;
}

static const char *dense_refusal(const struct lt_problem *problem) {
    const struct lt_operation *operation = &problem->operation;
    cudaDataType_t type = problem->operands[0].type;
    REFUSE_IF(problem->operands[1].type != type, "A and B differ in type");
    REFUSE_IF(problem->d.type != type && problem->d.type != CUDA_R_32F, "no such type of D");
    REFUSE_IF(operation->scales[0] || operation->scales[1] || operation->scale_mode[0] ||
                  operation->scale_mode[1],
              "a scale on a matmul that is not FP8");
    REFUSE_IF(!bias_is(problem, problem->d.type), "the bias is not of the type of D");
    return NULL;
}

static const char *scale_refusal(const struct lt_problem *problem) {
    const struct lt_operation *operation = &problem->operation;
    int capability = standin_capability();
    int a = operation->scale_mode[0];
    int b = operation->scale_mode[1];
    REFUSE_IF((problem->operands[0].type == CUDA_R_4F_E2M1) != (a == NV), "FP4 goes with VEC16");
    REFUSE_IF(((uintptr_t)operation->scales[0] | (uintptr_t)operation->scales[1]) % 16,
              "a scale is not aligned to 16 bytes");
    if (a == SCALAR && b == SCALAR)
        return NULL;
    REFUSE_IF(!operation->scales[0] || !operation->scales[1], "a scale tensor is missing");
    REFUSE_IF(operation->fast_accumulation, "fast accumulation needs scalar scales");
    REFUSE_IF(has_bias(problem) && a == OUTER, "no bias in this scale mode");
    if (a == MX || a == NV)
        return capability < 100 ? "block scales need sm_100" : a != b ? "the modes differ" : NULL;
    REFUSE_IF(capability != 90, "this scale mode exists only on sm_90");
    if (a == OUTER && b == OUTER)
        return NULL;
    REFUSE_IF(!(a == VEC128 && (b == VEC128 || b == BLK128)) && !(a == BLK128 && b == VEC128),
              "no such pair of scale modes");
    REFUSE_IF(problem->outer[0] % 8 || problem->outer[1] % (b == VEC128 ? 8 : 4),
              "128-block scales need m and n to be multiples of 8");
    return NULL;
}

static bool is_aligned(int64_t count, cudaDataType_t type) {
    return count * lt_type_bits(type) % 128 == 0;
}

static const char *narrow_refusal(const struct lt_problem *problem) {
    const struct lt_layout *a = &problem->operands[0];
    const struct lt_layout *b = &problem->operands[1];
    const struct lt_layout *d = &problem->d;
    bool any_layout = standin_capability() / 20 == 5 && a->type != CUDA_R_4F_E2M1;
    REFUSE_IF(standin_capability() < 89, "FP8 needs sm_89");
    REFUSE_IF(lt_type_bits(a->type) != lt_type_bits(b->type), "A and B differ in width");
    REFUSE_IF(a->type == CUDA_R_8F_E5M2 && b->type == CUDA_R_8F_E5M2, "E5M2 on both sides");
    REFUSE_IF(!any_layout &&
                  (!problem->operation.transposed[0] || problem->operation.transposed[1]),
              "only the TN layout");
    REFUSE_IF(!is_aligned(a->ld, a->type) || !is_aligned(b->ld, b->type) ||
                  !is_aligned(d->ld, d->type),
              "a leading dimension is not a multiple of 16 bytes");
    REFUSE_IF(!is_aligned(a->rows, a->type) || !is_aligned(b->rows, b->type) ||
                  !is_aligned(d->rows, d->type),
              "k or m is not a multiple of 16 bytes");
    REFUSE_IF(!bias_is(problem, d->type == CUDA_R_16F ? CUDA_R_16F : CUDA_R_16BF),
              "no such type of bias");
    return scale_refusal(problem);
}

const char *lt_refusal(const struct lt_problem *problem) {
    const struct lt_operation *operation = &problem->operation;
    const struct lt_layout *a = &problem->operands[0];
    const struct lt_layout *b = &problem->operands[1];
    const struct lt_layout *c = &problem->c;
    const struct lt_layout *d = &problem->d;
    REFUSE_IF(operation->compute_type != CUBLAS_COMPUTE_32F || operation->scale_type != CUDA_R_32F,
              "only FP32 sums");
    REFUSE_IF(operation->epilogue != CUBLASLT_EPILOGUE_DEFAULT && !has_bias(problem),
              "no such epilogue");
    REFUSE_IF((operation->transposed[1] ? b->cols : b->rows) != problem->k ||
                  d->rows != problem->outer[0] || d->cols != problem->outer[1],
              "the shapes do not agree");
    REFUSE_IF(d->rows == 0 || d->cols == 0 || problem->k == 0, "an empty matrix");
    REFUSE_IF(a->ld < a->rows || b->ld < b->rows || d->ld < d->rows, "columns overlap");
    REFUSE_IF(c->type != d->type || c->rows != d->rows || c->cols != d->cols || c->ld != d->ld,
              "C and D differ");
    REFUSE_IF(lt_type_bits(d->type) < 16, "this stand-in has no FP8 result");
    return lt_type_bits(a->type) >= 16 ? dense_refusal(problem) : narrow_refusal(problem);
}
