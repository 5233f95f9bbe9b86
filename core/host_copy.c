#include "core/host_copy.h"

#include <stdlib.h>

/* Reads `count` runs of `size` bytes, and not the gaps between them. */
static f8s_status gather(struct device *device, const char *from, size_t size, size_t stride,
                         size_t count, void **host) {
    char *bytes = malloc(size * count + 1);
    f8s_status status = bytes ? F8S_OK : FAIL_MEMORY();
    for (size_t i = 0; status == F8S_OK && size > 0 && i < count; i++)
        status = DEVICE_CALL(device, read, bytes + i * size, from + i * stride, size);
    if (status != F8S_OK) {
        free(bytes);
        bytes = NULL;
    }
    *host = bytes;
    return status;
}

f8s_status bytes_to_host(struct device *device, const void *from, size_t size, void **host) {
    return gather(device, from, size, size, 1, host);
}

f8s_status matrix_to_host(struct device *device, const struct matrix *matrix, struct matrix *host) {
    *host = (struct matrix){NULL, matrix->dtype, matrix->rows, matrix->cols, matrix->cols};
    if (matrix->stride == matrix->cols)
        return bytes_to_host(device, matrix->data, matrix_bytes(matrix), &host->data);
    size_t element = dtype_size(matrix->dtype);
    return gather(device, matrix->data, (size_t)matrix->cols * element,
                  (size_t)matrix->stride * element, (size_t)matrix->rows, &host->data);
}
