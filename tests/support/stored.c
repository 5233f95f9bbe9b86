#include "tests/support/stored.h"

#include <stdio.h>

#include "core/files/safetensors_writer.h"
#include "tests/support/check.h"

void write_tensor_list(const char *path, const char *const *metadata,
                       const struct stored_tensor *tensors) {
    struct safetensors_writer *writer;
    assert_ok(safetensors_create(path, &writer));
    for (; metadata && *metadata; metadata += 2)
        assert_ok(safetensors_set_metadata(writer, metadata[0], metadata[1]));
    for (; tensors->name; tensors++)
        assert_ok(safetensors_add(writer, tensors));
    assert_ok(safetensors_finish(writer, F8S_OK));
}

struct safetensors *open_tensors(const char *path) {
    struct safetensors *file;
    assert_ok(safetensors_open(path, &file));
    return file;
}

const void *tensor_data(struct safetensors *file, const char *name, const char *form) {
    const struct stored_tensor *tensor = safetensors_find(file, name);
    if (!tensor)
        fail_msg("%s has no tensor '%s'", safetensors_path(file), name);
    char actual[512];
    char *end = actual + sprintf(actual, "%s[", stored_type_name(tensor->type));
    for (int i = 0; i < tensor->rank; i++)
        end += sprintf(end, "%s%lld", i > 0 ? "," : "", (long long)tensor->shape[i]);
    sprintf(end, "]");
    assert_string_equal(actual, form);
    const void *data;
    assert_ok(safetensors_aligned(file, tensor, &data));
    return data;
}
