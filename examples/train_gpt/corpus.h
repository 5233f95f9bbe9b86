/* The text to learn. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct corpus {
    uint8_t *bytes;
    size_t size;
};

/* Reads a file or a pipe. With no path, takes corpus.txt, which the build puts in the program. */
struct corpus corpus_load(const char *path);
void corpus_free(struct corpus *corpus);
