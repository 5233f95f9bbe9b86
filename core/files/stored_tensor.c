/* The types and shapes of safetensors, which the reader and the writer share. */
#include "core/files/safetensors.h"

static const struct {
    const char *name;
    int bits;
} types[] = {
    [STORED_F32] = {"F32", 32},
    [STORED_BF16] = {"BF16", 16},
    [STORED_F16] = {"F16", 16},
    [STORED_F64] = {"F64", 64},
    [STORED_C64] = {"C64", 64},
    [STORED_F8_E4M3] = {"F8_E4M3", 8},
    [STORED_F8_E5M2] = {"F8_E5M2", 8},
    [STORED_F8_E4M3FNUZ] = {"F8_E4M3FNUZ", 8},
    [STORED_F8_E5M2FNUZ] = {"F8_E5M2FNUZ", 8},
    [STORED_F8_E8M0] = {"F8_E8M0", 8},
    [STORED_F6_E2M3] = {"F6_E2M3", 6},
    [STORED_F6_E3M2] = {"F6_E3M2", 6},
    [STORED_F4] = {"F4", 4},
    [STORED_BOOL] = {"BOOL", 8},
    [STORED_U8] = {"U8", 8},
    [STORED_I8] = {"I8", 8},
    [STORED_U16] = {"U16", 16},
    [STORED_I16] = {"I16", 16},
    [STORED_U32] = {"U32", 32},
    [STORED_I32] = {"I32", 32},
    [STORED_U64] = {"U64", 64},
    [STORED_I64] = {"I64", 64},
};

const char *stored_type_name(enum stored_type type) {
    return types[type].name;
}

int stored_type_bits(enum stored_type type) {
    return types[type].bits;
}

int64_t stored_rows(const struct stored_tensor *tensor) {
    int64_t rows = 1;
    for (int i = 0; i + 1 < tensor->rank; i++)
        rows *= tensor->shape[i];
    return rows;
}

int64_t stored_cols(const struct stored_tensor *tensor) {
    return tensor->rank > 0 ? tensor->shape[tensor->rank - 1] : 1;
}

static int64_t stored_bits(const struct stored_tensor *tensor) {
    return stored_rows(tensor) * stored_cols(tensor) * stored_type_bits(tensor->type);
}

size_t stored_size(const struct stored_tensor *tensor) {
    return (size_t)stored_bits(tensor) / 8;
}

bool stored_shape_is_valid(const struct stored_tensor *tensor) {
    if (tensor->rank < 0 || tensor->rank > STORED_MAX_RANK)
        return false;
    /* A side of 0 must not excuse the others, whose product is taken without it. */
    int64_t room = INT64_MAX / 64;
    for (int i = 0; i < tensor->rank; i++) {
        int64_t side = tensor->shape[i];
        if (side < 0 || side > room)
            return false;
        room /= side > 0 ? side : 1;
    }
    return stored_bits(tensor) % 8 == 0;
}
