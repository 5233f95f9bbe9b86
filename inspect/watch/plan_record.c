/* Keeping the store's record of each layer's plan up to date. */
#include <stdio.h>

#include "inspect/watch/watcher.h"

static struct scheme storage_of(const struct watched_layer *layer, struct place place) {
    const struct use *use = &layer->layer->plan.uses[place.role][place.orientation];
    return use_storage(use, layer->compute, layer->compute);
}

static bool gemm_is_native(const struct watched_layer *layer, const struct gemm_shape *shape) {
    const struct device *device = layer->watcher->context->device;
    struct scheme a = storage_of(layer, shape->a), b = storage_of(layer, shape->b);
    return device->backend->is_native(device, &a, &b);
}

static f8s_status note_use(struct watched_layer *layer, const struct gemm_shape *shape,
                           struct place place) {
    const struct plan *plan = &layer->layer->plan;
    const struct use *use = &plan->uses[place.role][place.orientation];
    const struct rule *rule = layer->sources.uses[place.role][place.orientation];
    struct scheme_text scheme = scheme_format(&use->scheme);
    char source[MESSAGE_SIZE];
    if (rule)
        snprintf(source, sizeof source, "%s:%d", rule->file, rule->line);
    struct store_use record = {.layer = layer->name,
                               .gemm = shape->name,
                               .tensor = role_name(place.role),
                               .scheme = scheme.text,
                               .fake = use->fake,
                               .native = gemm_is_native(layer, shape),
                               .source = rule ? source : plan->recipe.name};
    return notes_add(&open_journal(layer->watcher)->notes, (struct note){NOTE_USE, .use = record});
}

/* A result is listed from the first time that the config rounds one of the layer's. */
static f8s_status note_plan(struct watched_layer *layer) {
    bool is_linear = layer->layer->kind == LAYER_LINEAR;
    for (const struct gemm_shape *shape = gemm_shapes; shape < gemm_shapes + GEMM_COUNT; shape++) {
        if (is_linear || shape->a.role == F8S_INPUT)
            TRY(note_use(layer, shape, shape->a));
        if (is_linear || shape->b.role == F8S_INPUT)
            TRY(note_use(layer, shape, shape->b));
        if (is_linear && layer->sources.uses[shape->result][F8S_ROWWISE])
            layer->recorded_results |= 1U << shape->result;
        if (layer->recorded_results >> shape->result & 1)
            TRY(note_use(layer, shape, (struct place){shape->result, F8S_ROWWISE}));
    }
    return F8S_OK;
}

f8s_status plan_record(struct watched_layer *layer) {
    const struct layer *real = layer->layer;
    if (real->kind == LAYER_OBSERVED ||
        (!layer->record_is_stale && layer->recorded_version == real->plan_version))
        return F8S_OK;
    /* The version also rises with keep_originals, which is no news. */
    if (layer->record_is_stale ||
        memcmp(layer->recorded_uses, real->plan.uses, sizeof real->plan.uses) != 0)
        TRY(note_plan(layer));
    memcpy(layer->recorded_uses, real->plan.uses, sizeof real->plan.uses);
    layer->recorded_version = real->plan_version;
    layer->record_is_stale = false;
    return F8S_OK;
}
