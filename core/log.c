/* The caller's own numbers and tensors, on their way to the inspector. */
#include <fp8scope/log.h>

#include <stdlib.h>

#include "core/context.h"
#include "core/pass.h"

f8s_status f8s_log_scalar(f8s_context *context, const char *name, double value) {
    REQUIRE(context);
    REQUIRE(name);
    return context->inspector ? context->inspector->log_scalar(context->inspector, name, value)
                              : F8S_OK;
}

f8s_status f8s_flush(f8s_context *context) {
    REQUIRE(context);
    return context->inspector ? context->inspector->flush(context->inspector) : F8S_OK;
}

/* The layer behind a name given to f8s_observe. Its recipe is fp32, as it casts nothing. */
struct observed {
    struct layer layer;
    struct recipe recipe;
};

static void destroy_observed(struct layer *layer) {
    layer_unregister(layer);
    free(layer);
}

static f8s_status create_observed(f8s_context *context, const char *name, struct layer **layer) {
    struct observed *made = calloc(1, sizeof *made);
    if (!made)
        return FAIL_MEMORY();
    made->layer = (struct layer){.context = context,
                                 .kind = LAYER_OBSERVED,
                                 .recipe = &made->recipe,
                                 .destroy = destroy_observed};
    f8s_status status = recipe_parse("fp32", &made->recipe);
    if (status == F8S_OK)
        status = layer_register(&made->layer, name);
    if (status == F8S_OK)
        *layer = &made->layer;
    else
        free(made);
    return status;
}

static f8s_status show(struct layer *layer, f8s_role role, const struct argument *tensor) {
    struct pass pass = {.layer = layer,
                        .plan = &layer->plan,
                        .micro_batch = layer->forwards++,
                        .earlier = DELAYED_LIVE,
                        .compute = tensor->matrix.dtype};
    struct pass_operand shown;
    struct scratch_mark mark = layer->context->scratch.top;
    f8s_status status = pass_cast(&pass, role, tensor, 0, NULL, &shown);
    layer->context->scratch.top = mark;
    return layer_blame(layer, status);
}

f8s_status f8s_observe(f8s_context *context, const char *name, f8s_role role,
                       const f8s_tensor *tensor) {
    REQUIRE(context);
    REQUIRE(name);
    if ((unsigned)role >= ROLE_COUNT)
        return FAIL(F8S_ERROR_ARGUMENT, "f8s_observe: role is %d, which is not an f8s_role",
                    (int)role);
    struct argument argument;
    TRY(argument_import(context, tensor, name, ANY_EXTENT, ANY_EXTENT, 0, &argument));
    struct layer *layer = layer_find(context, name);
    if (layer && layer->kind != LAYER_OBSERVED)
        return FAIL(F8S_ERROR_ARGUMENT,
                    "f8s_observe: '%s' is a Linear or a quantizer: choose another name", name);
    if (!context->inspector)
        return F8S_OK;
    if (!layer)
        TRY(create_observed(context, name, &layer));
    return show(layer, role, &argument);
}
