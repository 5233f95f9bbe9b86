/* Trains a byte-level GPT. The FP8SCOPE_* variables watch or change a run with no help from here.
 * Under mpirun, the ranks share each batch and keep one log.
 *
 * Progress goes to stderr. The one line on stdout is the same for the same arguments. */
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>

#include <omp.h>
#include <unistd.h>

#include "arguments.h"
#include "support.h"

/* A terminal gets one line that keeps changing; a log file gets ten. */
static void show_progress(const struct arguments *arguments, int64_t done, double loss,
                          double seconds) {
    bool terminal = isatty(STDERR_FILENO), last = done == arguments->steps;
    if (!terminal && done * 10 / arguments->steps == (done - 1) * 10 / arguments->steps)
        return;
    fprintf(stderr, "%s%-8s step %4" PRId64 "/%" PRId64 "  loss %7.4f  %6.1f ms/step%s",
            terminal ? "\r" : "", arguments->recipe, done, arguments->steps, loss,
            1000 * seconds / (double)done, terminal && !last ? "" : "\n");
}

static void train(struct trainer *trainer, const struct arguments *arguments) {
    bool speaks = arguments->trainer.team.rank == 0;
    int64_t last_tenth = (arguments->steps + 9) / 10;
    double start = omp_get_wtime(), final_loss = 0;
    for (int64_t done = 1; done <= arguments->steps; done++) {
        double loss = trainer_differentiate(trainer);
        trainer_update(trainer, loss);
        if (speaks)
            show_progress(arguments, done, loss, omp_get_wtime() - start);
        if (done > arguments->steps - last_tenth)
            final_loss += loss / (double)last_tenth;
    }
    if (speaks)
        printf("final loss %.6f (the mean over the last tenth of the steps)\n", final_loss);
}

int main(int argc, char **argv) {
    struct arguments arguments = arguments_parse(argc, argv);
    struct team team = arguments.trainer.team = team_join();
    f8s_options options = {.size = sizeof options,
                           .recipe = arguments.recipe,
                           .seed = arguments.trainer.seed,
                           .ranks = team.ranks};
    f8s_context *context;
    must(f8s_open(&options, &context));

    struct trainer trainer;
    trainer_create(&trainer, context, arguments.trainer);
    train(&trainer, &arguments);
    trainer_destroy(&trainer);
    must(f8s_close(context));
    team_leave(team);
    return 0;
}
