/* The hook through which core calls upward. A context that is not inspected has none. */
#pragma once

#include "core/layer.h"

/* A GEMM that a program's own library runs. Its state follows this in a larger struct. */
struct foreign_gemm {
    void (*run)(struct foreign_gemm *self);
};

/* A GEMM of a layer, about to run. */
struct layer_gemm {
    f8s_gemm_kind kind;
    enum pass_mode mode;
    uint32_t micro_batch;
    struct gemm_job job;
    struct foreign_gemm *foreign; /* if set, it runs in place of the job, which has no result */
    f8s_dtype compute;
    /* The operands before their casts. NULL for one that arrived quantized, and in backward for the
     * input and the weight unless the forward's plan kept the originals. */
    const struct matrix *original_a, *original_b;
};

/* A forward or a backward that has just run. */
struct layer_pass {
    bool is_backward;
    enum pass_mode mode;
    uint32_t micro_batch;
    const struct plan *plan;
    const struct matrix *tensors[ROLE_COUNT]; /* NULL where the pass has no such dense tensor */
    const struct matrix *bias;
    int32_t weight_age; /* of a forward: how many before it cast the weight that it found cached */
    const void *saved;  /* of a Linear's backward: its forward's bytes */
};

/* An inspector's own state follows this in a larger struct. */
struct inspector {
    /* May replace the layer's quantizers with wrappers, and set its `inspection`. */
    f8s_status (*add_layer)(struct inspector *self, struct layer *layer);
    /* What the layer has measured in this step must still be stored. */
    void (*remove_layer)(struct inspector *self, struct layer *layer);

    /* Edits a plan that holds the layer's recipe; core settles it afterwards. It is called for
     * every layer when it is added, when a step begins or is renumbered, and when the recipe
     * changes. */
    f8s_status (*edit_plan)(struct inspector *self, struct layer *layer, struct plan *plan);

    /* For a layer with an `inspection` only. `gemm` runs the job, and may measure around it. */
    f8s_status (*gemm)(struct inspector *self, struct layer *layer, const struct layer_gemm *gemm);
    f8s_status (*end_pass)(struct inspector *self, struct layer *layer,
                           const struct layer_pass *pass);

    /* f8s_step calls end_step, updates the scales, advances the step, calls begin_step and replans,
     * whichever of them fails. f8s_set_step calls begin_step and replans. */
    f8s_status (*end_step)(struct inspector *self);
    f8s_status (*begin_step)(struct inspector *self);

    f8s_status (*log_scalar)(struct inspector *self, const char *name, double value);
    /* `layer` and `tensor` may be NULL. */
    void (*log_event)(struct inspector *self, const char *layer, const char *tensor,
                      const char *kind, const char *message);
    f8s_status (*flush)(struct inspector *self);

    /* Stores what is pending and frees the inspector. Its layers are still there, and are not
     * removed from it afterwards. */
    f8s_status (*close)(struct inspector *self);
};
