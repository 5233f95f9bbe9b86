/* A command's help, written from its table. */
#pragma once

#include "viewer/command.h"

/* The short form has the usage, the flags and the example; the long one adds the description. */
void help_print(const struct command *command, bool is_long);
