/* What main.c and bench.c share. */
#pragma once

#include <jansson.h>

#include "tests/bench/bench.h"

#define TABLE_ROW "%-52s %10s %10s %7s %7s %-6s %s\n"

struct bench {
    const char *device, *topic;
    char **filters;
    int filter_count;
    double seconds; /* for each figure */
    bool as_json, only_lists, missed;
    json_t *figures;
};
