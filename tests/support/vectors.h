/* The reference vectors in tests/data, which its README describes. A call fails the test if the
 * tensor is missing or of another type. What it gives is read-only and lasts until the program
 * ends.
 */
#pragma once

#include "kernels/matrix.h"

/* The path of one of the files, as VECTORS("linear"). */
#define VECTORS(file) SOURCE_DIR "/tests/data/" file ".safetensors"

struct vector {
    const void *data;
    int64_t rows, cols;
    size_t size; /* in bytes */
};

/* The name is a format: vector_get(VECTORS("schemes"), "%s.codes", "e4m3/mx"). */
struct vector vector_get(const char *path, const char *name, ...)
    __attribute__((format(printf, 2, 3)));

/* An F32 tensor, in the two forms that the library takes. */
struct matrix vector_matrix(const char *path, const char *name);
f8s_tensor vector_tensor(const char *path, const char *name);

/* The Frobenius norm of the difference from an F32 vector, as a share of the vector's own. */
double vector_error(const float *actual, struct vector expected);
