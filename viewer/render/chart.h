/* Values against steps, drawn in characters. Each column keeps the least and the greatest value of
 * its steps, so a spike of one step shows in a run of any length, and memory is fixed. */
#pragma once

#include <stdbool.h>

#include "viewer/command.h"

enum { CHART_MAX_LINES = 8 };

struct chart_options {
    struct step_range steps; /* points outside are ignored */
    int width, height;       /* the whole chart's columns, and the rows of its plot */
    bool is_logarithmic;
};

struct chart;

f8s_status chart_create(const struct chart_options *options, struct chart **result);
void chart_destroy(struct chart *chart);

/* Starts a line, to which the points that follow belong. Fails beyond CHART_MAX_LINES. */
f8s_status chart_add_line(struct chart *chart, const char *label);
void chart_add_point(struct chart *chart, int64_t step, double value);

int chart_line_count(const struct chart *chart);
bool chart_has_points(const struct chart *chart);

/* Prints the plot, with `!` under the steps that were NaN or Inf. */
void chart_print(const struct chart *chart);

/* Prints a table of each line's mark, label, and first, last, least and greatest values. */
f8s_status chart_print_legend(const struct chart *chart);
