/* The transport between GPUs. It is in the module if nccl.h was found, which defines HAS_NCCL. */
#pragma once

#include "kernels/collective.h"

extern const struct f8s_transport nccl_transport;
