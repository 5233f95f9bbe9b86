/* The operations that read copies and matrices back. */
#include "kernels/reference/reference.h"

void reference_decode(const struct copy *copy, const struct matrix *result) {
    bool rowwise = copy->orientation == F8S_ROWWISE;
    for (int64_t row = 0; row < result->rows; row++)
        for (int64_t col = 0; col < result->cols; col++)
            matrix_store(result, row, col,
                         rowwise ? copy_value(copy, row, col) : copy_value(copy, col, row));
}

static void repack_codes(const struct copy *from, const struct copy *to) {
    for (int64_t line = 0; line < to->lines; line++) {
        for (int64_t k = 0; k < to->depth; k++) {
            if (scheme_is_dense(&to->scheme))
                dense_store(to->codes, (f8s_dtype)to->scheme.element.kind,
                            copy_code_index(to, line, k), copy_value(from, line, k));
            else
                copy_set_code(to, line, k, copy_code(from, line, k));
        }
    }
}

static void repack_scales(const struct copy *from, const struct copy *to) {
    int64_t size = scheme_has_byte_scales(&to->scheme) ? 1 : (int64_t)sizeof(float);
    for (int64_t i = 0; i < block_count(to->lines, copy_lines_per_scale(to)); i++)
        for (int64_t j = 0; j < block_count(to->depth, to->scheme.block_depth); j++)
            memcpy((char *)to->scales + size * copy_scale_offset(to, i, j),
                   (const char *)from->scales + size * copy_scale_offset(from, i, j), (size_t)size);
    if (to->scheme.scaling == SCALING_NV)
        *to->amax = *from->amax;
}

void reference_repack(const struct copy *from, const struct copy *to) {
    copy_clear(to);
    repack_codes(from, to);
    if (!scheme_is_dense(&to->scheme))
        repack_scales(from, to);
}

double reference_dot(const struct copy *a, int64_t i, const struct copy *b, int64_t j,
                     double *magnitude) {
    double sum = 0;
    *magnitude = 0;
    for (int64_t k = 0; k < a->depth; k++) {
        double term = (double)copy_value(a, i, k) * copy_value(b, j, k);
        sum += term;
        *magnitude += fabs(term);
    }
    return sum;
}

void reference_sum_columns(const struct matrix *source, const struct matrix *result,
                           bool accumulate) {
    for (int64_t col = 0; col < source->cols; col++) {
        double sum = accumulate ? matrix_load(result, 0, col) : 0;
        for (int64_t row = 0; row < source->rows; row++)
            sum += matrix_load(source, row, col);
        matrix_store(result, 0, col, (float)sum);
    }
}
