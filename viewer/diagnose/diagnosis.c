#include "viewer/diagnose/diagnosis.h"

#include <stdlib.h>

#include "viewer/diagnose/blame.h"
#include "viewer/diagnose/rules.h"

static f8s_status judge_layers(struct diagnosis *diagnosis, const struct run *run,
                               const struct layer_plan *plans) {
    struct evidence evidence;
    for (size_t layer = 0; layer < run->layers.names.count; layer++) {
        for (size_t rank = 0; rank < run->ranks.count; rank++) {
            TRY(evidence_gather(&evidence, run, run->layers.names.items[layer],
                                run->ranks.items[rank].number, &plans[layer]));
            TRY(rules_judge_layer(&evidence, &diagnosis->findings));
            coverage_add(&diagnosis->coverage, &evidence, run->steps.last);
        }
    }
    return F8S_OK;
}

f8s_status diagnosis_make(struct diagnosis *diagnosis, const struct run *run) {
    *diagnosis = (struct diagnosis){0};
    struct layer_plan *plans;
    f8s_status status = plans_read(run, &plans);
    if (status == F8S_OK)
        status = judge_layers(diagnosis, run, plans);
    plans_free(run, plans);
    TRY(status);
    TRY(nonfinite_judge_run(run, &diagnosis->findings));

    findings_rank(&diagnosis->findings);
    for (size_t i = 0; i < diagnosis->findings.count; i++)
        diagnosis->warning_count += diagnosis->findings.items[i].severity > SEVERITY_NOTE;
    return findings_blame_ranks(&diagnosis->findings, run);
}

void diagnosis_free(struct diagnosis *diagnosis) {
    free(diagnosis->findings.items);
}
