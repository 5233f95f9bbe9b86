/* The bytes of stochastic rounding. Each is a pure function of a key and the element's place in the
 * whole tensor, so threads, devices and shards agree. The generator is Philox4x32-10 (Salmon et
 * al., "Parallel random numbers: as easy as 1, 2, 3", 2011). */
#pragma once

#include "kernels/portable.h"

struct random_stream {
    uint64_t key;        /* from the seed, the layer, the tensor and the orientation */
    const int64_t *step; /* on the device, so that a replayed graph draws new bytes */
    uint32_t micro_batch;
    int64_t first_index; /* the row-major index, in the whole tensor, of this shard's (0, 0) */
    int64_t row_stride;  /* the whole tensor's columns */
};

#define PHILOX_MULTIPLIER_0 0xD2511F53U
#define PHILOX_MULTIPLIER_1 0xCD9E8D57U
#define PHILOX_KEY_STEP_0 0x9E3779B9U
#define PHILOX_KEY_STEP_1 0xBB67AE85U
enum { PHILOX_ROUNDS = 10, RANDOM_BYTES_PER_DRAW = 16 };

/* Replaces the counter in `words` with its random bits. */
PORTABLE void philox(uint64_t key, uint32_t words[4]) {
    uint32_t key0 = (uint32_t)key;
    uint32_t key1 = (uint32_t)(key >> 32);
    for (int round = 0; round < PHILOX_ROUNDS; round++) {
        uint64_t product0 = (uint64_t)PHILOX_MULTIPLIER_0 * words[0];
        uint64_t product1 = (uint64_t)PHILOX_MULTIPLIER_1 * words[2];
        words[0] = (uint32_t)(product1 >> 32) ^ words[1] ^ key0;
        words[1] = (uint32_t)product1;
        words[2] = (uint32_t)(product0 >> 32) ^ words[3] ^ key1;
        words[3] = (uint32_t)product0;
        key0 += PHILOX_KEY_STEP_0;
        key1 += PHILOX_KEY_STEP_1;
    }
}

/* The bytes, little-endian, of the elements with indices 16 * draw to 16 * draw + 15. */
PORTABLE void random_draw(const struct random_stream *stream, int64_t draw, uint32_t words[4]) {
    words[0] = (uint32_t)draw;
    words[1] = (uint32_t)(draw >> 32);
    words[2] = (uint32_t)*stream->step;
    words[3] = stream->micro_batch;
    philox(stream->key, words);
}

PORTABLE int64_t random_index(const struct random_stream *stream, int64_t row, int64_t col) {
    return stream->first_index + row * stream->row_stride + col;
}

PORTABLE int random_byte(const struct random_stream *stream, int64_t row, int64_t col) {
    int64_t index = random_index(stream, row, col);
    uint32_t words[4];
    random_draw(stream, index / RANDOM_BYTES_PER_DRAW, words);
    return (int)(words[index / 4 % 4] >> (8 * (index % 4)) & 0xFF);
}
