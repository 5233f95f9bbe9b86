#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tests/bench/report.h"
#include "tests/support/samples.h"

enum { FEWEST_SAMPLES = 5, MOST_SAMPLES = 501, NAME_SIZE = 160, ALIGNMENT = 256 };
static const double shortest_sample = 1e-3; /* seconds, far above the clock's resolution */

const char *bench_device(const struct bench *bench) {
    return bench->device;
}

double bench_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static _Noreturn void give_up(const char *reason) {
    fprintf(stderr, "fp8scope_bench: %s\n", reason);
    exit(2);
}

void bench_check(f8s_status status) {
    if (status != F8S_OK)
        give_up(f8s_last_error());
}

void *bench_allocate(size_t size) {
    void *memory = aligned_alloc(ALIGNMENT, (size / ALIGNMENT + 1) * ALIGNMENT);
    if (!memory)
        give_up("out of memory");
    return memset(memory, 0, size);
}

/* Drawing is slow, so a prime number of values is repeated. */
float *bench_gaussian(size_t count) {
    enum { PERIOD = 262147 };
    float *values = bench_allocate(count * sizeof *values);
    uint64_t seed = count;
    fill_gaussian(&seed, values, count < PERIOD ? count : PERIOD);
    for (size_t i = PERIOD; i < count; i++)
        values[i] = values[i - PERIOD];
    return values;
}

bool bench_wants(const struct bench *bench, const char *name) {
    char full[NAME_SIZE];
    snprintf(full, sizeof full, "%s/%s", bench->topic, name);
    bool wanted = bench->filter_count == 0;
    for (int i = 0; i < bench->filter_count; i++)
        wanted |= strstr(full, bench->filters[i]) != NULL;
    if (wanted && bench->only_lists)
        puts(full);
    return wanted && !bench->only_lists;
}

struct cell {
    char text[32];
};

static struct cell with_prefix(double value, const char *unit) {
    static const char *const prefixes[] = {"n", "u", "m", "", "k", "M", "G"};
    int power = value > 0 ? (int)fmin(fmax(floor(log10(value) / 3), -3), 3) : 0;
    struct cell cell;
    snprintf(cell.text, sizeof cell.text, "%.4g %s%s", value / pow(1000, power),
             prefixes[power + 3], unit);
    return cell;
}

static struct cell as_factor(double value) {
    struct cell cell = {"-"};
    if (value > 0)
        snprintf(cell.text, sizeof cell.text, value < 0.1 ? "%.2gx" : "%.3fx", value);
    return cell;
}

static void report(struct bench *bench, const struct figure *figure, double work, double base,
                   double ratio, const char *unit) {
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%s/%s", bench->topic, figure->name);
    bool has_target = figure->target > 0;
    bool missed = has_target && !(ratio <= figure->target);
    bench->missed |= missed;
    json_array_append_new(bench->figures,
                          json_pack("{ss ss ss so? so? so? so? so?}", "name", name, "baseline",
                                    figure->baseline, "unit", unit, "median", json_real(work),
                                    "baseline_median", json_real(base), "ratio", json_real(ratio),
                                    "target", has_target ? json_real(figure->target) : NULL, "met",
                                    has_target ? json_boolean(!missed) : NULL));
    if (bench->as_json)
        return;
    const char *verdict = missed ? "MISSED" : has_target ? "met" : "";
    printf(TABLE_ROW, name, with_prefix(work, unit).text, with_prefix(base, unit).text,
           as_factor(ratio).text, as_factor(figure->target).text, verdict, figure->baseline);
    fflush(stdout);
}

void bench_report(struct bench *bench, const struct figure *figure, double work, double base,
                  const char *unit) {
    if (bench_wants(bench, figure->name))
        report(bench, figure, work, base, work / base, unit);
}

static double time_work(bench_finish finish, struct work work, long repeats) {
    double start = bench_now();
    for (long i = 0; i < repeats; i++)
        work.run(work.state);
    if (finish)
        finish(work.state);
    return (bench_now() - start) / (double)repeats;
}

/* Warms the work up, and gives the repeats that make a sample of it long enough. */
static long calibrate(bench_finish finish, struct work work) {
    double shortest = finish ? 10 * shortest_sample : shortest_sample; /* hides the wait */
    if (time_work(finish, work, 1) > 100 * shortest_sample)
        return 1;
    long repeats = 1;
    while (time_work(finish, work, repeats) * (double)repeats < shortest)
        repeats *= 2;
    return repeats;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

double bench_time_queued(struct bench *bench, const struct figure *figure, bench_finish finish) {
    if (!bench_wants(bench, figure->name))
        return 0;
    long work_repeats = calibrate(finish, figure->work);
    long base_repeats = calibrate(finish, figure->base);
    double work[MOST_SAMPLES];
    double base[MOST_SAMPLES];
    double ratios[MOST_SAMPLES];
    double end = figure->samples ? 0 : bench_now() + bench->seconds;
    int fewest = figure->samples ? figure->samples : FEWEST_SAMPLES;
    int count = 0;
    for (; count < MOST_SAMPLES && (count < fewest || bench_now() < end); count++) {
        base[count] = time_work(finish, figure->base, base_repeats);
        work[count] = time_work(finish, figure->work, work_repeats);
        ratios[count] = work[count] / base[count];
    }
    report(bench, figure, median(work, count), median(base, count), median(ratios, count), "s");
    return median(work, count);
}

void bench_time(struct bench *bench, const struct figure *figure) {
    bench_time_queued(bench, figure, NULL);
}
