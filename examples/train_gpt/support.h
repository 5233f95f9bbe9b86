/* What every part of the example shares. It is a program, so it stops at the first error. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <fp8scope/status.h>

/* Prints the message and exits with status 2. */
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Dies with the library's message unless the status is F8S_OK. */
void must(f8s_status status);

/* Zeroed memory, never NULL. */
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull));

/* Random numbers without state: the `index`th of the sequence that `key` names. */
uint64_t random_bits(uint64_t key, uint64_t index);
float random_gaussian(uint64_t key, uint64_t index);
