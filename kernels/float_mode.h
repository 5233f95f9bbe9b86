/* A program may have told the CPU to flush subnormals, as linking with -ffast-math does, or to
 * round another way. Each thread of a kernel sets IEEE's defaults first, and restores them last. */
#pragma once

#include <stdint.h>

struct float_mode {
    uint64_t control;
};

struct float_mode float_mode_enter(void);
void float_mode_leave(struct float_mode saved);
