/* Safetensors files that a test makes and reads. Each call fails the test if it cannot do its work.
 */
#pragma once

#include "core/files/safetensors.h"

/* `metadata` is NULL, or keys and values in turn and then NULL. A tensor without a name is the end.
 */
void write_tensor_list(const char *path, const char *const *metadata,
                       const struct stored_tensor *tensors);
#define write_tensors(path, metadata, ...) \
    write_tensor_list(path, metadata, (const struct stored_tensor[]){__VA_ARGS__, {.name = NULL}})
#define METADATA(...) ((const char *const[]){__VA_ARGS__, NULL})

struct safetensors *open_tensors(const char *path);

/* The bytes of a tensor that must have this form, written as "F32[2,3]". */
const void *tensor_data(struct safetensors *file, const char *name, const char *form);
