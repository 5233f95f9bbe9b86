#include "tests/preload/watched/plain_blas.h"

#include <dlfcn.h>

void sgemm_(const char *transa, const char *transb, const int *m, const int *n, const int *k,
            const float *alpha, const float *a, const int *lda, const float *b, const int *ldb,
            const float *beta, float *c, const int *ldc) {
    for (int j = 0; j < *n; j++) {
        for (int i = 0; i < *m; i++) {
            float sum = 0, *result = &c[j * *ldc + i];
            for (int l = 0; l < *k; l++)
                sum += a[*transa == 'N' ? l * *lda + i : i * *lda + l] *
                       b[*transb == 'N' ? j * *ldb + l : l * *ldb + j];
            *result = *alpha * sum + (*beta == 0 ? 0 : *beta * *result);
        }
    }
}

void cblas_sgemm(int order, int transa, int transb, int m, int n, int k, float alpha,
                 const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc) {
    /* By way of the loader, or the compiler would inline the call. */
    __typeof__(sgemm_) *fortran;
    *(void **)&fortran = dlsym(RTLD_DEFAULT, "sgemm_");
    const char *of_a = transa == PLAIN ? "N" : "T", *of_b = transb == PLAIN ? "N" : "T";
    if (order == COLUMN_MAJOR)
        fortran(of_a, of_b, &m, &n, &k, &alpha, a, &lda, b, &ldb, &beta, c, &ldc);
    else
        fortran(of_b, of_a, &n, &m, &k, &alpha, b, &ldb, a, &lda, &beta, c, &ldc);
}

void scipy_cblas_sgemm64_(int order, int transa, int transb, int64_t m, int64_t n, int64_t k,
                          float alpha, const float *a, int64_t lda, const float *b, int64_t ldb,
                          float beta, float *c, int64_t ldc) {
    cblas_sgemm(order, transa, transb, (int)m, (int)n, (int)k, alpha, a, (int)lda, b, (int)ldb,
                beta, c, (int)ldc);
}
