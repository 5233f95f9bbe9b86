#include "tests/support/check.h"

#include <math.h>
#include <string.h>

void check_contains(const char *text, const char *words, const char *file, int line) {
    if (text && strstr(text, words))
        return;
    print_error("\"%s\" is not in \"%s\"\n", words, text ? text : "(null)");
    _fail(file, line);
}

void check_near(double actual, double expected, double tolerance, const char *file, int line) {
    if (actual == expected || (isnan(actual) && isnan(expected)) ||
        (isfinite(expected) && fabs(actual - expected) <= tolerance * fabs(expected)))
        return;
    print_error("%.17g is not within %g of %.17g\n", actual, tolerance, expected);
    _fail(file, line);
}
