#include "tests/preload/watched/plain_blas.h"

float plugin_product(void);

float plugin_product(void) {
    const float a[] = {2, 3}, b[] = {5, 7};
    float c;
    cblas_sgemm(ROW_MAJOR, PLAIN, TRANSPOSED, 1, 1, 2, 1, a, 2, b, 2, 0, &c, 1);
    return c;
}
