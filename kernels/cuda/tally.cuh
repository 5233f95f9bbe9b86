/* A tally: what a thread gathers toward a summary.
 *
 * Sums are taken in FP32 over a run and in FP64 from there on. Threads' tallies merge along a fixed
 * tree into their block's, and a second launch merges the blocks' in the same way, so a GPU gives
 * the same bits every time. Fields that a kernel never touches take no register. */
#pragma once

#include <float.h>

#include "kernels/cuda/run.cuh"

template <class Count> struct basic_tally {
    Count count, nan_count, inf_count, zero_count;
    Count underflow_count, overflow_count, block_count, dead_block_count;
    float min, max;
    uint32_t least_key; /* the smallest magnitude_key() */
    float scale_inv_min, scale_inv_max;
    float pivot;      /* the first run's; NaN before that */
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
    float factor, undo;
};

DEVICE normalizer normalizer_for(float amax) {
    int exponent = min(24 - float_exponent(amax), 126);
    return {power_of_two(exponent), power_of_two(-exponent)};
}

DEVICE float run_least_magnitude(const float run[RUN]) {
    float least = INFINITY;
    UNROLLED(i, RUN)
        least = fminf(least, fabsf(run[i]));
    return least;
}

/* The powers of a run whose finite elements lie from `low` to `high`, and whose absent ones are 0.
 * A pivot in that range costs the squares at most 4 bits; the fourth powers need the run's mean. */
DEVICE void tally_moments(tally &into, float run[RUN], unsigned absent, float low, float high,
                          bool kurtosis) {
    normalizer scale = normalizer_for(fmaxf(-low, high));
    double undo = scale.undo;
    int n = RUN - __popc(absent);
    float pivot = run[0];
    if (kurtosis) {
        float sum = 0;
        UNROLLED(i, RUN)
            sum = fmaf(run[i], scale.factor, sum);
        pivot = sum / (float)n * scale.undo;
    }
    pivot = fminf(fmaxf(pivot, low), high);
    if (absent) {
        UNROLLED(i, RUN)
            run[i] = absent >> i & 1 ? pivot : run[i];
    }

    float shift = -pivot * scale.factor;
    float sums[4] = {};
    UNROLLED(i, RUN) {
        run[i] = fmaf(run[i], scale.factor, shift);
        sums[0] += run[i];
        sums[1] = fmaf(run[i], run[i], sums[1]);
    }
    double square = undo * undo;
    double powers[4] = {sums[0] * undo, sums[1] * square};
    if (kurtosis) {
        UNROLLED(i, RUN) {
            float squared = run[i] * run[i];
            sums[2] = fmaf(squared, run[i], sums[2]);
            sums[3] = fmaf(squared, squared, sums[3]);
        }
        powers[2] = sums[2] * square * undo;
        powers[3] = sums[3] * square * square;
    }
    tally_powers(into, n, pivot, powers);
}

/* The least and the greatest of a run, outside the places in `absent`. */
DEVICE float2 run_extremes(const float run[RUN], unsigned absent) {
    float2 ends = make_float2(INFINITY, -INFINITY);
    UNROLLED(i, RUN) {
        if (!(absent >> i & 1))
            ends = make_float2(fminf(ends.x, run[i]), fmaxf(ends.y, run[i]));
    }
    return ends;
}

/* The counts, the least magnitude and the sum of magnitudes; the result is tally_screen()'s. The
 * last two show whether a run has a 0, a NaN or an Inf, so most runs need no screening. */
DEVICE unsigned tally_magnitudes(tally &into, float run[RUN], int count) {
    float least = run_least_magnitude(run);
    float sum = 0;
    UNROLLED(i, RUN)
        sum += fabsf(run[i]);
    if (count == RUN && least > 0 && sum <= FLT_MAX) {
        into.count += RUN;
        into.least_key = umin(into.least_key, magnitude_key(least));
        into.abs_sum += sum;
        return 0;
    }
    unsigned absent = tally_screen(into, run, count);
    UNROLLED(i, RUN)
        into.least_key = umin(into.least_key, magnitude_key(run[i]));
    if (sum <= FLT_MAX) {
        into.abs_sum += sum;
    } else {
        UNROLLED(i, RUN)
            into.abs_sum += fabsf(run[i]);
    }
    return absent;
}

/* MEASURE_VALUES of a run, which it spoils. `histogram` is in shared memory. */
DEVICE void tally_values(tally &into, float run[RUN], int count, uint32_t parts,
                         unsigned *histogram) {
    unsigned absent = tally_magnitudes(into, run, count);
    if (parts & MEASURE_HISTOGRAM) {
        UNROLLED(i, RUN) {
            if (run[i] != 0)
                atomicAdd(&histogram[float_exponent(run[i]) + 127], 1U);
        }
    }
    if (absent == 0xFFFF)
        return;
    /* With a constant mask, the usual case compiles without the tests. */
    float2 ends = absent ? run_extremes(run, absent) : run_extremes(run, 0);
    into.min = fminf(into.min, ends.x);
    into.max = fmaxf(into.max, ends.y);
    if (parts & (MEASURE_MOMENTS | MEASURE_KURTOSIS))
        tally_moments(into, run, absent, ends.x, ends.y, parts & MEASURE_KURTOSIS);
}

/* Whether no square in this sum was NaN, overflowed, or underflowed by enough to matter. */
DEVICE bool is_sound(float sum_of_squares) {
    return sum_of_squares >= 0x1p-100F && sum_of_squares <= FLT_MAX;
}

DEVICE double run_sum_of_squares(const float run[RUN]) {
    normalizer scale = normalizer_for(run_amax(run));
    float sum = 0;
    UNROLLED(i, RUN)
        sum = fmaf(run[i] * scale.factor, run[i] * scale.factor, sum);
    return (double)sum * scale.undo * scale.undo;
}

/* The counts and sums of a run `x` that decodes to `y`. It zeros what is not finite in x, and
 * spoils y. As above, the sums show whether there is anything to screen. */
DEVICE void tally_errors(tally &into, float x[RUN], float y[RUN], int count) {
    float signal = 0;
    float error = 0;
    UNROLLED(i, RUN) {
        signal = fmaf(x[i], x[i], signal);
        error = fmaf(y[i] - x[i], y[i] - x[i], error);
    }
    if (count == RUN && is_sound(signal) && is_sound(error)) {
        into.count += RUN;
        into.signal += signal;
        into.error += error;
        if (run_least_magnitude(y) == 0) {
            into.zero_count += run_zeros(x);
            into.underflow_count += run_zeros(y) - run_zeros(x);
        }
        return;
    }
    unsigned absent = tally_screen(into, x, count);
    UNROLLED(i, RUN) {
        into.underflow_count += x[i] != 0 && y[i] == 0;
        y[i] = absent >> i & 1 ? 0 : y[i] - x[i];
    }
    into.signal += run_sum_of_squares(x);
    into.error += run_sum_of_squares(y);
}

/* MEASURE_ERROR of a run `x`, whose amax is given, that was scaled by `multiplier` and decodes to
 * `y`. A scaled magnitude above `limit` is clipped. It spoils both runs. */
DEVICE void tally_cast(tally &into, float x[RUN], float y[RUN], int count, float amax,
                       float multiplier, float limit) {
    tally_errors(into, x, y, count);
    if (!(amax * multiplier <= limit)) {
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
