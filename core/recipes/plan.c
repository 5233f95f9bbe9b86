#include "core/recipes/plan.h"

_Static_assert(sizeof(struct scheme) == 32 && sizeof(struct use) == 36,
               "plans are compared and saved as bytes, so they must have no padding");

void plan_init(struct plan *plan, const struct recipe *recipe) {
    *plan = (struct plan){.recipe = *recipe};
    for (int role = 0; role < ROLE_COUNT; role++)
        for (int o = 0; o < ORIENTATION_COUNT; o++)
            plan->uses[role][o].scheme =
                role < OPERAND_ROLE_COUNT ? recipe->schemes[role][o] : scheme_high();
}

void plan_settle(struct plan *plan) {
    struct use *a = &plan->uses[F8S_GRAD_OUTPUT][F8S_COLUMNWISE];
    struct use *b = &plan->uses[F8S_INPUT][F8S_COLUMNWISE];
    bool transform = a->scheme.hadamard && b->scheme.hadamard && !a->fake && !b->fake;
    for (int role = 0; role < ROLE_COUNT; role++)
        for (int o = 0; o < ORIENTATION_COUNT; o++)
            plan->uses[role][o].scheme.hadamard = false;
    a->scheme.hadamard = b->scheme.hadamard = transform;
}

bool use_is_cast(const struct use *use, f8s_dtype source) {
    int kind = use->scheme.element.kind;
    return kind != ELEMENT_HIGH && kind != ELEMENT_FP32 && kind != (int)source;
}

bool uses_agree(const struct use uses[ORIENTATION_COUNT]) {
    return scheme_equal(&uses[0].scheme, &uses[1].scheme) && uses[0].fake == uses[1].fake &&
           scheme_is_symmetric(&uses[0].scheme);
}

struct scheme use_storage(const struct use *use, f8s_dtype source, f8s_dtype compute) {
    bool is_cast = use_is_cast(use, source);
    if (is_cast)
        return use->fake ? scheme_dense(compute) : use->scheme;
    /* Widening to FP32 changes no value, so the GEMM can do it as it reads. */
    bool in_compute_type = use->fake || use->scheme.element.kind == ELEMENT_HIGH;
    return scheme_dense(in_compute_type && compute != F8S_FP32 ? compute : source);
}
