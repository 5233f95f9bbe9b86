/* What the tests of the preload library share. */
#pragma once

#include <stdlib.h>

#include "tests/support/check.h"
#include "tests/support/sandbox.h"

#define WATCHED(name) (BUILD_DIR "/tests/watched/" name)
#define DB "fp8scope.db"

#define ROUND_TO_E4M3 "round: {FakeQuant: {quant_format: e4m3/none}}\n"

/* Gives the outcome, which must be a success. */
static inline struct outcome succeeded(struct outcome outcome) {
    if (outcome.status != 0)
        fail_msg("exit status %d: %s", outcome.status, outcome.err);
    return outcome;
}

/* A group's setup. AddressSanitizer wants to be the first library, and here it is the second. */
static inline int allow_preloading(void **state) {
    (void)state;
    return setenv("ASAN_OPTIONS", "verify_asan_link_order=0", 1);
}
