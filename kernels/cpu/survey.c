/* The largest magnitudes of a whole matrix, or of each of its rows or columns. */
#include "kernels/cpu/walk.h"
#include "kernels/hadamard.h"

struct surveys {
    const struct survey *each;
    int count;
};

static void survey_tile(const void *job, const struct visit *visit) {
    const struct surveys *surveys = job;
    float *found = visit->worker->scales.amax;
    for (const struct survey *survey = surveys->each; survey < surveys->each + surveys->count;
         survey++) {
        struct visit seen = survey->hadamard ? visit_rotated(visit) : *visit;
        struct tile tile = visit_take(&seen, EFFORT_SCAN);
        struct grid grid = grid_of(&tile, survey->shape);
        visit->simd->find_extremes(&tile, grid, survey->extreme, found);
        float *results = survey->results + survey_index(survey, visit->row, visit->col);
        for (int i = 0; i < grid.down * grid.across; i++)
            raise_to(&results[i], found[i]);
    }
}

static int64_t result_count(const struct survey *survey, const struct matrix *source) {
    return block_count(round_up(source->rows, HADAMARD_SIZE), survey->shape.rows) *
           block_count(source->cols, survey->shape.cols);
}

f8s_status cpu_survey(struct device *device, const struct matrix *source, struct survey *surveys,
                      int count) {
    size_t size = 0;
    for (int i = 0; i < count; i++)
        size += (size_t)result_count(&surveys[i], source) * sizeof(float);
    float *results = cpu_workspace(device, FOR_AMAXES, size);
    if (!results)
        return F8S_ERROR_MEMORY;
    memset(results, 0, size);
    int tile_rows = 0;
    for (int i = 0; i < count; i++) {
        tile_rows = (int)max_i64(tile_rows, blocks_tile_rows(surveys[i].shape));
        surveys[i].results = results;
        results += result_count(&surveys[i], source);
    }
    struct surveys job = {surveys, count};
    return cpu_walk(device, &(struct walk){source, survey_tile, &job, .tile_rows = tile_rows});
}

f8s_status cpu_amax(struct device *device, const struct matrix *source, bool hadamard,
                    float *amax) {
    struct survey survey = {{BLOCK_WHOLE, BLOCK_WHOLE}, LARGEST, hadamard, NULL};
    f8s_status status = cpu_survey(device, source, &survey, 1);
    if (status == F8S_OK)
        *amax = survey.results[0];
    return status;
}
