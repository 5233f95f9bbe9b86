#include "tests/support/devices.h"

#include <stdlib.h>

#include "tests/support/check.h"

struct device *open_cpu(const char *variant) {
    struct device_request request = {.variant = variant};
    struct device *device = NULL;
    if (cpu_device_open(&request, &device) != F8S_OK)
        fail_msg("%s", request.error);
    return device;
}

void assert_harness(struct device *device, const char *check, struct harness_options options) {
    struct verdict verdict = harness_run(device, check, &options);
    if (!verdict.passed)
        fail_msg("%s", verdict.message);
}

void skip_unless_slow(void) {
    if (getenv("TEST_SLOW"))
        return;
    print_message("skipped: set TEST_SLOW to run the slow tier\n");
    skip();
}
