/* Memory for many small things that end together. */
#pragma once

#include <stddef.h>

/* An arena of all zeros is empty. */
struct arena {
    struct arena_block *newest;
};

/* These give NULL, and set the error message, when memory runs out. */
void *arena_zeroed(struct arena *arena, size_t count, size_t item_size);
void *arena_copy(struct arena *arena, const void *bytes, size_t size);
char *arena_text(struct arena *arena, const char *text);

void arena_release(struct arena *arena);
