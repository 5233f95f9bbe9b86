/* Blocks: their extremes, and the rules of kernels/scale.h on vectors. */
#pragma once

#include "kernels/cpu/simd/codes.h"

enum { BANDS_AT_ONCE = 16 };

/* Every extreme is sought as the largest of some keys. Negation reverses the order of all
 * magnitudes but 0, which stays the least. */
INLINE vu key_of(vf x, enum extreme extreme) {
    vu magnitude = magnitude_of(x);
    vu key = extreme == SMALLEST_NONZERO_FINITE ? -magnitude : magnitude;
    return vu_select(vu_above(magnitude, vu_all(INF_BITS - (extreme != LARGEST))), vu_all(0), key);
}

/* The largest key in each of `width` columns, over some rows. */
INLINE void fold_rows(struct tile tile, int first, int end, int width, enum extreme extreme,
                      uint32_t *keys) {
    const float *values = tile.values + first * tile.stride;
    int col = 0;
    for (; col < tile.cols; col += LANES)
        vu_store(keys + col, key_of(load_ahead(values + col, tile.ahead), extreme));
    for (; col < width; col += LANES)
        vu_store(keys + col, vu_all(0));
    for (int row = first + 1; row < end; row++) {
        values += tile.stride;
        for (col = 0; col < tile.cols; col += LANES) {
            vu key = key_of(load_ahead(values + col, tile.ahead), extreme);
            vu_store(keys + col, vu_max(key, vu_load(keys + col)));
        }
    }
}

/* Keeps the larger of each two neighbours, `times` over. */
INLINE void fold_neighbours(uint32_t *keys, int count, int times) {
    for (; times > 0; times--, count /= 2) {
        vu_store(keys + count, vu_all(0));
        vu_store(keys + count + LANES, vu_all(0));
        for (int i = 0; i < count; i += 2 * LANES)
            vu_store(keys + i / 2, vu_pair_max(vu_load(keys + i), vu_load(keys + i + LANES)));
    }
}

INLINE void find_extremes_as(struct tile tile, struct grid grid, enum extreme extreme,
                             float *result) {
    _Alignas(vu) uint32_t keys[BANDS_AT_ONCE * TILE_COLS + 2 * LANES];
    int width = grid.stride << grid.col_shift;
    for (int first = 0; first < grid.down; first += BANDS_AT_ONCE) {
        int bands = (int)min_i64(BANDS_AT_ONCE, grid.down - first);
        for (int i = 0; i < bands; i++) {
            int row = (first + i) << grid.row_shift;
            int end = (int)min_i64(row + (1 << grid.row_shift), tile.rows);
            fold_rows(tile, row, end, width, extreme, keys + i * width);
        }
        fold_neighbours(keys, bands * width, grid.col_shift);
        for (int i = 0; i < bands * grid.stride; i += LANES) {
            vu key = vu_load(keys + i);
            vu_store(result + first * grid.stride + i,
                     extreme == SMALLEST_NONZERO_FINITE ? -key : key);
        }
    }
}

static void find_extremes(const struct tile *tile, struct grid grid, enum extreme extreme,
                          float result[GRID_SIZE]) {
    if (extreme == SMALLEST_NONZERO_FINITE)
        find_extremes_as(*tile, grid, SMALLEST_NONZERO_FINITE, result);
    else
        find_extremes_as(*tile, grid, extreme == LARGEST ? LARGEST : LARGEST_FINITE, result);
}

struct scale_vector {
    vf multiplier, inverse;
    vu code;
};

INLINE struct scale_vector amax_scales(const struct scheme *scheme, f8s_dtype source, vf amax) {
    amax = vf_max(amax, vf_all(scheme->epsilon));
    vf scale = scheme->element.max / amax;
    float largest = scheme->block_depth == BLOCK_WHOLE ? FLT_MAX : dtype_max(source);
    scale = vf_select(is_inf((vu)scale), vf_all(largest), scale);
    if (scheme->pow2)
        scale = vf_max((vf)((vu)scale & INF_BITS), vf_all(FLT_MIN));
    scale = vf_select(is_nonzero(magnitude_of(amax)) & is_finite((vu)amax), scale, vf_all(1));
    return (struct scale_vector){scale, 1 / scale, vu_all(0)};
}

INLINE vf decode_e8m0(vu code) {
    return (vf)vu_max(code << MANTISSA_BITS, (vu)vf_all(0x1p-127F));
}

INLINE struct scale_vector mx_scales(const struct scheme *scheme, vf amax) {
    vu code;
    if (scheme->scaling == SCALING_MX_FLOOR) {
        code = ((vu)amax >> MANTISSA_BITS) - (uint32_t)float_exponent(scheme->element.max);
        code &= ~(vu)((vi)code >> 31);
    } else {
        vu bits = (vu)(amax * (1 / scheme->element.max));
        code = vu_select(vu_above(bits, vu_all(0x400000)), (bits + 0x7FFFFF) >> MANTISSA_BITS,
                         vu_all(0));
    }
    code = vu_select(is_inf((vu)amax), vu_all(254), vu_min(code, vu_all(254)));
    return (struct scale_vector){decode_e8m0(254 - code), decode_e8m0(code), code};
}

INLINE struct scale_vector nv_scales(float tensor_amax, float tensor_scale, vf amax) {
    struct format e4m3 = format_of(element_e4m3());
    struct rounded scale = round_to_format(&e4m3, amax * (tensor_scale * (1.0F / 6)), NULL);
    return (struct scale_vector){
        vf_min(1 / (scale.magnitude * (1 / tensor_scale)), vf_all(FLT_MAX)),
        scale.magnitude * tensor_amax * (1.0F / 2688), scale.code};
}

static void choose_scales(const struct scheme *scheme, f8s_dtype source, float basis, int count,
                          struct block_scales *scales) {
    if (scheme->scaling == SCALING_NONE || scheme->scaling == SCALING_DELAYED) {
        scales->multiplier[0] = scheme->scaling == SCALING_NONE ? 1 : delayed_scale(scheme, basis);
        scales->inverse[0] = 1 / scales->multiplier[0];
        return;
    }
    float tensor_scale = nv_tensor_scale(basis);
    for (int i = 0; i < count; i += LANES) {
        vf amax = vf_load(scales->amax + i);
        struct scale_vector chosen =
            scheme->scaling == SCALING_AMAX ? amax_scales(scheme, source, amax)
            : scheme->scaling == SCALING_NV ? nv_scales(basis, tensor_scale, amax)
                                            : mx_scales(scheme, amax);
        vf_store(scales->multiplier + i, chosen.multiplier);
        vf_store(scales->inverse + i, chosen.inverse);
        vu_store_bytes(scales->code + i, chosen.code);
    }
}

static void decode_scales(const struct copy *copy, const uint8_t *codes, int count, float *scales) {
    for (int i = 0; i < count; i += LANES) {
        vu code = vu_load_bytes(codes + i);
        if (copy->scheme.scaling == SCALING_NV)
            vf_store(scales + i,
                     decode_codes(element_e4m3(), ELEMENT_FN, code) * *copy->amax * (1.0F / 2688));
        else
            vf_store(scales + i,
                     vf_select(vu_equal(code, vu_all(0xFF)), vf_all(NAN), decode_e8m0(code)));
    }
}
