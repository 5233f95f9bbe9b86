/* What a launcher such as torchrun, mpirun or srun has told this process about its job. */
#pragma once

struct launch {
    int rank;       /* or STORE_WHOLE_JOB, for a process that is alone */
    int rank_count; /* 0 if the launcher does not say */
};

struct launch launch_find(void);
