/* A plan is a recipe after the config has edited it for one layer and step. Linear runs plans. */
#pragma once

#include "core/recipes/recipe.h"

/* How one copy of a tensor is made. */
struct use {
    struct scheme scheme;
    uint32_t fake; /* decode it again, into the compute type; 32 bits, to leave no padding */
};

/* Plain bytes, like a scheme: forward saves its plan for backward. */
struct plan {
    struct recipe recipe; /* before the edits */
    /* A result has only the rowwise use, which is `high` unless the config rounds it in place. */
    struct use uses[ROLE_COUNT][ORIENTATION_COUNT];
    uint32_t keep_originals; /* also save the unquantized input and weight, for the inspector */
};

/* The plan that runs a recipe as it stands. */
void plan_init(struct plan *plan, const struct recipe *recipe);

/* Applies the rules that span a GEMM, after the edits: the Hadamard transform is on both operands
 * of wgrad or on neither, and nowhere else. */
void plan_settle(struct plan *plan);

/* Whether a use rounds the values of a `source` tensor, and so has cast statistics. */
bool use_is_cast(const struct use *use, f8s_dtype source);

/* Whether a tensor's two copies hold the same values, so that one measurement serves for both. */
bool uses_agree(const struct use uses[ORIENTATION_COUNT]);

/* The scheme in which a use's copy is kept: never `high`, and dense if the use is fake. */
struct scheme use_storage(const struct use *use, f8s_dtype source, f8s_dtype compute);
