#include "tests/ranks/mpirun.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <fp8scope/mpi.h>

struct outcome run_on_ranks(int count, const char *const *program) {
    char count_text[16];
    snprintf(count_text, sizeof count_text, "%d", count);
    const char *command[32] = {
        MPIEXEC, "--oversubscribe",    "--mca", "pml", "ob1",     "--mca", "btl", "self,vader",
        "--mca", "oob_tcp_if_include", "lo",    "-n",  count_text};
    size_t length = 0;
    while (command[length])
        length++;
    if (geteuid() == 0)
        command[length++] = "--allow-run-as-root";
    while (*program && length + 1 < sizeof command / sizeof *command)
        command[length++] = *program++;
    setenv("OMP_NUM_THREADS", "1", 1);
    setenv("LSAN_OPTIONS", "detect_leaks=0", 0); /* Open MPI keeps much of what it allocates */
    return run_program(command);
}

static char own_path[PATH_MAX];

static void relaunch(int count) {
    struct outcome outcome = run_on_ranks(count, (const char *const[]){own_path, NULL});
    fputs(outcome.out, stdout);
    fputs(outcome.err, stderr);
    assert_int_equal(outcome.status, 0);
}

static void on_2_ranks(void **state) {
    (void)state;
    relaunch(2);
}

static void on_4_ranks(void **state) {
    (void)state;
    relaunch(4);
}

void team_join(void) {
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &team.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &team.size);
    team.ranks = f8s_ranks_mpi(MPI_COMM_WORLD);
    unsetenv("OMPI_COMM_WORLD_RANK"); /* a context without `ranks` stands for a job of one */
    unsetenv("PMI_RANK");
    setenv("CMOCKA_TEST_ABORT", "1", 1);
}

int team_main(const char *program, const struct CMUnitTest *tests, size_t count) {
    if (!getenv("OMPI_COMM_WORLD_RANK")) {
        const struct CMUnitTest launches[] = {sandboxed_test(on_2_ranks),
                                              sandboxed_test(on_4_ranks)};
        return realpath(program, own_path) ? cmocka_run_group_tests(launches, NULL, NULL) : 1;
    }
    team_join();
    if (team.rank > 0 && !freopen("/dev/null", "w", stdout))
        return 1;
    int failures = _cmocka_run_group_tests("team", tests, count, NULL, NULL);
    MPI_Finalize();
    return failures;
}

void team_wait(void) {
    MPI_Barrier(MPI_COMM_WORLD);
}

int team_enter(void **state) {
    char folder[PATH_MAX];
    if (team.rank == 0 && (sandbox_enter(state) != 0 || !getcwd(folder, sizeof folder)))
        return -1;
    MPI_Bcast(folder, sizeof folder, MPI_CHAR, 0, MPI_COMM_WORLD);
    return chdir(folder);
}

int team_leave(void **state) {
    team_wait();
    return team.rank == 0 ? sandbox_leave(state) : 0;
}

f8s_ranks team_pairs(void) {
    MPI_Comm pair;
    MPI_Comm_split(MPI_COMM_WORLD, team.rank / 2, team.rank, &pair);
    return f8s_ranks_mpi(pair);
}
