/* element_decode() on vectors. */
#pragma once

#include "kernels/cpu/simd/vector.h"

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
