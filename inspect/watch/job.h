/* Ranks that keep one log between them.
 *
 * Each rank turns its journals into tallies and holds them. At a step that the config logs, they
 * are merged in one poll, and the first rank stores them. The others have no database, unless they
 * have to store something alone: when they flush or exit in mid-step, or have lost the other ranks.
 */
#pragma once

#include "inspect/watch/tally.h"

struct config;
struct journal;
struct watcher;

struct job {
    struct group *group;
    tally_list tallies;
    int64_t step;  /* the one under way, unless it has been renumbered */
    bool has_edit; /* some rank has seen the config change */
    char *database, *run;
    bool store_has_part; /* of `part_step`: a store keeps an unfinished step until it is finished */
    int64_t part_step;
    byte_array text; /* room to spell out a record */
};

/* Fails on every rank unless all have come this far with F8S_OK, and with the same `digest` of
 * their settings. Collective. A rank's own failure and message are passed on. */
f8s_status job_agree(struct group *group, f8s_status status, uint64_t digest);

/* The digest of a watcher's settings under `config`, which may be NULL. */
uint64_t job_digest(const struct watcher *watcher, const struct config *config);

/* These are collective, and each stands in for what a watcher on its own does with its store. */
f8s_status job_open(struct watcher *watcher, struct group *group, const char *database,
                    const char *run);
f8s_status job_end_step(struct watcher *watcher);
f8s_status job_begin_step(struct watcher *watcher);
f8s_status job_close(struct watcher *watcher);

/* Not collective. It follows journals_flush(). */
f8s_status job_flush(struct watcher *watcher);

void job_free(struct job *job);

/* job_report.c: from a journal to its tally, and from a tally to the store. */
f8s_status job_take_journal(struct watcher *watcher, const struct journal *journal, bool complete);
f8s_status job_store_tally(struct watcher *watcher, struct tally *tally);
