/* A tally: what a thread gathers toward a summary.
 *
 * Sums are taken in FP32 over a run and in FP64 from there on. Threads' tallies merge along a fixed
 * tree into their block's, and a second launch merges the blocks' in the same way, so a GPU gives
 * the same bits every time. Fields that a kernel never touches take no register. */
#pragma once

#include "kernels/cuda/run.cuh"

template <class Count> struct basic_tally {
    Count count, nan_count, inf_count, zero_count;
    Count underflow_count, overflow_count, block_count, dead_block_count;
    float min, max;
    uint32_t least_key; /* the smallest magnitude_key() */
    float scale_inv_min, scale_inv_max;
    float pivot;      /* some element; NaN before the first */
    double powers[4]; /* the sums of (x - pivot)^1 to ^4 */
    double abs_sum, signal, error, approximation;
};

/* A block sees fewer than 2^32 elements of any tensor that a GPU can hold. */
using tally = basic_tally<uint32_t>;

template <class Count = uint32_t> DEVICE basic_tally<Count> tally_of_nothing() {
    basic_tally<Count> empty = {};
    empty.min = INFINITY;
    empty.max = -INFINITY;
    empty.least_key = UINT32_MAX;
    empty.pivot = NAN;
    return empty;
}

/* Sorts as the magnitude does, but with 0 last. */
DEVICE uint32_t magnitude_key(float value) {
    return float_bits(value) * 2 - 1;
}

DEVICE float magnitude_of_key(uint32_t key) {
    return float_from_bits((key + 1) / 2);
}

/* Adds the sums `s` of the powers of n elements about their own pivot, by the binomial theorem. */
template <class Tally>
DEVICE void tally_powers(Tally &into, double n, float pivot, const double s[4]) {
    into.pivot = isnan(into.pivot) ? pivot : into.pivot;
    double e = (double)pivot - into.pivot;
    double ne = n * e;
    into.powers[0] += s[0] + ne;
    into.powers[1] += fma(e, fma(2.0, s[0], ne), s[1]);
    into.powers[2] += fma(e, fma(e, fma(3.0, s[0], ne), 3 * s[1]), s[2]);
    into.powers[3] += fma(e, fma(e, fma(e, fma(4.0, s[0], ne), 6 * s[1]), 4 * s[2]), s[3]);
}

template <class Into, class Part> DEVICE void tally_merge(Into &into, const Part &part) {
    into.count += part.count;
    into.nan_count += part.nan_count;
    into.inf_count += part.inf_count;
    into.zero_count += part.zero_count;
    into.underflow_count += part.underflow_count;
    into.overflow_count += part.overflow_count;
    into.block_count += part.block_count;
    into.dead_block_count += part.dead_block_count;
    into.min = fminf(into.min, part.min);
    into.max = fmaxf(into.max, part.max);
    into.least_key = umin(into.least_key, part.least_key);
    into.scale_inv_min = smaller_nonzero(into.scale_inv_min, part.scale_inv_min);
    into.scale_inv_max = fmaxf(into.scale_inv_max, part.scale_inv_max);
    if (!isnan(part.pivot))
        tally_powers(into, (double)(part.count - part.nan_count - part.inf_count), part.pivot,
                     part.powers);
    into.abs_sum += part.abs_sum;
    into.signal += part.signal;
    into.error += part.error;
    into.approximation += part.approximation;
}

/* Counts a value, and tells whether it is finite. */
DEVICE bool tally_count(tally &into, float x) {
    into.count++;
    into.nan_count += isnan(x);
    into.inf_count += isinf(x);
    into.zero_count += x == 0;
    return isfinite(x);
}

DEVICE void tally_pair(tally &into, double x, double y) {
    into.signal += x * x;
    into.error += (x - y) * (x - y);
}

DEVICE void tally_block(tally &into, float amax, float scale_inv) {
    into.block_count++;
    into.dead_block_count += amax != 0 && scale_inv == 0;
    if (isnan(scale_inv))
        return;
    into.scale_inv_min = smaller_nonzero(into.scale_inv_min, scale_inv);
    into.scale_inv_max = fmaxf(into.scale_inv_max, scale_inv);
}

DEVICE int run_zeros(const float run[RUN]) {
    float zeros = 0;
    UNROLLED(i, RUN)
        zeros += run[i] == 0 ? 1.0F : 0.0F;
    return (int)zeros;
}

/* Counts a run of `count` elements and the zeros that pad it, and replaces NaN and Inf by 0, so
 * that what follows needs no test for each element. Returns a mask of the places that hold no
 * finite element. */
DEVICE unsigned tally_screen(tally &into, float run[RUN], int count) {
    unsigned absent = 0xFFFFU << count & 0xFFFF;
    into.count += count;
    into.zero_count += run_zeros(run) - (RUN - count);
    float poison = 0;
    UNROLLED(i, RUN)
        poison = fmaf(run[i], 0, poison);
    if (poison == 0)
        return absent;
    UNROLLED(i, RUN) {
        if (isfinite(run[i]))
            continue;
        into.nan_count += isnan(run[i]);
        into.inf_count += isinf(run[i]);
        absent |= 1U << i;
        run[i] = 0;
    }
    return absent;
}

/* The power of two that brings an amax to about 2^24, so that a run's squares and fourth powers fit
 * FP32 whatever the tensor's magnitude. `undo` is its reciprocal. */
struct normalizer {
    float factor;
    double undo;
};

DEVICE normalizer normalizer_for(float amax) {
    int exponent = min(24 - float_exponent(amax), 126);
    return {power_of_two(exponent), power_of_two(-exponent)};
}

DEVICE void tally_moments(tally &into, const float run[RUN], int n, normalizer scale,
                          bool kurtosis) {
    /* The pivot is one of the 16, so their central moments lose at most a few bits to it. */
    float shift = -run[0] * scale.factor;
    float sums[4] = {};
    float deviations[RUN];
    UNROLLED(i, RUN) {
        deviations[i] = fmaf(run[i], scale.factor, shift);
        sums[0] += deviations[i];
        sums[1] = fmaf(deviations[i], deviations[i], sums[1]);
    }
    double square = scale.undo * scale.undo;
    double powers[4] = {sums[0] * scale.undo, sums[1] * square};
    if (kurtosis) {
        UNROLLED(i, RUN) {
            float squared = deviations[i] * deviations[i];
            sums[2] = fmaf(squared, deviations[i], sums[2]);
            sums[3] = fmaf(squared, squared, sums[3]);
        }
        powers[2] = sums[2] * square * scale.undo;
        powers[3] = sums[3] * square * square;
    }
    tally_powers(into, n, run[0], powers);
}

/* MEASURE_VALUES of a run, which it spoils. `histogram` is in shared memory. */
DEVICE void tally_values(tally &into, float run[RUN], int count, uint32_t parts,
                         unsigned *histogram) {
    unsigned absent = tally_screen(into, run, count);
    if (parts & MEASURE_HISTOGRAM) {
        UNROLLED(i, RUN) {
            if (run[i] != 0)
                atomicAdd(&histogram[float_exponent(run[i]) + 127], 1U);
        }
    }
    if (absent == 0xFFFF || !(parts & (MEASURE_EXTREMES | MEASURE_MOMENTS | MEASURE_KURTOSIS)))
        return;

    float low = run[0];
    float high = run[0];
    UNROLLED(i, RUN) {
        low = fminf(low, run[i]);
        high = fmaxf(high, run[i]);
        into.least_key = umin(into.least_key, magnitude_key(run[i]));
    }
    normalizer scale = normalizer_for(fmaxf(-low, high));
    float abs_sum = 0;
    UNROLLED(i, RUN)
        abs_sum = fmaf(fabsf(run[i]), scale.factor, abs_sum);
    into.abs_sum = fma((double)abs_sum, scale.undo, into.abs_sum);

    if (absent) { /* Copies of the pivot change neither the extremes nor the sums about it. */
        UNROLLED(i, RUN)
            low = absent >> i & 1 ? low : run[i];
        high = low;
        float pivot = run[0] = absent & 1 ? low : run[0];
        UNROLLED(i, RUN) {
            run[i] = absent >> i & 1 ? pivot : run[i];
            low = fminf(low, run[i]);
            high = fmaxf(high, run[i]);
        }
    }
    into.min = fminf(into.min, low);
    into.max = fmaxf(into.max, high);
    if (parts & (MEASURE_MOMENTS | MEASURE_KURTOSIS))
        tally_moments(into, run, RUN - __popc(absent), scale, parts & MEASURE_KURTOSIS);
}

/* MEASURE_ERROR of a run `x`, whose amax is given, that was scaled by `multiplier` and decodes to
 * `y`. A scaled magnitude above `limit` is clipped. It spoils both runs. */
DEVICE void tally_cast(tally &into, float x[RUN], float y[RUN], int count, float amax,
                       float multiplier, float limit) {
    uint32_t zeros_before = into.zero_count;
    unsigned absent = tally_screen(into, x, count);
    if (absent) {
        UNROLLED(i, RUN)
            y[i] = absent >> i & 1 ? 0 : y[i];
        amax = run_amax(x);
    }
    normalizer scale = normalizer_for(amax);
    float signal = 0;
    float error = 0;
    UNROLLED(i, RUN) {
        float value = x[i] * scale.factor;
        float difference = fmaf(y[i], -scale.factor, value);
        signal = fmaf(value, value, signal);
        error = fmaf(difference, difference, error);
    }
    into.signal = fma((double)signal, scale.undo * scale.undo, into.signal);
    into.error = fma((double)error, scale.undo * scale.undo, into.error);

    /* A 0 stays one unless the scale is not finite, and then nothing becomes 0. */
    int zeros = (int)(into.zero_count - zeros_before) + __popc(absent);
    into.underflow_count += max(run_zeros(y) - zeros, 0);
    if (amax * multiplier > limit) {
        UNROLLED(i, RUN)
            into.overflow_count += fabsf(x[i] * multiplier) > limit;
    }
}

/* The shared memory that tally_publish() takes. */
enum { TALLY_SHARED_SIZE = THREADS * sizeof(tally) };

/* Stores the block's tally at its place in `partials`. The whole block calls it. */
DEVICE void tally_publish(tally own, tally *partials) {
    own = block_merge(own, [](tally &into, const tally &part) { tally_merge(into, part); });
    if (threadIdx.x == 0)
        partials[blockIdx.x] = own;
}

/* The blocks' tallies of up to three probes: those of a cast's source and of its copies. */
enum { MAX_REPORTS = ORIENTATION_COUNT + 1 };

struct reports {
    struct {
        probe to; /* with only the parts that the kernel measures */
        const tally *partials;
        int blocks;
    } each[MAX_REPORTS];
    int count;
};

static inline tally *partials_of(const launcher *on, int report) {
    static_assert(MAX_REPORTS * MAX_BLOCKS * sizeof(tally) <= sizeof(workspace::partials), "");
    return (tally *)workspace_of(on)->partials + report * MAX_BLOCKS;
}

static inline probe probe_restricted(probe asked, uint32_t parts) {
    asked.parts &= parts;
    return asked;
}

static inline void reports_add(reports *list, probe to, const tally *partials, int blocks) {
    if (to.parts)
        list->each[list->count++] = {to, partials, blocks};
}

/* Merges each report that is due into its summary. */
cudaError_t launch_reports(const launcher *on, const reports *list);
