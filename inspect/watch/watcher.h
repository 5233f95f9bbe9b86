/* The inspector that a config steers, from the inside.
 *
 * The config gives each layer an agenda. During a step, the debug quantizers attach the agenda's
 * gauges to the casts, which fill summaries in device memory. When the step ends, its journal takes
 * a snapshot of them, and when that has arrived it is reported: turned into statistics and stored.
 */
#pragma once

#include "core/context.h"
#include "inspect/watch/agenda.h"
#include "inspect/watch/job.h"

enum scale_health { SCALE_FOLLOWS, SCALE_FROZEN, SCALE_TOO_LARGE, SCALE_TOO_SMALL };

/* Where what this rank last showed of a tensor lies in the whole. */
struct shard_place {
    int64_t first_row, first_col;
    int shard;
    bool is_replicated; /* any other rank with this shard has the same values */
};

/* One tensor of a layer. Its quantizer wraps the layer's caster. */
struct watched_tensor {
    struct quantizer quantizer;
    struct quantizer *inner;
    bool is_attentive; /* if not, the debug quantizer only passes each request on */
    bool is_in_graph;
    bool was_accumulated; /* of a result, by its last GEMM */
    f8s_role role;
    struct watched_layer *owner;
    struct tensor_agenda *agenda;
    uint64_t journal; /* the serial of the last that lists it */
    int series;       /* the store's, or -1 before its first record */
    int scale;        /* a cell of LEDGER_SCALES */
    enum scale_health scale_health;
    struct shard_place place;
};

/* A trigger that has fired in the pass under way. */
struct anomaly {
    const struct task *task; /* NULL for none */
    f8s_role role;
    double value;
};

/* It outlives a layer that is destroyed, until all that the layer measured is stored. */
struct watched_layer {
    struct watcher *watcher;
    struct layer *layer; /* NULL once destroyed */
    char *name;
    struct agenda agenda;
    struct watched_tensor tensors[ROLE_COUNT];
    uint64_t journal; /* the serial of the last that mentions it */
    bool is_traced;
    struct anomaly anomaly;

    struct plan_sources sources;
    f8s_dtype compute; /* of its last GEMM */
    /* The plan as the store has it. */
    struct use recorded_uses[ROLE_COUNT][ORIENTATION_COUNT];
    uint64_t recorded_version;
    uint32_t recorded_results; /* a bit for each role */
    bool record_is_stale;      /* in its sources or its compute type */
};

enum ledger_kind { LEDGER_SUMMARIES, LEDGER_HISTOGRAMS, LEDGER_SCALES, LEDGER_COUNT };

/* The start of a struct delayed_state. */
struct scale_reading {
    float amax, basis, worst_amax, worst_basis;
};

struct scale_check {
    struct watched_tensor *tensor;
    struct scheme scheme;
    bool was_updated; /* in mid-step; if not, the reading's worst is of an earlier step */
};

/* One step, from its start until it is in the store. */
struct journal {
    int64_t step;
    struct notes notes;
    ARRAY(struct watched_tensor *) tensors; /* those that were measured, in the order they ran */
    ARRAY(struct scale_check) scale_checks;
    struct snapshot snapshots[LEDGER_COUNT];
};

/* How many steps the host may run ahead of the device before f8s_step waits. */
enum { JOURNAL_COUNT = 8 };

/* What a replayed CUDA graph needs, as no host code runs with it. */
struct graph_state {
    bool was_captured;
    ARRAY(struct watched_tensor *) tensors; /* that graphs measure */
    struct ledger masks;                    /* each gauge's due parts */
    ARRAY(uint32_t) host_masks;
    int first_stale_mask; /* or INT_MAX */
};

/* What spans launch on a GPU. */
struct device_trace {
    enum { DEVICE_TRACE_IDLE, DEVICE_TRACE_RECORDING, DEVICE_TRACE_REFUSED } state;
    ARRAY(const char *) layers; /* of each span since the recording began */
};

struct watcher {
    struct inspector inspector;
    f8s_context *context;
    struct store *store; /* NULL on a rank that leaves the writing to another */
    struct job *job;     /* NULL unless ranks share the log */

    struct registry *registry;
    struct config *config;
    char *config_paths;
    uint64_t config_stamp;
    bool reloads;
    bool sections_are_checked;

    ARRAY(struct watched_layer *) layers;
    bool has_destroyed_layers;
    struct named_statistic *statistics;
    const struct named_statistic *counts[3]; /* numel, nan_count and inf_count */

    struct ledger ledgers[LEDGER_COUNT];
    struct journal journals[JOURNAL_COUNT]; /* a ring, by serial */
    uint64_t oldest_journal, open_journal;
    ARRAY(struct store_value) row;
    struct graph_state graph;

    int rank; /* names the folder of this process's dumps and captures */
    int64_t capture_count, captured_bytes;
    bool dumps_have_failed;
    int64_t span_count;
    struct device_trace device_trace;

    struct watcher *next_at_exit;
    bool is_exiting;
};

static inline struct journal *open_journal(struct watcher *watcher) {
    return &watcher->journals[watcher->open_journal % JOURNAL_COUNT];
}

/* watcher.c */
/* Adds what describes the run to options that say where it goes. */
f8s_status watcher_open_store(struct watcher *watcher, struct store_options options);
/* Brings a layer's quantizers and masks in line with its agenda and the context's step. */
void watched_layer_schedule(struct watched_layer *layer);
void watcher_event(struct watcher *watcher, const char *layer, const char *tensor, const char *kind,
                   const char *message);

/* debug_quantizer.c */
f8s_status debug_quantize(struct quantizer *self, struct cast_request *request);

/* measure.c: `values` are the request's own, before its cast. */
f8s_status measure_tensor(struct watched_tensor *tensor, struct cast_request *request,
                          const struct matrix *values, bool in_graph);
/* The probe that fills one of a gauge's summaries. */
struct probe gauge_probe(const struct watcher *watcher, const struct gauge *gauge, int cell,
                         bool in_graph);

/* gemm_error.c: after the GEMM has run. */
f8s_status measure_gemm(struct watched_tensor *result, const struct layer_gemm *gemm,
                        bool in_graph);

/* journal.c */
f8s_status journal_list(struct watched_tensor *tensor);
/* Closes the open journal as that of `step`, and stores those whose snapshots have arrived. */
f8s_status journal_end_step(struct watcher *watcher, int64_t step);
/* Waits for the closed journals, and stores them. */
f8s_status journals_drain(struct watcher *watcher);
/* That, and then the open one as a partial step. */
f8s_status journals_flush(struct watcher *watcher);
void journals_release(struct watcher *watcher);

/* report.c: from summaries to statistics. Sets *any if it stored something. */
f8s_status report_tensors(struct watcher *watcher, const struct journal *journal, bool *any);
/* `merged` is room for the answer. */
const struct summary *gauge_summary(const struct watcher *watcher, const struct journal *journal,
                                    const struct gauge *gauge, f8s_orientation orientation,
                                    struct summary *merged);
/* False for a tensor that the journal lists only because a graph might have been replayed. */
bool tensor_has_run(const struct watcher *watcher, const struct journal *journal,
                    const struct watched_tensor *tensor);
/* NULL unless one is due. */
const uint64_t *tensor_histogram(const struct watcher *watcher, const struct journal *journal,
                                 const struct watched_tensor *tensor);

/* scale_events.c: likewise. */
f8s_status scales_read(struct watched_layer *layer, struct journal *journal);
f8s_status note_scale_events(struct watcher *watcher, struct journal *journal);

/* plan_record.c: notes the layer's plan, if it is not the one in the store. */
f8s_status plan_record(struct watched_layer *layer);

/* dump.c: `host` holds the values from before the cast, which has now run. */
void dump_tensor(struct watched_tensor *tensor, const struct file_order *order,
                 const struct cast_request *request, const struct matrix *host);

/* file_names.c: makes the folders of DIRECTORY/rank_R/iter_STEP/LAYER_SUFFIX.safetensors, and
 * gives that path, which the caller frees. */
f8s_status file_path_make(const struct watched_layer *layer, const char *directory,
                          const char *suffix, char **path);

/* anomaly.c: `pass` is NULL for a layer that is no Linear. */
f8s_status triggers_check(struct watched_tensor *tensor);
f8s_status anomaly_report(struct watched_layer *layer, const struct layer_pass *pass);

/* graph.c */
f8s_status graph_take_mask(struct watcher *watcher, struct gauge *gauge);
void graph_set_masks(struct watched_layer *layer);
f8s_status graph_upload_masks(struct watcher *watcher);
/* Sets *in_graph if the device is capturing; then refuses a layer that a graph cannot hold. */
f8s_status graph_admit(struct watched_tensor *tensor, bool *in_graph);
/* Whether a graph runs the gauge's GEMMs, which no mask can switch off. */
bool graph_holds_gemm_gauge(const struct watched_tensor *result, const struct gauge *gauge);

/* trace.c: a span that is not traced has the id 0, and ending it does nothing. */
struct store_span span_begin(struct watched_layer *layer, const char *kind, const char *name);
/* Passes `status` on. */
f8s_status span_end(struct watched_layer *layer, const struct store_span *span, f8s_status status);
/* Waits for what this step's spans launched on a GPU, and adds it to the open journal. */
f8s_status trace_collect(struct watcher *watcher);

/* reload.c */
void config_reload_if_edited(struct watcher *watcher);
void warn_of_unmatched_sections(struct watcher *watcher);
/* Its two halves. The first gives a flag for each section, to be freed; or NULL without memory. */
bool *find_matched_sections(const struct watcher *watcher);
void warn_of_sections(struct watcher *watcher, const bool *matched);

/* at_exit.c: the watchers whose unfinished steps are stored if the process exits. */
f8s_status at_exit_add(struct watcher *watcher);
void at_exit_remove(struct watcher *watcher);
