/* The host's side of delayed scaling: which tensors have an amax history, and updating them all. */
#pragma once

#include "core/device.h"

struct f8s_context;
struct layer;

/* One tensor's. All zeros is a tensor without delayed state. */
struct history {
    struct delayed_entry entry;
    bool seed; /* the tensor came to delayed scaling in mid-run, so its first amax seeds it */
    bool was_seeded_by_ranks;
    bool is_shared; /* its amax is reduced over the layer's ranks */
};

/* Gives the tensor the state that `scheme` needs, keeping its newest amaxes; NULL drops it. */
f8s_status history_fit(struct f8s_context *context, struct history *history,
                       const struct scheme *scheme);

/* A history as a file holds it. */
struct history_values {
    float amax, basis; /* as in struct delayed_state */
    int32_t length;
    float *amaxes; /* oldest first, and 0 where there is none yet */
};

/* Waits for the device. The caller frees values->amaxes. The history must have state. `earlier`
 * chooses the basis, as in struct cast_job. */
f8s_status history_export(struct f8s_context *context, const struct history *history, int earlier,
                          struct history_values *values);

/* Replaces the state. The next cast fits it to the scheme then in force. */
f8s_status history_import(struct f8s_context *context, struct history *history,
                          const struct history_values *values);

/* Updates every history of the context, in one operation of the device; and for each group of
 * ranks, in one more and one collective. */
f8s_status histories_update(struct f8s_context *context);

/* Where a layer's histories keep the basis that its forward number `forward` of this step saw, as
 * struct cast_job takes it. If that is too long ago, it fails and gives the oldest. */
f8s_status history_find_earlier(const struct layer *layer, uint32_t forward, int *earlier);
