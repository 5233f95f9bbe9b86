#include "support.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("train_gpt: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(2);
}

void must(f8s_status status) {
    if (status != F8S_OK)
        die("%s", f8s_last_error());
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        die("out of memory");
    return memory;
}

/* SplitMix64's output function. */
static uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
    return bits ^ bits >> 31;
}

uint64_t random_bits(uint64_t key, uint64_t index) {
    return mix(mix(key) + (index + 1) * 0x9E3779B97F4A7C15U);
}

/* Box and Muller's transform of the two halves of one draw. */
float random_gaussian(uint64_t key, uint64_t index) {
    uint64_t bits = random_bits(key, index);
    double radius = sqrt(-2 * log(((double)(bits >> 32) + 1) * 0x1p-32));
    return (float)(radius * cos(2 * M_PI * (double)(uint32_t)bits * 0x1p-32));
}
