/* The bytes of stochastic rounding: random_draw() for LANES counters at once. */
#pragma once

#include "kernels/cpu/simd/vector.h"

enum {
    BYTES_PER_VECTOR_DRAW = LANES * RANDOM_BYTES_PER_DRAW,
    ROWS_AT_ONCE = 4 /* as each round of one row has to wait for the one before */
};

struct counters {
    vu words[4];
};

INLINE struct counters counters_from(const struct random_stream *stream, int64_t draw) {
    vu low = vu_lane_numbers() + (uint32_t)draw;
    vu carry = (vu)(low < vu_lane_numbers());
    return (struct counters){{low, (uint32_t)(draw >> 32) - carry, vu_all((uint32_t)*stream->step),
                              vu_all(stream->micro_batch)}};
}

INLINE void philox_vectors(uint64_t key, struct counters counters[ROWS_AT_ONCE]) {
    uint32_t key0 = (uint32_t)key;
    uint32_t key1 = (uint32_t)(key >> 32);
#pragma GCC unroll 10
    for (int round = 0; round < PHILOX_ROUNDS; round++) {
#pragma GCC unroll 4
        for (int i = 0; i < ROWS_AT_ONCE; i++) {
            vu *words = counters[i].words;
            vu first = words[0];
            words[0] = vu_mul_high(words[2], PHILOX_MULTIPLIER_1) ^ (words[1] ^ key0);
            words[1] = words[2] * PHILOX_MULTIPLIER_1;
            words[2] = vu_mul_high(first, PHILOX_MULTIPLIER_0) ^ (words[3] ^ key1);
            words[3] = first * PHILOX_MULTIPLIER_0;
        }
        key0 += PHILOX_KEY_STEP_0;
        key1 += PHILOX_KEY_STEP_1;
    }
}

INLINE void store_draws(struct counters drawn, uint32_t *result) {
    uint32_t lanes[4][LANES];
    memcpy(lanes, drawn.words, sizeof lanes);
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
    uint32_t drawn[ROWS_AT_ONCE][(TILE_COLS + BYTES_PER_VECTOR_DRAW) / 4] = {{0}};
    for (int first = 0; first < rows; first += ROWS_AT_ONCE) {
        int64_t starts[ROWS_AT_ONCE];
        int64_t most_skipped = 0;
        for (int i = 0; i < ROWS_AT_ONCE; i++) {
            starts[i] = random_index(stream, row + first + i, col);
            most_skipped = max_i64(most_skipped, starts[i] % RANDOM_BYTES_PER_DRAW);
        }
        for (int done = 0; done < most_skipped + cols; done += BYTES_PER_VECTOR_DRAW) {
            struct counters counters[ROWS_AT_ONCE];
            for (int i = 0; i < ROWS_AT_ONCE; i++)
                counters[i] = counters_from(stream, (starts[i] + done) / RANDOM_BYTES_PER_DRAW);
            philox_vectors(stream->key, counters);
            for (int i = 0; i < ROWS_AT_ONCE; i++)
                store_draws(counters[i], drawn[i] + done / 4);
        }
        for (int i = 0; i < ROWS_AT_ONCE; i++)
            memcpy(dither + (first + i) * TILE_COLS,
                   (const uint8_t *)drawn[i] + starts[i] % RANDOM_BYTES_PER_DRAW, TILE_COLS);
    }
}
