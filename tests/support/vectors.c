#include "tests/support/vectors.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/files/safetensors.h"
#include "tests/support/check.h"

enum { MAX_FILES = 8 };

/* A test that was built on another machine finds the files in the folder that TEST_DATA names. */
static struct safetensors *open_once(const char *path) {
    char moved[PATH_MAX];
    const char *folder = getenv("TEST_DATA");
    if (folder) {
        snprintf(moved, sizeof moved, "%s%s", folder, strrchr(path, '/'));
        path = moved;
    }
    static struct safetensors *files[MAX_FILES];
    int i = 0;
    while (i < MAX_FILES && files[i] && strcmp(safetensors_path(files[i]), path) != 0)
        i++;
    assert_true(i < MAX_FILES);
    if (!files[i])
        assert_ok(safetensors_open(path, &files[i]));
    return files[i];
}

struct vector vector_get(const char *path, const char *name, ...) {
    char full_name[256];
    va_list arguments;
    va_start(arguments, name);
    vsnprintf(full_name, sizeof full_name, name, arguments);
    va_end(arguments);

    struct safetensors *file = open_once(path);
    const struct stored_tensor *tensor = safetensors_find(file, full_name);
    if (!tensor)
        fail_msg("%s has no tensor '%s'", path, full_name);
    struct vector vector = {NULL, stored_rows(tensor), stored_cols(tensor), stored_size(tensor)};
    assert_ok(safetensors_aligned(file, tensor, &vector.data));
    return vector;
}

struct matrix vector_matrix(const char *path, const char *name) {
    struct matrix matrix;
    assert_ok(safetensors_matrix(open_once(path), name, &matrix));
    assert_int_equal(matrix.dtype, F8S_FP32);
    return matrix;
}

f8s_tensor vector_tensor(const char *path, const char *name) {
    struct matrix matrix = vector_matrix(path, name);
    return f8s_tensor_dense(F8S_FP32, matrix.data, matrix.rows, matrix.cols);
}

double vector_error(const float *actual, struct vector expected) {
    const float *values = expected.data;
    double signal = 0, error = 0;
    for (int64_t i = 0; i < expected.rows * expected.cols; i++) {
        double difference = (double)actual[i] - values[i];
        signal += (double)values[i] * values[i];
        error += difference * difference;
    }
    return sqrt(error / signal);
}
