/* fp8scope's own kinds of safetensors file. The metadata key `fp8scope.NAME` holds the version. */
#pragma once

#include "core/files/safetensors_writer.h"

struct file_format {
    const char *name; /* as "checkpoint" */
    int version;      /* the one written, and the newest read */
};

f8s_status file_format_mark(const struct file_format *format, struct safetensors_writer *writer);
bool file_format_is_marked(const struct file_format *format, const struct safetensors *file);

/* Refuses, with F8S_ERROR_FORMAT, a file of another kind or of a newer version. */
f8s_status file_format_check(const struct file_format *format, const struct safetensors *file);
