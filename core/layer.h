/* A layer is what a config can name: a plan and a quantizer for each tensor. A Linear is one; so
 * are a lone f8s_quantizer and the name given to f8s_observe, which use only some of the tensors.
 */
#pragma once

#include "core/history.h"
#include "core/ranks/sharding.h"

enum layer_kind { LAYER_LINEAR, LAYER_QUANTIZER, LAYER_OBSERVED };

/* The quantizer that does the casting, inside any wrapper. */
struct caster {
    struct quantizer quantizer;
    struct layer *layer;
    struct history history;
    bool has_run; /* if so, delayed state that it gains later is seeded */
};

/* The `quantize` of a caster. */
f8s_status caster_quantize(struct quantizer *self, struct cast_request *request);

/* Gives the tensor the delayed state that `scheme` needs, or with NULL none. */
f8s_status caster_fit_history(struct caster *caster, const struct scheme *scheme);

struct layer {
    char *name; /* NULL for a quantizer that configs and checkpoints do not see */
    f8s_context *context;
    enum layer_kind kind;
    uint64_t identity; /* a hash of the name, for random streams and saved bytes */
    struct sharding sharding;

    const struct recipe *recipe;                  /* the context's, or a lone quantizer's own */
    struct plan plan;                             /* for the step under way */
    uint64_t plan_version;                        /* rises when the plan changes */
    uint32_t forwards, recomputations, backwards; /* so far in this step */
    uint32_t forwards_at_update[DELAYED_EARLIER_COUNT]; /* a ring, as delayed_state's `earlier` */

    struct caster casters[ROLE_COUNT];
    struct quantizer *quantizers[ROLE_COUNT]; /* the casters, or the inspector's wrappers */
    void *inspection;                         /* the inspector's own, or NULL */

    void (*destroy)(struct layer *layer); /* frees the object that the layer is part of */
};

/* Enters a layer, whose context, kind, recipe and destroy are set, in its context and plans it. */
f8s_status layer_register(struct layer *layer, const char *name);

/* Takes it out again, and frees what layer_register made. */
void layer_unregister(struct layer *layer);

struct layer *layer_find(const f8s_context *context, const char *name);

/* Makes the plan for the context's step. On failure the old plan stays. */
f8s_status layer_replan(struct layer *layer);

/* Puts the layer's name before the thread's message if `status` is a failure, and returns it. */
f8s_status layer_blame(const struct layer *layer, f8s_status status);
