#include "team.h"

#include <stdlib.h>

#include "support.h"

#ifdef WITH_MPI
#include <fp8scope/mpi.h>
#endif

/* Starting MPI takes a while, and outside a launcher it starts a daemon. */
static int was_launched(void) {
    return getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMI_SIZE");
}

#ifdef WITH_MPI
struct team team_join(void) {
    static f8s_ranks world;
    struct team team = {.size = 1};
    if (!was_launched())
        return team;
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &team.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &team.size);
    world = f8s_ranks_mpi(MPI_COMM_WORLD);
    team.ranks = &world;
    return team;
}

void team_leave(struct team team) {
    if (team.ranks)
        MPI_Finalize();
}
#else
struct team team_join(void) {
    if (was_launched())
        die("this build has no MPI, so its ranks cannot train together");
    return (struct team){.size = 1};
}

void team_leave(struct team team) {
    (void)team;
}
#endif
