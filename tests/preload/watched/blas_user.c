/* blas_user SCENARIO: multiplies, and exits with 1 if a result is wrong. */
#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fp8scope/preload.h>

#include "tests/preload/watched/plain_blas.h"
#include "tests/preload/watched/values.h"

enum { M = 5, N = 7, K = 3, LD = 9, SIZE = LD * LD, THREADS = 4 };
enum interface { CBLAS, FORTRAN, WIDE, INTERFACE_COUNT };

static int place(bool by_rows, int row, int col) {
    return by_rows ? row * LD + col : col * LD + row;
}

/* The padding is NaN, so that reading it shows. */
static void fill(float *matrix, int seed, int rows, int cols, bool by_rows) {
    for (int i = 0; i < SIZE; i++)
        matrix[i] = NAN;
    for (int i = 0; i < rows * cols; i++)
        matrix[place(by_rows, i / cols, i % cols)] = operand_value(seed, i / cols, i % cols, true);
}

static void multiply(enum interface interface, bool by_rows, bool flips_a, bool flips_b,
                     bool expects_rounding) {
    float a[SIZE], b[SIZE], c[SIZE];
    fill(a, 0, M, K, by_rows != flips_a);
    fill(b, 1, K, N, by_rows != flips_b);
    fill(c, 2, M, N, by_rows);
    int order = by_rows ? ROW_MAJOR : COLUMN_MAJOR, of_a = PLAIN + flips_a, of_b = PLAIN + flips_b;
    feclearexcept(FE_ALL_EXCEPT);
    if (interface == CBLAS)
        cblas_sgemm(order, of_a, of_b, M, N, K, 2, a, LD, b, LD, -1, c, LD);
    else if (interface == WIDE)
        scipy_cblas_sgemm64_(order, of_a, of_b, M, N, K, 2, a, LD, b, LD, -1, c, LD);
    else
        sgemm_(flips_a ? "T" : "N", flips_b ? "T" : "N", &(int){M}, &(int){N}, &(int){K},
               &(float){2}, a, &(int){LD}, b, &(int){LD}, &(float){-1}, c, &(int){LD});
    if (fetestexcept(FE_ALL_EXCEPT)) /* these sums are exact, so a flag would be the watcher's */
        exit(1);

    for (int i = 0; i < M * N; i++) {
        float expected = -operand_value(2, i / N, i % N, true);
        for (int k = 0; k < K; k++)
            expected += 2 * operand_value(0, i / N, k, !expects_rounding) *
                        operand_value(1, k, i % N, !expects_rounding);
        if (c[place(by_rows, i / N, i % N)] != expected)
            exit(1);
    }
}

static void multiply_once(void) {
    multiply(CBLAS, true, false, true, false);
}

/* A step for each of 20 ways. */
static void every_way(bool expects_rounding) {
    for (int interface = 0; interface < INTERFACE_COUNT; interface++) {
        for (int way = 0; way < (interface == FORTRAN ? 4 : 8); way++) {
            f8s_preload_step();
            multiply(interface, way & 4, way & 2, way & 1, expects_rounding);
        }
    }
}

static void use_scopes(void) {
    for (int step = 0; step < 2; step++) {
        f8s_preload_step();
        f8s_preload_scalar("loss", 10 + step);
        for (int micro_batch = 0; micro_batch < 3; micro_batch++) {
            f8s_preload_push("block");
            multiply_once();
            f8s_preload_push("fc1");
            multiply_once();
            f8s_preload_pop();
            multiply_once();
            f8s_preload_pop();
        }
        f8s_preload_pop(); /* one too many */
        multiply_once();
        multiply_once();
    }
}

static void *work(void *name) {
    for (int i = 0; i < 50; i++) {
        f8s_preload_push(name);
        multiply_once();
        f8s_preload_pop();
    }
    return NULL;
}

/* It forks while the threads multiply, so a child may start with our lock held. */
static void use_threads_and_forks(void) {
    static char names[THREADS][2] = {"a", "b", "c", "d"};
    pthread_t threads[THREADS];
    f8s_preload_step();
    multiply_once();
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, work, names[i]);
    for (int i = 0, status; i < 3; i++) {
        if (fork() == 0) {
            multiply_once();
            f8s_preload_step();
            _exit(0);
        }
        if (wait(&status) < 0 || status != 0)
            exit(1);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

int main(int argc, char **argv) {
    const char *scenario = argc > 1 ? argv[1] : "once";
    if (strcmp(scenario, "exact") == 0 || strcmp(scenario, "rounded") == 0)
        every_way(strcmp(scenario, "rounded") == 0);
    if (strcmp(scenario, "scopes") == 0)
        use_scopes();
    if (strcmp(scenario, "threads") == 0)
        use_threads_and_forks();
    if (strcmp(scenario, "empty") == 0)
        cblas_sgemm(ROW_MAJOR, PLAIN, PLAIN, 0, 0, 0, 1, NULL, 1, NULL, 1, 0, NULL, 1);
    for (int i = 0; strcmp(scenario, "six") == 0 && i < 6; i++)
        multiply_once();
    if (strcmp(scenario, "once") == 0)
        multiply_once();
    puts("done");
    return 0;
}
