#include "kernels/cpu/target.h"

#include "kernels/reference/reference.h"

/* Whether the copy's codes run down the source's columns. */
static bool is_transposed(const struct copy *copy) {
    return copy->orientation == F8S_COLUMNWISE && copy->line_stride != 1;
}

/* The codes from one run of neighbours to the next. */
static int64_t storage_stride(const struct copy *copy) {
    return copy->orientation == F8S_ROWWISE || is_transposed(copy) ? copy->line_stride
                                                                   : copy->depth_stride;
}

struct block_shape target_shape(const struct copy *copy) {
    const struct scheme *scheme = &copy->scheme;
    if (copy->orientation == F8S_ROWWISE)
        return (struct block_shape){scheme->block_lines, scheme->block_depth};
    return (struct block_shape){scheme->block_depth, scheme->block_lines};
}

bool target_suits_tiles(const struct copy *copy) {
    return copy->scheme.element.kind != ELEMENT_INT && blocks_suit_tiles(target_shape(copy));
}

void target_clear_padding(const struct copy *copy) {
    if (scheme_is_dense(&copy->scheme) || copy->layout == F8S_COMPACT)
        return;
    int64_t bits = element_storage_bits(copy->scheme.element);
    size_t stride = (size_t)(copy->line_stride * bits / 8);
    size_t used = (size_t)(copy->depth * bits / 8);
    uint8_t *codes = copy->codes;
    for (int64_t line = 0; used < stride && line < copy->lines; line++)
        memset(codes + (size_t)line * stride + used, 0, stride - used);
    memset(codes + (size_t)copy->lines * stride, 0,
           copy->codes_size - (size_t)copy->lines * stride);
    memset(copy->scales, 0, copy->scales_size);
}

static void cast_dense(const struct copy *copy, const struct visit *visit, const struct tile *tile,
                       struct summary *summary) {
    struct matrix whole = copy_as_matrix(copy);
    struct matrix part = matrix_part(&whole, visit->row, visit->col, tile->rows, tile->cols);
    for (int row = 0; row < tile->rows; row++)
        visit->simd->narrow(tile->values + row * tile->stride, tile->cols, part.dtype,
                            matrix_part(&part, row, 0, 1, part.cols).data);
    if (!summary)
        return;
    struct tile rounded = tile_load(visit->simd, &part, 0, 0, visit->worker->decoded);
    visit->simd->compare(tile, &rounded, dtype_max(part.dtype), summary);
}

static void find_scales(const struct target *target, const struct visit *visit,
                        const struct tile *tile, struct grid grid) {
    const struct scheme *scheme = &target->copy->scheme;
    struct block_scales *scales = &visit->worker->scales;
    if (scheme_is_per_tensor(scheme)) {
        scales->amax[0] = target->basis;
    } else if (target->survey) {
        const struct survey *survey = target->survey;
        memset(scales->amax, 0, (size_t)(grid.down * grid.stride) * sizeof(float));
        memcpy(scales->amax, survey->results + survey_index(survey, visit->row, visit->col),
               (size_t)(grid.down * grid.across) * sizeof(float));
    } else {
        struct tile quiet = *tile;
        quiet.ahead = 0; /* encoding takes longer, and so hides more of the wait for memory */
        visit->simd->find_extremes(&quiet, grid, LARGEST, scales->amax);
    }
    visit->simd->choose_scales(scheme, target->source_dtype, target->basis, grid.down * grid.stride,
                               scales);
}

/* The scales that a tile stores along one of its axes. In every layout a scale's offset is the sum
 * of one for its row and one for its column. */
struct scale_axis {
    int count;
    int repeat_shift; /* 2D NVFP4 stores a block's scale for each of its lines */
    int64_t offsets[TILE_COLS];
};

static void lay_out_axis(const struct copy *copy, bool is_depth, int64_t start, int extent,
                         struct scale_axis *axis) {
    int64_t side = is_depth ? copy->scheme.block_depth : copy_lines_per_scale(copy);
    bool repeats = !is_depth && side != copy->scheme.block_lines;
    int64_t first = block_containing(start, side);
    axis->count = (int)block_count(extent, side);
    axis->repeat_shift = repeats ? __builtin_ctz((unsigned)copy->scheme.block_lines) : 0;
    for (int i = 0; i < axis->count; i++)
        axis->offsets[i] = is_depth ? copy_scale_offset(copy, 0, first + i)
                                    : copy_scale_offset(copy, first + i, 0);
}

static void store_scales(const struct copy *copy, const struct visit *visit,
                         const struct tile *tile, struct grid grid) {
    const struct block_scales *scales = &visit->worker->scales;
    bool rowwise = copy->orientation == F8S_ROWWISE;
    struct scale_axis down, across;
    lay_out_axis(copy, !rowwise, visit->row, tile->rows, &down);
    lay_out_axis(copy, rowwise, visit->col, tile->cols, &across);
    for (int i = 0; i < down.count; i++) {
        int band = (i >> down.repeat_shift) * grid.stride;
        if (scheme_has_byte_scales(&copy->scheme)) {
            uint8_t *stored = (uint8_t *)copy->scales + down.offsets[i];
            for (int j = 0; j < across.count; j++)
                stored[across.offsets[j]] = scales->code[band + (j >> across.repeat_shift)];
        } else {
            float *stored = (float *)copy->scales + down.offsets[i];
            for (int j = 0; j < across.count; j++)
                stored[across.offsets[j]] = scales->inverse[band + j];
        }
    }
}

static void count_blocks(const struct block_scales *scales, struct grid grid,
                         struct summary *summary) {
    struct summary counted = *summary; /* which the compiler can keep in registers */
    for (int i = 0; i < grid.down; i++)
        for (int j = i * grid.stride; j < i * grid.stride + grid.across; j++)
            summary_count_block(&counted, scales->amax[j], scales->inverse[j]);
    *summary = counted;
}

/* Moves the worker's codes to their place in the copy. */
static void store_codes(const struct copy *copy, const struct visit *visit,
                        const struct tile *tile) {
    const uint8_t *codes = visit->worker->codes;
    int64_t stride = storage_stride(copy);
    int64_t start = visit->row * stride + visit->col;
    int runs = tile->rows, length = tile->cols, spacing = TILE_COLS;
    if (is_transposed(copy)) {
        visit->simd->transpose_codes(codes, tile->rows, tile->cols, visit->worker->transposed);
        codes = visit->worker->transposed;
        start = visit->col * stride + visit->row;
        runs = tile->cols, length = tile->rows, spacing = TILE_ROWS;
    }
    uint8_t *stored = copy->codes;
    for (int i = 0; i < runs; i++, codes += spacing, start += stride) {
        if (element_storage_bits(copy->scheme.element) == 4)
            visit->simd->pack_nibbles(codes, length, stored + start / 2);
        else
            memcpy(stored + start, codes, (size_t)length);
    }
}

static void cast_to_codes(const struct target *target, const struct visit *visit,
                          const struct tile *tile, struct summary *summary) {
    const struct copy *copy = target->copy;
    struct worker *worker = visit->worker;
    struct grid grid = grid_of(tile, target->shape);
    find_scales(target, visit, tile, grid);
    if (copy->scheme.stochastic)
        visit->simd->draw_dither(target->random, visit->row, visit->col, tile->rows, tile->cols,
                                 worker->dither);

    struct encoding encoding = {&copy->scheme, grid,      &worker->scales, worker->dither,
                                worker->codes, TILE_COLS, summary};
    bool in_place = !is_transposed(copy) && element_storage_bits(copy->scheme.element) == 8 &&
                    tile->cols % WIDEST_VECTOR == 0;
    if (in_place) {
        encoding.codes_stride = storage_stride(copy);
        encoding.codes = (uint8_t *)copy->codes + visit->row * encoding.codes_stride + visit->col;
    }
    visit->simd->encode(tile, &encoding);
    if (!in_place)
        store_codes(copy, visit, tile);

    /* A block that spans tiles belongs to the first of them. */
    if ((target->shape.rows == BLOCK_WHOLE && visit->row > 0) ||
        (target->shape.cols == BLOCK_WHOLE && visit->col > 0))
        return;
    store_scales(copy, visit, tile, grid);
    if (summary)
        count_blocks(&worker->scales, grid, summary);
}

void target_cast_tile(const struct target *target, struct visit *visit, struct summary *summary) {
    const struct scheme *scheme = &target->copy->scheme;
    struct tile tile = scheme->hadamard ? visit_take_rotated(visit) : visit_take(visit);
    struct summary own = {0};
    if (scheme_is_dense(scheme))
        cast_dense(target->copy, visit, &tile, summary ? &own : NULL);
    else
        cast_to_codes(target, visit, &tile, summary ? &own : NULL);
    if (summary)
        summary_merge(summary, &own);
}
