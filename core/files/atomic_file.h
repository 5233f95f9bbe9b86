/* Replacing a file whole or not at all: the bytes go to a temporary file beside it, which is synced
 * and then renamed. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <fp8scope/status.h>

/* All zeros is a file that is not open. */
struct atomic_file {
    char *path; /* with any symbolic link resolved, so that the link survives */
    char *temporary;
    int descriptor;
};

/* Refuses to replace anything but a regular file, whose permissions the new one takes. */
f8s_status atomic_file_open(struct atomic_file *file, const char *path);
f8s_status atomic_file_write(const struct atomic_file *file, uint64_t offset, const void *bytes,
                             size_t size);

/* Puts the new file in place, and closes it whether or not that works. */
f8s_status atomic_file_commit(struct atomic_file *file);

/* Closes the file, if it is open, and leaves the path as it was. */
void atomic_file_discard(struct atomic_file *file);

/* Fails if writing `output` would replace the file `input`, under whatever name. */
f8s_status atomic_file_spare(const char *input, const char *output);
