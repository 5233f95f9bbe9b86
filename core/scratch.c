#include "core/scratch.h"

#include <stdlib.h>

enum { SMALLEST_CHUNK = 1 << 20 };

/* Each chunk is at least half of all before it, so that slowly growing shapes add few. */
static f8s_status add_chunk(struct scratch *scratch, size_t size) {
    size_t total = 0;
    for (size_t i = 0; i < scratch->chunks.count; i++)
        total += scratch->chunks.items[i].capacity;
    size_t floor = total / 2 > SMALLEST_CHUNK ? total / 2 : SMALLEST_CHUNK;
    struct buffer chunk = {0};
    TRY(ARRAY_RESERVE(&scratch->chunks, 1));
    TRY(buffer_reserve(scratch->device, &chunk, size > floor ? size : floor));
    scratch->chunks.items[scratch->chunks.count++] = chunk;
    return F8S_OK;
}

f8s_status scratch_take(struct scratch *scratch, size_t size, void **memory) {
    size = (size_t)round_up(max_i64((int64_t)size, 1), COPY_ALIGNMENT);
    struct scratch_mark top = scratch->top;
    while (top.chunk < scratch->chunks.count &&
           scratch->chunks.items[top.chunk].capacity - top.used < size)
        top = (struct scratch_mark){.chunk = top.chunk + 1};
    if (top.chunk == scratch->chunks.count)
        TRY(add_chunk(scratch, size));
    *memory = (char *)scratch->chunks.items[top.chunk].memory + top.used;
    scratch->top = (struct scratch_mark){top.chunk, top.used + size};
    return F8S_OK;
}

f8s_status scratch_matrix(struct scratch *scratch, f8s_dtype dtype, int64_t rows, int64_t cols,
                          struct matrix *matrix) {
    *matrix = (struct matrix){.dtype = dtype, .rows = rows, .cols = cols, .stride = cols};
    return scratch_take(scratch, (size_t)(rows * cols) * dtype_size(dtype), &matrix->data);
}

f8s_status scratch_place(struct scratch *scratch, struct copy *copy) {
    void *memory;
    TRY(scratch_take(scratch, copy_size(copy), &memory));
    copy_place(copy, memory);
    return F8S_OK;
}

void scratch_release(struct scratch *scratch) {
    for (size_t i = 0; i < scratch->chunks.count; i++)
        buffer_release(scratch->device, &scratch->chunks.items[i]);
    free(scratch->chunks.items);
    *scratch = (struct scratch){.device = scratch->device};
}
