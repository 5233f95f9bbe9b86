/* A progress line on stderr. It appears only on a terminal, and only once the work has taken long
 * enough to need one. */
#pragma once

#include <stdbool.h>

struct progress {
    const char *verb;
    double total; /* 0 if unknown */
    double started, drawn;
    bool is_enabled;
};

struct progress progress_start(const char *verb, double total);

/* Cheap enough to call for every item. `detail` is users' text, or NULL. */
void progress_update(struct progress *progress, double done, const char *detail);

/* Erases the line. Call it before other output too: the next update draws it again. */
void progress_end(struct progress *progress);
