/* The number by which a trial is judged. */
#pragma once

#include <stdbool.h>

#include <fp8scope/status.h>

struct metric {
    const char *scalar;                /* or NULL, and then */
    struct pcre2_real_code_8 *pattern; /* finds it in the command's output */
};

/* One of `scalar` and `pattern` is NULL. */
f8s_status metric_create(struct metric *metric, const char *scalar, const char *pattern);
void metric_destroy(struct metric *metric);

/* The scalar's mean over the last tenth of its steps, or the pattern's last match. Fails with
 * F8S_ERROR_ARGUMENT if there is none. */
f8s_status metric_read(const struct metric *metric, const char *database, const char *log,
                       double *value);
