#include "corpus.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

static const uint8_t default_text[] = {
#include "corpus.inc"
};

static struct corpus read_all(FILE *file) {
    struct corpus corpus = {0};
    for (size_t capacity = 1 << 16;; capacity *= 2) {
        uint8_t *larger = realloc(corpus.bytes, capacity);
        if (!larger)
            die("out of memory");
        corpus.bytes = larger;
        corpus.size += fread(corpus.bytes + corpus.size, 1, capacity - corpus.size, file);
        if (corpus.size < capacity)
            return corpus;
    }
}

struct corpus corpus_load(const char *path) {
    if (!path) {
        uint8_t *copy = allocate(sizeof default_text, 1);
        memcpy(copy, default_text, sizeof default_text);
        return (struct corpus){copy, sizeof default_text};
    }
    FILE *file = fopen(path, "rb");
    if (!file)
        die("cannot open %s: %s", path, strerror(errno));
    struct corpus corpus = read_all(file);
    int error = ferror(file) ? errno : 0;
    fclose(file);
    if (error) {
        corpus_free(&corpus);
        die("cannot read %s: %s", path, strerror(error));
    }
    return corpus;
}

void corpus_free(struct corpus *corpus) {
    free(corpus->bytes);
}
