/* As much of CBLAS as the kernels call, for a cross build that has no BLAS. */
#pragma once

enum CBLAS_ORDER { CblasRowMajor };
enum CBLAS_TRANSPOSE { CblasNoTrans, CblasTrans };

static inline void cblas_sgemm(enum CBLAS_ORDER order, enum CBLAS_TRANSPOSE a_as,
                               enum CBLAS_TRANSPOSE b_as, int m, int n, int depth, float alpha,
                               const float *a, int a_stride, const float *b, int b_stride,
                               float beta, float *c, int c_stride) {
    (void)order;
    for (int i = 0; i < m; i++) {
        for (int j = 0; j < n; j++) {
            float sum = 0;
            for (int k = 0; k < depth; k++)
                sum += (a_as == CblasTrans ? a[k * a_stride + i] : a[i * a_stride + k]) *
                       (b_as == CblasTrans ? b[j * b_stride + k] : b[k * b_stride + j]);
            c[i * c_stride + j] = alpha * sum + (beta == 0 ? 0 : beta * c[i * c_stride + j]);
        }
    }
}
