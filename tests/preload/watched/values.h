/* Operands whose rounding is known without a cast. */
#pragma once

#include <stdbool.h>

/* 1, 1.5, 2 or 3, with either sign. Every format holds these, and FP32 sums them exactly. */
static inline float coarse_value(int seed, int row, int col) {
    static const float values[] = {1, -1.5F, 2, -3, 1.5F, -1, 3};
    return values[(seed + 3 * row + col * col + row * col) % 7];
}

/* That, and if `is_fine` a part that BF16 holds and that E4M3 rounds away. */
static inline float operand_value(int seed, int row, int col, bool is_fine) {
    return coarse_value(seed, row, col) + (is_fine ? 0x1p-6F : 0);
}
