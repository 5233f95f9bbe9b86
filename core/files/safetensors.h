/* Reading safetensors files: eight bytes of length, a JSON header, and the tensors' bytes.
 * safetensors_writer.h writes them. Every message names the file. */
#pragma once

#include <stdbool.h>

#include <fp8scope/status.h>

#include "kernels/matrix.h"

/* The first three have the values of f8s_dtype. */
enum stored_type {
    STORED_F32,
    STORED_BF16,
    STORED_F16,
    STORED_F64,
    STORED_C64,
    STORED_F8_E4M3,
    STORED_F8_E5M2,
    STORED_F8_E4M3FNUZ,
    STORED_F8_E5M2FNUZ,
    STORED_F8_E8M0,
    STORED_F6_E2M3,
    STORED_F6_E3M2,
    STORED_F4,
    STORED_BOOL,
    STORED_U8,
    STORED_I8,
    STORED_U16,
    STORED_I16,
    STORED_U32,
    STORED_I32,
    STORED_U64,
    STORED_I64
};

const char *stored_type_name(enum stored_type type);
int stored_type_bits(enum stored_type type);

static inline bool stored_type_is_dense(enum stored_type type) {
    return type <= STORED_F16;
}

enum { STORED_MAX_RANK = 16 };

struct stored_tensor {
    const char *name;
    enum stored_type type;
    int rank;
    int64_t shape[STORED_MAX_RANK];
    const void *data; /* the format does not promise to align it: see safetensors_aligned() */
};

/* The last side is the columns, and the others are flattened into rows. */
int64_t stored_rows(const struct stored_tensor *tensor);
int64_t stored_cols(const struct stored_tensor *tensor);
size_t stored_size(const struct stored_tensor *tensor); /* in bytes */

/* Whether the shape is one that the three calls above can count, in whole bytes. */
bool stored_shape_is_valid(const struct stored_tensor *tensor);

struct safetensors;

/* Maps a file and checks all of its header, within the limits of json.h: the tensors have the sizes
 * of their shapes and fill the file exactly. Fails with F8S_ERROR_IO or F8S_ERROR_FORMAT.
 * Whatever the calls below give is read-only, and lasts until the file is closed. */
f8s_status safetensors_open(const char *path, struct safetensors **file);
void safetensors_close(struct safetensors *file); /* NULL is allowed */

const char *safetensors_path(const struct safetensors *file);

/* In the order of their names; NULL after the last. */
const struct stored_tensor *safetensors_at(const struct safetensors *file, size_t index);
const struct stored_tensor *safetensors_find(const struct safetensors *file, const char *name);

/* The value of a key, or NULL. */
const char *safetensors_metadata(const struct safetensors *file, const char *key);
/* The key after `key`, or with NULL the first; NULL after the last. */
const char *safetensors_next_key(const struct safetensors *file, const char *key);

/* The tensor's bytes, aligned to its type: in the mapping if they are, and otherwise a copy. */
f8s_status safetensors_aligned(struct safetensors *file, const struct stored_tensor *tensor,
                               const void **data);

/* The F32, BF16 or F16 tensor of that name, aligned. Any other, or none, is an error. */
f8s_status safetensors_matrix(struct safetensors *file, const char *name, struct matrix *matrix);

/* Gives back the memory that reading has taken. It ends the life of what the last two calls gave.
 */
void safetensors_evict(struct safetensors *file);
