// Matmul: how it is cut into units of work for the thread pool, and the order in which those read memory.
#include "pool.h"
#include "ops.h"
#include "tile.h"

// Up to this many tokens, a matmul is bound by memory rather than by arithmetic.
#define FEW_TOKENS 8
// Weights are decoded again after this many tokens, whose activations then stay in the L2 cache.
#define TOKEN_GROUP 128

// Up to PANELS * LANES rows of one matrix, `row_gap` apart, for one group of tokens.
typedef struct {
    const MatmulOp *op;
    const WeightRows *weights;
    const Format *format;
    size_t first_token, tokens;
    size_t first_row, rows, row_gap, row_bytes;
} Unit;

static size_t unit_rows(const MatmulOp *op) { return op->tokens <= FEW_TOKENS ? LANES : PANELS * LANES; }

static size_t units_per_group(const MatmulOp *op) {
    size_t units = 0;
    for (size_t i = 0; i < op->weight_count; i++) units += ceil_div(op->weights[i].rows, unit_rows(op));
    return units;
}

// An Intel or Zen 4 core reads many sequential streams much faster than one. So for few tokens, the matrix
// is cut into a band for each lane, and unit i takes row i of every band. An odd band height keeps the
// streams out of each other's cache sets. The rows below the last band are taken in order.
// A Zen 5 core does better with no bands, except on float formats.
static size_t band_rows(const MatmulOp *op, const WeightRows *weights) {
    if (op->one_stream && format_of(weights->ggml_id)->run_length) return 0;
    return op->tokens <= FEW_TOKENS && weights->rows >= LANES ? (weights->rows / LANES - 1) | 1 : 0;
}

static Unit find_unit(const MatmulOp *op, size_t index) {
    size_t height = unit_rows(op), per_group = units_per_group(op);
    Unit unit = {.op = op, .weights = op->weights, .first_token = index / per_group * TOKEN_GROUP};
    unit.tokens = smaller(TOKEN_GROUP, op->tokens - unit.first_token);
    for (index %= per_group; index * height >= unit.weights->rows; unit.weights++)
        index -= ceil_div(unit.weights->rows, height);
    unit.format = format_of(unit.weights->ggml_id);
    unit.row_bytes = bytes_of(unit.format, op->columns);
    size_t band = band_rows(op, unit.weights);
    unit.first_row = index < band ? index : index * height;
    unit.row_gap = index < band ? band : 1;
    unit.rows = smaller(height, unit.weights->rows - index * height);
    return unit;
}

static Panel panel_at(const Unit *unit, size_t row, size_t offset) {
    const uint8_t *start = unit->weights->blocks + (unit->first_row + row * unit->row_gap) * unit->row_bytes;
    return (Panel){start + offset, unit->row_gap * unit->row_bytes};
}

static bool uses_quants(const Unit *unit) { return unit->op->quantized && unit->format->run_length; }

// One tile of the strip at `column`. A kernel for wider quants also handles narrower ones.
INLINE void add_tile(const Unit *unit, const Strip *w, size_t column, size_t token, Sums *sums, int panels,
                     int tokens) {
    const MatmulOp *op = unit->op;
    size_t columns = smaller(STRIP, op->columns - column), first = unit->first_token + token;
    if (!uses_quants(unit)) {
        f32_tile(w, op->x + first * op->columns + column, op->columns, columns, sums, panels, tokens);
        return;
    }
    const QuantizedStrip *x = op->quantized + column / STRIP * op->tokens + first;
    const int run_length = unit->format->run_length, bits = unit->format->bits;
    if (run_length == 16 && bits == 7) quant_tile(w, x, columns, sums, panels, tokens, 16, 7);
    else if (run_length == 16) quant_tile(w, x, columns, sums, panels, tokens, 16, 6);
    else if (bits == 4) quant_tile(w, x, columns, sums, panels, tokens, 32, 4);
    else if (bits == 5) quant_tile(w, x, columns, sums, panels, tokens, 32, 5);
    else if (bits == 7) quant_tile(w, x, columns, sums, panels, tokens, 32, 7);
    else quant_tile(w, x, columns, sums, panels, tokens, 32, 8);
}

// Take the largest tile that fits from `token` on, and return its number of tokens.
static size_t add_largest_tile(const Unit *unit, const Strip *w, size_t column, size_t token, Sums *sums) {
    size_t left = unit->tokens - token, tokens = left >= TOKENS ? TOKENS : left >= 2 ? 2 : 1;
    bool tall = PANELS > 1 && unit->rows > LANES;
    if (tall && tokens == TOKENS) add_tile(unit, w, column, token, sums, PANELS, TOKENS);
    else if (tall && tokens == 2) add_tile(unit, w, column, token, sums, PANELS, 2);
    else if (tall) add_tile(unit, w, column, token, sums, PANELS, 1);
    else if (tokens == TOKENS) add_tile(unit, w, column, token, sums, 1, TOKENS);
    else if (tokens == 2) add_tile(unit, w, column, token, sums, 1, 2);
    else add_tile(unit, w, column, token, sums, 1, 1);
    return tokens;
}

static void add_strip(const Unit *unit, size_t column, Sums *sums) {
    size_t columns = smaller(STRIP, unit->op->columns - column), offset = bytes_of(unit->format, column);
    Strip w[PANELS];
    for (size_t row = 0; row < unit->rows; row += LANES) {
        Panel panel = panel_at(unit, row, offset);
        size_t rows = smaller(LANES, unit->rows - row);
        (uses_quants(unit) ? decode : decode_to_f32)(unit->format, panel, rows, columns, &w[row / LANES]);
    }
    // Reading adjacent rows side by side defeats the hardware prefetcher, so prefetch the next unit here.
    const uint8_t *start = panel_at(unit, 0, 0).at;
    size_t ahead = unit->rows * (unit->row_bytes + offset);
    size_t bytes = unit->row_gap == 1 ? unit->rows * bytes_of(unit->format, columns) : 0;
    size_t lines = ceil_div(bytes, CACHE_LINE * ceil_div(unit->tokens, TOKENS));
    for (size_t token = 0; token < unit->tokens;) {
        for (size_t line = 0; line < lines; line++, ahead += CACHE_LINE) prefetch(start, ahead, L2);
        token += add_largest_tile(unit, w, column, token, sums + token);
    }
}

INLINE void store_sums(const Unit *unit, Sums *sums, size_t row_gap) {
    const MatmulOp *op = unit->op;
    size_t first_column = unit->weights->first_output + unit->first_row;
    float *out = op->out + unit->first_token * op->out_stride + first_column;
    for (size_t token = 0; token < unit->tokens; token++, out += op->out_stride) {
        const float *sum = (const float *)sums[token];
        for (size_t row = 0; row < unit->rows; row++)
            out[row * row_gap] = op->add ? out[row * row_gap] + sum[row] : sum[row];
    }
}

static void matmul_unit(const void *job, size_t index, size_t worker) {
    const MatmulOp *op = job;
    Unit unit = find_unit(op, index);
    Sums sums[TOKEN_GROUP];
    // NULL in an exact matmul with quantized weights.
    const void *x = unit.format->run_length ? (const void *)op->quantized : op->x;
    if (op->tokens == 1 && x && unit.rows == LANES && op->columns % FLOAT_STEP == 0) {
        sums[0][0] = unit.format->gemv(panel_at(&unit, 0, 0), op->columns, x);
    } else {
        memset(sums, 0, unit.tokens * sizeof *sums);
        for (size_t column = 0; column < op->columns; column += STRIP) add_strip(&unit, column, sums);
    }
    // The constant lets the compiler store whole vectors.
    if (unit.row_gap == 1) store_sums(&unit, sums, 1);
    else store_sums(&unit, sums, unit.row_gap);
}

static size_t count_units(const MatmulOp *op) {
    return ceil_div(op->tokens, TOKEN_GROUP) * units_per_group(op);
}

EXPORT void matmul(const MatmulOp *op) { run_parallel(matmul_unit, op, count_units(op), op->threads); }

// Each worker will start on `next` with the first unit of its share. The caller is worker 0, and is never idle.
static void read_ahead_for(const MatmulOp *next, size_t threads, size_t bytes) {
    for (size_t worker = 1, units = units_per_group(next); worker < threads; worker++) {
        Unit unit = find_unit(next, units * worker / threads);
        Panel panel = panel_at(&unit, 0, 0);
        size_t streams = unit.row_gap == 1 ? 1 : LANES;
        size_t own_bytes = units / threads * LANES * unit.row_bytes;
        read_ahead(worker, (Streams){panel.at, streams, panel.stride, smaller(bytes, own_bytes) / streams});
    }
}

// If `next` is not NULL, each worker then prefetches up to `ahead_bytes` of that matmul's weights.
EXPORT void start_matmul(const MatmulOp *op, uint32_t *done, int64_t *elapsed_ns, const MatmulOp *next,
                         size_t ahead_bytes) {
    if (next) read_ahead_for(next, op->threads, ahead_bytes);
    start_parallel(matmul_unit, op, count_units(op), op->threads, done, elapsed_ns);
}

typedef struct {
    const MatmulOp *ops;
    size_t first_units[WAVE_ROWS + 1];
} Matmuls;

static void grouped_unit(const void *job, size_t index, size_t worker) {
    const Matmuls *matmuls = job;
    size_t i = 0;
    while (index >= matmuls->first_units[i + 1]) i++;
    matmul_unit(&matmuls->ops[i], index - matmuls->first_units[i], worker);
}

void grouped_matmul(const MatmulOp *ops, size_t count, size_t threads) {
    Matmuls matmuls = {.ops = ops};
    for (size_t i = 0; i < count; i++)
        matmuls.first_units[i + 1] = matmuls.first_units[i] + count_units(&ops[i]);
    run_parallel(grouped_unit, &matmuls, matmuls.first_units[count], threads);
}
