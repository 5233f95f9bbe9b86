/* Bringing a device's tensors to the host, for files and for features. Each call waits. */
#pragma once

#include "core/device.h"

/* The caller frees *host, which is never NULL on success. */
f8s_status bytes_to_host(struct device *device, const void *from, size_t size, void **host);

/* Gives contiguous rows. The caller frees host->data, likewise. */
f8s_status matrix_to_host(struct device *device, const struct matrix *matrix, struct matrix *host);

static inline size_t matrix_bytes(const struct matrix *matrix) {
    return (size_t)(matrix->rows * matrix->cols) * dtype_size(matrix->dtype);
}
