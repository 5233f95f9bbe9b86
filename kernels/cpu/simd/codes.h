/* Elements: element_encode() and element_decode() on vectors, and codes moved into their places. */
#pragma once

#include "kernels/cpu/simd/sums.h"

/* What the encoder needs of a floating-point format. */
struct format {
    vu max, min_normal; /* magnitudes */
    vu fraction_shift;  /* the mantissa bits that FP32 has and the format lacks */
    vu magic_offset;    /* from a binade's first value to the float whose ulp is its step */
    vu first_binade;    /* min_normal >> fraction_shift */
    vu sign_bit, nan_code;
    vu signed_above; /* FNUZ has no -0, so its codes take a sign from 1 on */
};

INLINE struct format format_of(struct element element) {
    uint32_t shift = MANTISSA_BITS - element.mantissa_bits;
    uint32_t min_normal = float_bits(power_of_two(1 - element.bias));
    return (struct format){
        .max = vu_all(float_bits(element.max)),
        .min_normal = vu_all(min_normal),
        .fraction_shift = vu_all(shift),
        .magic_offset = vu_all(shift << MANTISSA_BITS),
        .first_binade = vu_all(min_normal >> shift),
        .sign_bit = vu_all(1U << (element_bits(element) - 1)),
        .nan_code = vu_all(element_encode(element, NAN, ROUND_NEAREST)),
        .signed_above = vu_all(element.kind == ELEMENT_FNUZ),
    };
}

struct rounded {
    vu code; /* in the low byte */
    vf magnitude;
};

/* Adding a float whose ulp is the step rounds to nearest even, and leaves the count of steps in
 * the low bits of the sum. With `dither`, the steps are counted as the reference counts them. */
INLINE struct rounded round_to_format(const struct format *format, vf x, const uint8_t *dither) {
    vu clamped = vu_min(magnitude_of(x), format->max);
    vu binade = vu_max(clamped & INF_BITS, format->min_normal);
    vu magic = binade + format->magic_offset;
    struct rounded result;
    if (dither) {
        vu step = magic - (MANTISSA_BITS << MANTISSA_BITS);
        vf steps = (vf)clamped * (vf)((254U << MANTISSA_BITS) - step);
        steps += vf_from_integers(vu_load_bytes(dither)) * 0x1p-8F;
        result.code = (vu) __builtin_convertvector(steps, vi);
        result.magnitude = vf_from_integers(result.code) * (vf)step;
    } else {
        vf sum = (vf)clamped + (vf)magic;
        result.code = (vu)sum - magic;
        result.magnitude = sum - (vf)magic;
    }
    result.code += (binade >> format->fraction_shift) - format->first_binade;
    vu sign = (vu)((vi)x >> 31) & format->sign_bit;
    result.code |= vu_select(vu_above(format->signed_above, result.code), vu_all(0), sign);
    result.code = vu_select(is_nan(magnitude_of(x)), format->nan_code, result.code);
    return result;
}

enum measuring { UNMEASURED, QUICKLY, CAREFULLY };

INLINE vf load_scale(const float *scales, int col, int col_shift, bool scale_each) {
    return scale_each ? vf_load(scales + col) : vf_all(scales[col >> col_shift]);
}

INLINE void encode_as(struct tile tile, struct encoding e, bool scale_each, bool stochastic,
                      enum measuring measuring) {
    struct format format = format_of(e.scheme->element);
    vu limit = vu_all(float_bits(scheme_clip_limit(e.scheme)));
    struct errors errors = {0};
    for (int row = 0; row < tile.rows; row++) {
        const float *values = tile.values + row * tile.stride;
        uint8_t *codes = e.codes + row * e.codes_stride;
        int band = (row >> e.grid.row_shift) * e.grid.stride;
        for (int col = 0; col < tile.cols; col += LANES) {
            vf x = load_ahead(values + col, tile.ahead);
            vf scaled =
                x * load_scale(e.scales->multiplier + band, col, e.grid.col_shift, scale_each);
            struct rounded rounded = round_to_format(
                &format, scaled, stochastic ? &e.dither[row * TILE_COLS + col] : NULL);
            vu_store_bytes(codes + col, rounded.code);
            if (measuring == UNMEASURED)
                continue;
            vf inverse = load_scale(e.scales->inverse + band, col, e.grid.col_shift, scale_each);
            mask clipped =
                vu_above(magnitude_of(scaled), limit) & is_nonzero(magnitude_of(inverse));
            errors_add_cast(&errors, magnitude_of(x), (vu)(rounded.magnitude * inverse), clipped,
                            measuring == CAREFULLY);
        }
        errors_end_row(&errors);
    }
    if (measuring != UNMEASURED)
        errors_report(&errors, &tile, e.summary);
}

/* Gives each case a loop of its own. */
INLINE void encode_by_case(struct tile tile, struct encoding e, enum measuring measuring) {
    bool scale_each = e.grid.col_shift == 0;
    if (e.scheme->stochastic && scale_each)
        encode_as(tile, e, true, true, measuring);
    else if (e.scheme->stochastic)
        encode_as(tile, e, false, true, measuring);
    else if (scale_each)
        encode_as(tile, e, true, false, measuring);
    else
        encode_as(tile, e, false, false, measuring);
}

static void encode(const struct tile *tile, const struct encoding *encoding) {
    if (!encoding->summary) {
        encode_by_case(*tile, *encoding, UNMEASURED);
        return;
    }
    encode_by_case(*tile, *encoding, QUICKLY);
    if (!errors_are_trustworthy(encoding->summary))
        encode_as(*tile, *encoding, encoding->grid.col_shift == 0, encoding->scheme->stochastic,
                  CAREFULLY);
}

/* Read as a normal number, a subnormal code gives half of (min_normal + its value). Doubling that
 * and taking min_normal off is right for it, and too much for the others. */
INLINE vf decode_finite(struct element element, vu magnitude) {
    vf normal = (vf)((magnitude << (MANTISSA_BITS - element.mantissa_bits)) +
                     float_bits(power_of_two(-element.bias)));
    return vf_min(normal, vf_fma(normal, vf_all(2), vf_all(-power_of_two(1 - element.bias))));
}

INLINE vf decode_codes(struct element element, enum element_kind kind, vu code) {
    uint32_t sign_bit = 1U << (element_bits(element) - 1);
    vu magnitude = code & (sign_bit - 1);
    if (kind == ELEMENT_INT)
        return vf_from_integers(magnitude - (code & sign_bit));
    vu value = (vu)decode_finite(element, magnitude);
    if (kind == ELEMENT_FN)
        value = vu_select(vu_equal(magnitude, vu_all(0x7F)), vu_all(SIGNLESS), value);
    if (kind == ELEMENT_FNUZ)
        value = vu_select(vu_equal(code, vu_all(0x80)), vu_all(SIGNLESS), value);
    if (kind == ELEMENT_IEEE)
        value = vu_select(vu_above(magnitude, vu_all(0x7B)), value | INF_BITS, value);
    return (vf)(value | (code & sign_bit) << (32 - element_bits(element)));
}

INLINE void decode_as(struct element element, enum element_kind kind, struct code_run run,
                      float *values) {
    int i = 0;
    for (; i + LANES <= run.count; i += LANES) {
        vf scale = run.scale_each ? vf_load(run.scales + i) : vf_all(run.scales[i / WIDEST_VECTOR]);
        vf_store(values + i, decode_codes(element, kind, vu_load_bytes(run.codes + i)) * scale);
    }
    for (; i < run.count; i++)
        values[i] = element_decode(element, run.codes[i]) *
                    run.scales[run.scale_each ? i : i / WIDEST_VECTOR];
}

static void decode(struct element element, const struct code_run *run, float *values) {
    if (element.kind == ELEMENT_FN)
        decode_as(element_e4m3(), ELEMENT_FN, *run, values);
    else if (element.kind == ELEMENT_IEEE)
        decode_as(element, ELEMENT_IEEE, *run, values);
    else if (element.kind == ELEMENT_FNUZ)
        decode_as(element, ELEMENT_FNUZ, *run, values);
    else if (element.kind == ELEMENT_INT)
        decode_as(element, ELEMENT_INT, *run, values);
    else
        decode_as(element, ELEMENT_FINITE, *run, values);
}

/* Each round of zips turns a byte's 8-bit address one bit left, so four swap row and column. */
INLINE void transpose_16x16(const uint8_t *from, uint8_t *to) {
    vb rows[2][16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++)
        memcpy(&rows[0][i], from + i * TILE_COLS, sizeof(vb));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        const vb *before = rows[round % 2];
        vb *after = rows[1 - round % 2];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            after[2 * i] = vb_zip_low(before[i], before[i + 8]);
            after[2 * i + 1] = vb_zip_high(before[i], before[i + 8]);
        }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++)
        memcpy(to + i * TILE_ROWS, &rows[0][i], sizeof(vb));
}

static void transpose_codes(const uint8_t *from, int rows, int cols, uint8_t *to) {
    for (int row = 0; row < rows; row += 16)
        for (int col = 0; col < cols; col += 16)
            transpose_16x16(from + row * TILE_COLS + col, to + col * TILE_ROWS + row);
}

static void pack_nibbles(const uint8_t *restrict from, int count, uint8_t *restrict to) {
#pragma omp simd
    for (int i = 0; i < count / 2; i++)
        to[i] = (uint8_t)(from[2 * i] | from[2 * i + 1] << 4);
    if (count % 2)
        to[count / 2] = from[count - 1];
}

static void unpack_nibbles(const uint8_t *restrict from, int count, uint8_t *restrict to) {
#pragma omp simd
    for (int i = 0; i < count / 2; i++) {
        to[2 * i] = from[i] & 0xF;
        to[2 * i + 1] = from[i] >> 4;
    }
    if (count % 2)
        to[count - 1] = from[count / 2] & 0xF;
}
