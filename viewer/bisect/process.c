#include "viewer/bisect/process.h"

#include <errno.h>
#include <string.h>

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include "viewer/command.h"
#include "viewer/render/progress.h"

enum { GRACE_SECONDS = 5 };

/* The command inherits the log's lock, so one that outlived a killed bisect is waited for. */
static f8s_status open_log(const char *path, int *log) {
    *log = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (*log >= 0 && flock(*log, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        notice("waiting for the earlier trial that still writes to %s", path);
        flock(*log, LOCK_EX);
    }
    if (*log < 0 || ftruncate(*log, 0) != 0)
        return FAIL(F8S_ERROR_IO, "cannot write %s: %s", path, strerror(errno));
    return F8S_OK;
}

/* In a process group of its own, so that a launcher's workers can be stopped with it. */
static f8s_status spawn(char *const *arguments, int log, const sigset_t *mask, pid_t *child) {
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    posix_spawnattr_setsigmask(&attributes, mask);
    int error = ENOMEM;
    if (posix_spawn_file_actions_adddup2(&files, log, STDOUT_FILENO) == 0 &&
        posix_spawn_file_actions_adddup2(&files, log, STDERR_FILENO) == 0 &&
        posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0) == 0)
        error = posix_spawnp(child, arguments[0], &files, &attributes, arguments, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return error ? FAIL(F8S_ERROR_IO, "cannot run %s: %s", arguments[0], strerror(error)) : F8S_OK;
}

/* Gives SIGCHLD once the child has ended, another of the blocked signals, or 0 when time is up. */
static int await(pid_t child, const sigset_t *blocked, double seconds) {
    const struct timespec tick = {.tv_nsec = 100000000};
    struct progress progress = progress_start("Running the trial", 0);
    int received = 0;
    for (double ticks = 0; !received && (seconds == 0 || ticks < 10 * seconds);) {
        progress_update(&progress, ticks / 10, NULL);
        received = sigtimedwait(blocked, NULL, &tick);
        ticks += received < 0;
        if (received < 0 || received == SIGCHLD) {
            siginfo_t info = {0};
            waitid(P_PID, (id_t)child, &info, WEXITED | WNOHANG | WNOWAIT);
            received = info.si_pid ? SIGCHLD : 0;
        }
    }
    progress_end(&progress);
    return received;
}

static f8s_status supervise(pid_t child, const sigset_t *blocked, double timeout, int *ending) {
    int received = await(child, blocked, timeout), status = 0;
    if (received != SIGCHLD) {
        kill(-child, SIGTERM);
        await(child, blocked, GRACE_SECONDS);
        kill(-child, SIGKILL);
    }
    waitpid(child, &status, 0);
    if (received != SIGCHLD && received != 0)
        return FAIL(F8S_ERROR_IO, "interrupted; run the same command again to resume");
    *ending = !received           ? PROCESS_TIMED_OUT
              : WIFEXITED(status) ? WEXITSTATUS(status)
                                  : -WTERMSIG(status);
    return F8S_OK;
}

/* A signal that is ignored, as under nohup, stays so. */
static void block_signals(sigset_t *blocked, sigset_t *before) {
    static const int requests_to_stop[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    signal(SIGCHLD, SIG_DFL);
    sigemptyset(blocked);
    sigaddset(blocked, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(requests_to_stop); i++) {
        struct sigaction action;
        if (sigaction(requests_to_stop[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(blocked, requests_to_stop[i]);
    }
    sigprocmask(SIG_BLOCK, blocked, before);
}

f8s_status process_run(const struct process *process, int *ending) {
    int log;
    f8s_status status = open_log(process->log, &log);
    if (status == F8S_OK) {
        sigset_t blocked, before;
        pid_t child;
        block_signals(&blocked, &before);
        status = spawn(process->arguments, log, &before, &child);
        if (status == F8S_OK)
            status = supervise(child, &blocked, process->timeout, ending);
        sigprocmask(SIG_SETMASK, &before, NULL);
    }
    if (log >= 0)
        close(log);
    return status;
}
