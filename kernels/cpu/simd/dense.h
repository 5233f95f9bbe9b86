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

/* Two of the transform's four levels. */
INLINE void butterflies(vf x[4]) {
    vf sums[2] = {x[0] + x[1], x[2] + x[3]};
    vf differences[2] = {x[0] - x[1], x[2] - x[3]};
    x[0] = sums[0] + sums[1];
    x[1] = differences[0] + differences[1];
    x[2] = sums[0] - sums[1];
    x[3] = differences[0] - differences[1];
}

/* The levels within four neighbouring rows. Zeros stand for those that the tile lacks. */
INLINE void mix_neighbours(struct tile tile, int row, bool is_whole, float *to) {
    vu signs[4];
    for (int i = 0; i < 4; i++)
        signs[i] = vu_all((uint32_t)HADAMARD_NEGATED >> (row + i) % HADAMARD_SIZE << 31);
    FOR_EACH_VECTOR(col, tile.cols) {
        vf x[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            x[i] = is_whole || row + i < tile.rows ? round_to_bf16(tile_vector(&tile, row + i, col))
                                                   : vf_all(0);
            x[i] = (vf)((vu)x[i] ^ signs[i]);
        }
        butterflies(x);
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            vf_store(to + i * TILE_COLS + col, x[i]);
    }
}

/* The levels between rows that are four apart. */
INLINE void mix_strangers(float *values, int cols) {
    FOR_EACH_VECTOR(col, cols) {
        vf x[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            x[i] = vf_load(values + 4 * i * TILE_COLS + col);
        butterflies(x);
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            vf_store(values + 4 * i * TILE_COLS + col, round_number_to_bf16(x[i] * 0.25F));
    }
}

/* hadamard_transform() down the columns, four rows at a time: sixteen rows of a tensor are more
 * than there are registers, and often more than their one set of the cache holds. */
static void hadamard(const struct tile *tile, float *result) {
    for (int first = 0; first < tile->rows; first += HADAMARD_SIZE) {
        for (int row = first; row < first + HADAMARD_SIZE; row += 4)
            if (row + 4 <= tile->rows)
                mix_neighbours(*tile, row, true, result + row * TILE_COLS);
            else
                mix_neighbours(*tile, row, false, result + row * TILE_COLS);
        for (int row = first; row < first + 4; row++)
            mix_strangers(result + row * TILE_COLS, tile->cols);
    }
}

static void add_rows(const struct tile *tile, double sums[TILE_COLS]) {
    struct tile t = *tile;
    vd totals[2 * TILE_COLS / LANES];
    memcpy(totals, sums, sizeof totals);
    for (int row = 0; row < t.rows; row++) {
        FOR_EACH_VECTOR(col, t.cols) {
            vf x = tile_vector(&t, row, col);
            totals[2 * col / LANES] += vd_low(x);
            totals[2 * col / LANES + 1] += vd_high(x);
        }
    }
    memcpy(sums, totals, sizeof totals);
}
