/* Running the user's command, with no shell between. */
#pragma once

#include <stdbool.h>

#include <fp8scope/status.h>

struct process {
    char *const *arguments;
    const char *log; /* takes its stdout and stderr; its stdin is empty */
    double timeout;  /* in seconds; 0 for none */
};

/* How it ended: an exit status, a negated signal, or this. */
enum { PROCESS_TIMED_OUT = 256 };

/* Waits for the command. A signal that asks this program to stop ends the command and all that it
 * started, and makes the call fail. */
f8s_status process_run(const struct process *process, int *ending);
