/* Running tests as real processes, on shared memory and loopback only. */
#pragma once

#include "tests/ranks/team.h"
#include "tests/support/sandbox.h"

/* Runs `program` and its arguments, which end in NULL, on `count` ranks. */
struct outcome run_on_ranks(int count, const char *const *program);

/* Starts MPI and fills in `team`, in a process that mpirun started. */
void team_join(void);

/* For main(). Outside mpirun it starts the program under it, with 2 ranks and with 4. Inside, it
 * joins the team and runs the tests. A failure on any rank ends them all. */
#define run_team_tests(program, tests) team_main(program, tests, sizeof(tests) / sizeof *(tests))
int team_main(const char *program, const struct CMUnitTest *tests, size_t count);

/* Each test has a folder that all ranks share. */
int team_enter(void **state);
int team_leave(void **state);
#define team_test(test) cmocka_unit_test_setup_teardown(test, team_enter, team_leave)

void team_wait(void);

/* The team cut into groups of two neighbours. */
f8s_ranks team_pairs(void);
