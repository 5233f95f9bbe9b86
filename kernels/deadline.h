/* Polling for something that may never happen. */
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

struct deadline {
    int64_t start_us, end_us;
};

static inline int64_t deadline_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static inline struct deadline deadline_in(uint32_t milliseconds) {
    int64_t now = deadline_clock();
    return (struct deadline){now, now + (int64_t)milliseconds * 1000};
}

static inline bool deadline_has_passed(struct deadline deadline) {
    return deadline_clock() > deadline.end_us;
}

/* The pause between two polls; false once time is up. A long wait gives up the core. */
static inline bool deadline_pause(struct deadline deadline) {
    enum { EAGER_US = 2000, NAP_NS = 50000 };
    if (deadline_clock() - deadline.start_us < EAGER_US)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    return !deadline_has_passed(deadline);
}
