#include "kernels/float_mode.h"

#if defined(__x86_64__)
#include <xmmintrin.h>

enum { DEFAULT_CONTROL = 0x1F80 }; /* MXCSR: no traps, no flushing, round to nearest */

static uint64_t control_get(void) {
    return _mm_getcsr();
}

static void control_set(uint64_t control) {
    _mm_setcsr((unsigned)control);
}

#elif defined(__aarch64__)
enum { DEFAULT_CONTROL = 0 }; /* FPCR, likewise */

static uint64_t control_get(void) {
    uint64_t control;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    return control;
}

static void control_set(uint64_t control) {
    __asm__ volatile("msr fpcr, %0" : : "r"(control) : "memory");
}

#else
#include <fenv.h>

enum { DEFAULT_CONTROL = FE_TONEAREST }; /* all that standard C can reach */

static uint64_t control_get(void) {
    return (uint64_t)fegetround();
}

static void control_set(uint64_t control) {
    fesetround((int)control);
}
#endif

struct float_mode float_mode_enter(void) {
    struct float_mode saved = {control_get()};
    control_set(DEFAULT_CONTROL);
    return saved;
}

void float_mode_leave(struct float_mode saved) {
    control_set(saved.control);
}
