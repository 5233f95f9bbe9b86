/* Gathering a tensor whose rows are spread over a layer's ranks, as codes wherever that can be.
 *
 * A compact copy keeps its codes and its scales in the order of the original's rows, whichever its
 * orientation. So if every block lies within one shard, the shards' copies laid end to end are the
 * whole tensor's. All calls but the first are collective, and take scratch. */
#pragma once

#include "core/layer.h"
#include "core/operand.h"

/* Whether shards of `rows` rows would cut a block of a wanted copy, and so must be sent dense. */
bool gather_cuts_blocks(const struct group *group, const struct use uses[ORIENTATION_COUNT],
                        unsigned wanted, int64_t rows);

/* The rows of all ranks, as they are. */
f8s_status gather_dense(struct layer *layer, f8s_role role, const struct matrix *shard,
                        struct matrix *whole);

/* Fills `whole`, which is placed and has any layout, from the compact copies of each rank's shard,
 * in one exchange. */
f8s_status gather_copies(struct layer *layer, f8s_role role, const struct operand *shard,
                         const struct operand *whole);

/* Has the layer's quantizer cast the request's shard, and fills the request's operand, which is
 * laid out for the whole tensor. If `kept` is set, which it may be if no block is cut, the shard's
 * columnwise copy is cast there and not sent. */
f8s_status gather_cast(struct layer *layer, const struct cast_request *request, f8s_dtype compute,
                       void *kept);
