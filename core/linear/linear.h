/* The inside of a Linear. A call is checked whole, which changes nothing, and only then run. */
#pragma once

#include <fp8scope/linear.h>

#include "core/linear/saved.h"
#include "core/linear/weight_cache.h"

struct f8s_linear {
    struct layer layer;
    int64_t in_features, out_features; /* of this rank's GEMMs */
    struct weight_cache weight_cache;
    struct saved_memory saved_memory;
};

/* Sets up and registers a Linear in the caller's memory; linear_finish() undoes it. */
f8s_status linear_init(f8s_linear *linear, f8s_context *context, const char *name,
                       const f8s_linear_options *given, void (*destroy)(struct layer *layer));
void linear_finish(f8s_linear *linear);

struct forward {
    struct pass pass;
    struct argument input, weight, bias, output;
    bool weight_is_unchanged;
    void *bytes;        /* the caller's `saved`, or NULL */
    struct saved saved; /* described, and placed if there are bytes */
};

/* `args` has been through struct_import(). Measuring only describes forward->saved. */
f8s_status forward_measure(const f8s_linear *linear, const f8s_forward_args *args,
                           struct forward *forward);
f8s_status forward_check(f8s_linear *linear, const f8s_forward_args *args, struct forward *forward);
f8s_status forward_run(f8s_linear *linear, const struct forward *forward);

struct backward {
    struct pass pass;
    struct argument grad_output, grad_input, grad_weight, grad_bias;
    uint32_t flags;
    struct saved saved;
};

f8s_status backward_check(f8s_linear *linear, const f8s_backward_args *args,
                          struct backward *backward);
f8s_status backward_run(f8s_linear *linear, const struct backward *backward);
