/* Dense values: conversions between the three types, the Hadamard transform, and column sums. */
#pragma once

#include "kernels/cpu/simd/vector.h"
#include "kernels/hadamard.h"

/* Right for all but a NaN with bits in its lower half. */
INLINE vf round_number_to_bf16(vf x) {
    return (vf)(((vu)x + 0x7FFF + ((vu)x >> 16 & 1)) & 0xFFFF0000);
}

INLINE vf round_to_bf16(vf x) {
    return vf_select(is_nan(magnitude_of(x)), (vf)vu_all(0x7FFF0000), round_number_to_bf16(x));
}

static void widen(const void *from, f8s_dtype dtype, int64_t count, float *to) {
    if (dtype == F8S_FP32) {
        memcpy(to, from, (size_t)count * sizeof *to);
        return;
    }
    const uint16_t *codes = from;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        vf_store(to + i, dtype == F8S_BF16 ? (vf)(vu_load_halves(codes + i) << 16)
                                           : vf_from_fp16(vh_load(codes + i)));
    for (; i < count; i++)
        to[i] = dense_load(from, dtype, i);
}

static void narrow(const float *from, int64_t count, f8s_dtype dtype, void *to) {
    if (dtype == F8S_FP32) {
        memcpy(to, from, (size_t)count * sizeof *from);
        return;
    }
    uint16_t *codes = to;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vf x = vf_load(from + i);
        if (dtype == F8S_BF16)
            vu_store_halves(codes + i, (vu)round_to_bf16(x) >> 16);
        else
            vf_store_fp16(codes + i, vf_select(is_nan(magnitude_of(x)), (vf)vu_all(SIGNLESS), x));
    }
    for (; i < count; i++)
        dense_store(to, dtype, i, from[i]);
}

/* hadamard_transform() down LANES columns, with zeros for rows that the tile lacks. */
INLINE void transform_runs(struct tile tile, int row, int col, bool is_whole, float *to) {
    vf run[HADAMARD_SIZE];
#pragma GCC unroll 16
    for (int i = 0; i < HADAMARD_SIZE; i++) {
        vf x = is_whole || row + i < tile.rows ? round_to_bf16(tile_vector(&tile, row + i, col))
                                               : vf_all(0);
        run[i] = HADAMARD_NEGATED >> i & 1 ? -x : x;
    }
#pragma GCC unroll 4
    for (int level = 0; level < 4; level++) {
#pragma GCC unroll 16
        for (int i = 0; i < HADAMARD_SIZE; i++) {
            int partner = i | 1 << level;
            if (partner == i)
                continue;
            vf sum = run[i] + run[partner];
            run[partner] = run[i] - run[partner];
            run[i] = sum;
        }
    }
#pragma GCC unroll 16
    for (int i = 0; i < HADAMARD_SIZE; i++)
        vf_store(to + i * TILE_COLS, round_number_to_bf16(run[i] * 0.25F));
}

static void hadamard(const struct tile *tile, float *result) {
    struct tile t = *tile;
    int row = 0;
    for (; row + HADAMARD_SIZE <= t.rows; row += HADAMARD_SIZE)
        for (int col = 0; col < t.cols; col += LANES)
            transform_runs(t, row, col, true, result + row * TILE_COLS + col);
    for (int col = 0; row < t.rows && col < t.cols; col += LANES)
        transform_runs(t, row, col, false, result + row * TILE_COLS + col);
}

static void add_rows(const struct tile *tile, double sums[TILE_COLS]) {
    struct tile t = *tile;
    vd totals[2 * TILE_COLS / LANES];
    memcpy(totals, sums, sizeof totals);
    for (int row = 0; row < t.rows; row++) {
        for (int col = 0; col < t.cols; col += LANES) {
            vf x = tile_vector(&t, row, col);
            totals[2 * col / LANES] += vd_low(x);
            totals[2 * col / LANES + 1] += vd_high(x);
        }
    }
    memcpy(sums, totals, sizeof totals);
}
