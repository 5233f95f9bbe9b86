/* Devices for tests of kernels. Each call fails the test if it cannot do its work. */
#pragma once

#include "kernels/harness/harness.h"

/* A variant of the CPU, to close with backend->close. */
struct device *open_cpu(const char *variant);

/* The device passes a check of the harness, or with NULL all of them. */
void assert_harness(struct device *device, const char *check, struct harness_options options);

/* Skips the test, and says so, unless the variable TEST_SLOW is set. */
void skip_unless_slow(void);
