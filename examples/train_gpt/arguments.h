/* The command line. */
#pragma once

#include "trainer.h"

struct arguments {
    const char *recipe;
    int64_t steps;
    struct trainer_options trainer;
};

/* Exits after --help or a mistake. */
struct arguments arguments_parse(int argc, char **argv);
