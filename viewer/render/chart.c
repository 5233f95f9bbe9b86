#include "viewer/render/chart.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "viewer/render/axis.h"

enum { LABEL_WIDTH = 10, MARGIN = LABEL_WIDTH + 2, MIN_COLUMNS = 16 };
enum { MIN_HEIGHT = 3, MAX_HEIGHT = 200, LABEL_EVERY = 4 };

/* Marks tell the lines apart without colour. */
static const char marks[CHART_MAX_LINES] = {'*', 'o', 'x', '=', '%', '&', '~', '^'};
static const enum style styles[CHART_MAX_LINES] = {STYLE_CYAN,    STYLE_YELLOW, STYLE_GREEN,
                                                   STYLE_MAGENTA, STYLE_BLUE,   STYLE_RED,
                                                   STYLE_PLAIN,   STYLE_DIM};
static const char SHARED_MARK = '#';

/* Heights are values, or their logarithms. */
struct bucket {
    bool has_height, has_non_finite;
    double low, high, first, last;
};

struct line {
    char *label;
    int64_t point_count, first_non_finite;
    double first, last, least, greatest;
    struct bucket buckets[AXIS_MAX_COLUMNS];
};

struct chart {
    struct chart_options options;
    int column_count, line_count;
    double bottom, top;
    int64_t off_scale_count;
    struct line lines[CHART_MAX_LINES];
};

static int clamp(int value, int low, int high) {
    return value < low ? low : value > high ? high : value;
}

f8s_status chart_create(const struct chart_options *options, struct chart **result) {
    struct chart *chart = *result = calloc(1, sizeof *chart);
    if (!chart)
        return FAIL_MEMORY();
    chart->options = *options;
    chart->options.height = clamp(options->height, MIN_HEIGHT, MAX_HEIGHT);
    chart->column_count = clamp(options->width - MARGIN, MIN_COLUMNS, AXIS_MAX_COLUMNS);
    chart->bottom = INFINITY;
    chart->top = -INFINITY;
    return F8S_OK;
}

void chart_destroy(struct chart *chart) {
    for (int i = 0; chart && i < chart->line_count; i++)
        free(chart->lines[i].label);
    free(chart);
}

f8s_status chart_add_line(struct chart *chart, const char *label) {
    if (chart->line_count == CHART_MAX_LINES)
        return FAIL(F8S_ERROR_ARGUMENT, "a chart holds at most %d lines", CHART_MAX_LINES);
    struct line *line = &chart->lines[chart->line_count];
    line->label = strdup(label);
    if (!line->label)
        return FAIL_MEMORY();
    line->first_non_finite = -1;
    line->first = line->last = line->least = line->greatest = NAN;
    chart->line_count++;
    return F8S_OK;
}

static struct axis axis_of(const struct chart *chart) {
    return (struct axis){chart->options.steps, chart->column_count};
}

static void add_height(struct chart *chart, struct bucket *bucket, double height) {
    if (!bucket->has_height)
        bucket->low = bucket->high = bucket->first = height;
    bucket->has_height = true;
    bucket->low = fmin(bucket->low, height);
    bucket->high = fmax(bucket->high, height);
    bucket->last = height;
    chart->bottom = fmin(chart->bottom, height);
    chart->top = fmax(chart->top, height);
}

void chart_add_point(struct chart *chart, int64_t step, double value) {
    if (step < chart->options.steps.first || step > chart->options.steps.last)
        return;
    struct line *line = &chart->lines[chart->line_count - 1];
    struct bucket *bucket = &line->buckets[axis_column(axis_of(chart), step)];
    if (line->point_count++ == 0)
        line->first = value;
    line->last = value;
    if (!isfinite(value)) {
        bucket->has_non_finite = true;
        if (line->first_non_finite < 0)
            line->first_non_finite = step;
        return;
    }
    line->least = fmin(line->least, value);
    line->greatest = fmax(line->greatest, value);
    if (chart->options.is_logarithmic && value <= 0)
        chart->off_scale_count++;
    else
        add_height(chart, bucket, chart->options.is_logarithmic ? log2(value) : value);
}

int chart_line_count(const struct chart *chart) {
    return chart->line_count;
}

bool chart_has_points(const struct chart *chart) {
    for (int i = 0; i < chart->line_count; i++)
        if (chart->lines[i].point_count > 0)
            return true;
    return false;
}

/* A flat chart needs one row, and one with nothing finite none. */
static int row_count(const struct chart *chart) {
    return chart->top > chart->bottom ? chart->options.height : chart->top == chart->bottom;
}

/* Rows count from the bottom. Halving keeps the differences finite. */
static int row_of(const struct chart *chart, double height) {
    double span = chart->top / 2 - chart->bottom / 2;
    return span > 0 ? (int)lround((height / 2 - chart->bottom / 2) / span * (row_count(chart) - 1))
                    : 0;
}

static double between(double from, double to, double share) {
    return from * (1 - share) + to * share;
}

/* A column's bucket. An empty one is bridged, unless a NaN lies in the gap. */
static struct bucket bucket_at(const struct chart *chart, const struct line *line, int column) {
    const struct bucket *buckets = line->buckets;
    int left = column, right = column;
    while (left > 0 && !buckets[left].has_height && !buckets[left].has_non_finite)
        left--;
    while (right < chart->column_count - 1 && !buckets[right].has_height &&
           !buckets[right].has_non_finite)
        right++;
    if (left == right || !buckets[left].has_height || !buckets[right].has_height)
        return buckets[column];
    double share = (double)(column - left) / (right - left);
    double height = between(buckets[left].last, buckets[right].first, share);
    return (struct bucket){true, false, height, height, height, height};
}

/* A line covers its bucket's range, and reaches to where it left the column before. */
static bool crosses(const struct chart *chart, const struct line *line, int row, int column) {
    struct bucket here = bucket_at(chart, line, column);
    if (!here.has_height)
        return false;
    struct bucket before = column > 0 ? bucket_at(chart, line, column - 1) : here;
    int previous = row_of(chart, before.has_height ? before.last : here.first);
    return (row >= row_of(chart, here.low) || row > previous) &&
           (row <= row_of(chart, here.high) || row < previous);
}

/* Blanks are held back, so that no line ends in spaces. */
static void print_mark(char mark, enum style style, int *blanks) {
    printf("%*s", *blanks, "");
    *blanks = 0;
    terminal_style(style);
    putchar(mark);
    terminal_style(STYLE_PLAIN);
}

/* With more digits than usual, if that is what it takes to tell the top from the bottom. */
static void print_label(const struct chart *chart, int row) {
    int last = row_count(chart) - 1;
    double height = between(chart->bottom, chart->top, last > 0 ? (double)row / last : 0);
    double value = chart->options.is_logarithmic ? exp2(height) : height;
    char text[NUMBER_TEXT_SIZE] = "";
    if (row == last || (row % LABEL_EVERY == 0 && (row == 0 || last - row > 1))) {
        bool is_narrow = last > 0 && chart->top - chart->bottom < 0.01 * fabs(chart->top);
        int length = is_narrow ? snprintf(text, sizeof text, "%.7g", value) : 0;
        if (!is_narrow || length > LABEL_WIDTH)
            number_for_people(value, UNIT_NONE, text);
    }
    printf("%*s %c", LABEL_WIDTH, text, *text ? '+' : '|');
}

static void print_row(const struct chart *chart, int row) {
    print_label(chart, row);
    for (int column = 0, blanks = 0; column < chart->column_count; column++) {
        int count = 0, found = 0;
        for (int i = 0; i < chart->line_count; i++) {
            if (crosses(chart, &chart->lines[i], row, column)) {
                count++;
                found = i;
            }
        }
        if (count == 0)
            blanks++;
        else
            print_mark(count > 1 ? SHARED_MARK : marks[found],
                       count > 1 ? STYLE_PLAIN : styles[found], &blanks);
    }
    putchar('\n');
}

static void print_non_finite(const struct chart *chart) {
    bool has_begun = false;
    for (int column = 0, blanks = 0; column < chart->column_count; column++) {
        bool is_marked = false;
        for (int i = 0; i < chart->line_count; i++)
            is_marked |= chart->lines[i].buckets[column].has_non_finite;
        if (is_marked && !has_begun)
            printf("%*s |", LABEL_WIDTH, "NaN, Inf");
        has_begun |= is_marked;
        if (is_marked)
            print_mark('!', STYLE_RED, &blanks);
        else
            blanks++;
    }
    if (has_begun)
        putchar('\n');
}

void chart_print(const struct chart *chart) {
    for (int row = row_count(chart) - 1; row >= 0; row--)
        print_row(chart, row);
    print_non_finite(chart);
    axis_print(axis_of(chart), LABEL_WIDTH);
    if (chart->off_scale_count > 0)
        printf("Values at or below zero have no place on a log scale: %" PRId64 " left out.\n",
               chart->off_scale_count);
}

f8s_status chart_print_legend(const struct chart *chart) {
    const struct column columns[] = {{.name = ""},
                                     {.name = chart->line_count > 1 ? "(# where lines meet)" : ""},
                                     {.name = "first"},
                                     {.name = "last"},
                                     {.name = "min"},
                                     {.name = "max"},
                                     {.name = "first !", .is_optional = true}};
    struct table table = table_begin(TABLE_ALIGNED, columns, COUNT_OF(columns));
    for (int i = 0; i < chart->line_count; i++) {
        const struct line *line = &chart->lines[i];
        table_style(&table, styles[i]);
        table_text(&table, (char[]){marks[i], '\0'});
        table_text(&table, line->label);
        const double values[] = {line->first, line->last, line->least, line->greatest};
        for (size_t v = 0; v < COUNT_OF(values); v++) {
            if (line->point_count > 0)
                table_number(&table, values[v]);
            else
                table_missing(&table);
        }
        table_step(&table, line->first_non_finite);
    }
    return table_end(&table);
}
