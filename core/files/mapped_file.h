/* A file read through a mapping, so that only the pages in use take memory. */
#pragma once

#include <stddef.h>

#include <fp8scope/status.h>

/* All zeros is an empty file. */
struct mapped_file {
    const char *bytes;
    size_t size;
};

/* Takes a regular file only, which must not shrink while it is mapped. */
f8s_status mapped_file_open(struct mapped_file *file, const char *path);
void mapped_file_close(struct mapped_file *file);

/* Gives back the memory of the pages read so far. They can still be read again. */
void mapped_file_evict(const struct mapped_file *file);
