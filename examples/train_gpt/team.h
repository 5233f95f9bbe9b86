/* The processes that train together. Without mpirun, or built without MPI, there is one. */
#pragma once

#include <fp8scope/fp8scope.h>

struct team {
    const f8s_ranks *ranks; /* NULL for a process on its own */
    int rank, size;
};

struct team team_join(void);
void team_leave(struct team team);
