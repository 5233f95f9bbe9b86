/* Making the shards of a tensor agree on its scale. */
#pragma once

#include "core/layer.h"

/* For a cast of a shard, once the job has its delayed state: gives the whole tensor's amax to
 * each target that is scaled by one, and seeds delayed state from the whole tensor's. That takes
 * one collective if there is any of either to do. Takes scratch. */
f8s_status amaxes_share(struct caster *caster, const struct cast_request *request,
                        struct cast_job *job);
