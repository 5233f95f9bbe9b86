/* The bytes of stochastic rounding: random_draw() for LANES counters at once. */
#pragma once

#include "kernels/cpu/simd/vector.h"

enum { BYTES_PER_VECTOR_DRAW = LANES * RANDOM_BYTES_PER_DRAW };

INLINE void draw_vector(const struct random_stream *stream, int64_t draw, uint32_t *result) {
    vu low = vu_lane_numbers() + (uint32_t)draw;
    vu carry = (vu)(low < vu_lane_numbers());
    vu words[4] = {low, (uint32_t)(draw >> 32) - carry, vu_all((uint32_t)*stream->step),
                   vu_all(stream->micro_batch)};
    uint32_t key0 = (uint32_t)stream->key;
    uint32_t key1 = (uint32_t)(stream->key >> 32);
#pragma GCC unroll 10
    for (int round = 0; round < PHILOX_ROUNDS; round++) {
        vu first = words[0];
        words[0] = vu_mul_high(words[2], PHILOX_MULTIPLIER_1) ^ words[1] ^ key0;
        words[1] = words[2] * PHILOX_MULTIPLIER_1;
        words[2] = vu_mul_high(first, PHILOX_MULTIPLIER_0) ^ words[3] ^ key1;
        words[3] = first * PHILOX_MULTIPLIER_0;
        key0 += PHILOX_KEY_STEP_0;
        key1 += PHILOX_KEY_STEP_1;
    }
    uint32_t lanes[4][LANES];
    memcpy(lanes, words, sizeof lanes);
#pragma omp simd
    for (int lane = 0; lane < LANES; lane++) {
        result[4 * lane] = lanes[0][lane];
        result[4 * lane + 1] = lanes[1][lane];
        result[4 * lane + 2] = lanes[2][lane];
        result[4 * lane + 3] = lanes[3][lane];
    }
}

static void draw_dither(const struct random_stream *stream, int64_t row, int64_t col, int rows,
                        int cols, uint8_t *dither) {
    uint32_t drawn[(TILE_COLS + BYTES_PER_VECTOR_DRAW) / 4] = {0};
    for (int i = 0; i < rows; i++) {
        int64_t index = random_index(stream, row + i, col);
        int skipped = (int)(index % RANDOM_BYTES_PER_DRAW);
        for (int done = 0; done < skipped + cols; done += BYTES_PER_VECTOR_DRAW)
            draw_vector(stream, (index + done) / RANDOM_BYTES_PER_DRAW, drawn + done / 4);
        memcpy(dither + i * TILE_COLS, (const uint8_t *)drawn + skipped, TILE_COLS);
    }
}
