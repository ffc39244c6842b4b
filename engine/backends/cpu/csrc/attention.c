// RoPE and attention over an F16 KV cache. A masked row adds an exact zero, and no sum depends on the
// SIMD lane of a row, so a token gets the same bits alone, in a batch and in a tree.
#include <math.h>

#include "pool.h"
#include "ops.h"

// A register tile is QUERY_TILE queries by this many vectors of the cache.
#define SPAN (REGISTERS / 8)
#define PREFETCH_ROWS 16
#define F16_MAX 65504.f

static size_t qkv_width(const AttentionOp *op) { return (op->heads + 2 * op->kv_heads) * op->head_size; }

INLINE void rope_pairs(float *restrict first, float *restrict second, size_t stride, size_t pairs,
                         const float *cosines, const float *sines) {
    for (size_t i = 0; i < pairs; i++) {
        float a = first[i * stride], b = second[i * stride];
        first[i * stride] = a * cosines[i] - b * sines[i];
        second[i * stride] = a * sines[i] + b * cosines[i];
    }
}

static void rope(const AttentionOp *op, size_t token, float *head) {
    size_t pairs = op->head_size / 2;
    const float *cosines = op->batch->cosines + token * pairs;
    const float *sines = op->batch->sines + token * pairs;
    if (op->rope_halves) rope_pairs(head, head + pairs, 1, pairs, cosines, sines);
    else rope_pairs(head, head + 1, 2, pairs, cosines, sines);
}

// An infinity in the cache would give NaN (0 * inf) even for the tokens that mask its row.
INLINE uint16_t to_finite_f16(float value) {
    return to_f16(fabsf(value) > F16_MAX ? copysignf(F16_MAX, value) : value);
}

static uint16_t *keys_at(const AttentionOp *op, size_t kv_head, size_t row) {
    size_t in_tile = row % KEY_TILE;
    return op->keys + (kv_head * op->cache_rows + row - in_tile) * op->head_size + in_tile;
}

static uint16_t *values_at(const AttentionOp *op, size_t kv_head, size_t row) {
    return op->values + (kv_head * op->cache_rows + row) * op->value_width;
}

static void rope_and_store(const void *job, size_t token, size_t worker) {
    const AttentionOp *op = job;
    size_t size = op->head_size, width = qkv_width(op), row = op->batch->start + token;
    float *qkv = op->qkv + token * width;
    if (op->bias)
        for (size_t i = 0; i < width; i++) qkv[i] += op->bias[i];
    for (size_t head = 0; head < op->heads + op->kv_heads; head++) {
        const float *norm = head < op->heads ? op->query_norm : op->key_norm;
        if (norm) normalize(qkv + head * size, norm, size, op->epsilon, qkv + head * size);
        rope(op, token, qkv + head * size);
    }
    for (size_t head = 0; head < op->kv_heads; head++) {
        const float *key = qkv + (op->heads + head) * size, *value = key + op->kv_heads * size;
        uint16_t *keys = keys_at(op, head, row), *values = values_at(op, head, row);
        for (size_t i = 0; i < size; i++) {
            keys[i * KEY_TILE] = to_finite_f16(key[i]);
            values[i] = to_finite_f16(value[i]);
        }
    }
}

// For each query, the sum of `count` rows of F16, each times that query's factor.
INLINE void weighted_sums(const uint16_t *rows, size_t stride, size_t count, float *const factors[QUERY_TILE],
                          F32xN sums[QUERY_TILE][SPAN], int span) {
    UNROLL for (int q = 0; q < QUERY_TILE; q++) UNROLL for (int v = 0; v < span; v++) sums[q][v] = splat(0);
    for (size_t i = 0; i < count; i++) UNROLL for (int v = 0; v < span; v++) {
        const uint16_t *at = rows + i * stride + v * LANES;
        if (v * LANES * sizeof *at % CACHE_LINE == 0) prefetch(at, PREFETCH_ROWS * stride * sizeof *at, L1);
        F32xN row = load_f16(at);
        UNROLL for (int q = 0; q < QUERY_TILE; q++)
            sums[q][v] = multiply_add(row, splat(factors[q][i]), sums[q][v]);
    }
}

// The token attends to no cache row from this one on.
static size_t kv_length(const AttentionOp *op, size_t token) {
    return op->batch->start + (op->batch->mask ? op->tokens : token + 1);
}

// Up to QUERY_TILE queries that share their keys and values. The last one fills any spare slots.
typedef struct {
    size_t kv_head, count;
    size_t rows;  // of the cache, that any of them may see
    size_t tokens[QUERY_TILE];
    float *queries[QUERY_TILE], *scores[QUERY_TILE], *outs[QUERY_TILE];
} Tile;

static size_t tiles_per_kv_head(const AttentionOp *op) {
    return ceil_div(op->tokens * (op->heads / op->kv_heads), QUERY_TILE);
}

static Tile find_tile(const AttentionOp *op, size_t unit, size_t worker) {
    size_t group = op->heads / op->kv_heads, first = unit % tiles_per_kv_head(op) * QUERY_TILE;
    Tile tile = {.kv_head = unit / tiles_per_kv_head(op)};
    tile.count = smaller(QUERY_TILE, op->tokens * group - first);
    for (size_t q = 0; q < QUERY_TILE; q++) {
        size_t slot = smaller(q, tile.count - 1);
        size_t token = (first + slot) / group, head = tile.kv_head * group + (first + slot) % group;
        tile.tokens[q] = token;
        tile.queries[q] = op->qkv + token * qkv_width(op) + head * op->head_size;
        tile.scores[q] = op->scores + (worker * QUERY_TILE + slot) * op->cache_rows;
        tile.outs[q] = op->out + (token * op->heads + head) * op->head_size;
    }
    tile.rows = kv_length(op, tile.tokens[QUERY_TILE - 1]);
    return tile;
}

static void score(const AttentionOp *op, const Tile *tile) {
    float scale = op->scale;
    for (size_t row = 0; row < tile->rows; row += SPAN * LANES) {
        F32xN sums[QUERY_TILE][SPAN];
        weighted_sums(keys_at(op, tile->kv_head, row), KEY_TILE, op->head_size, tile->queries, sums, SPAN);
        UNROLL for (int q = 0; q < QUERY_TILE; q++) UNROLL for (int v = 0; v < SPAN; v++)
            store_f32(tile->scores[q] + row + v * LANES, sums[q][v] * scale, LANES);
    }
}

static void mask_scores(const AttentionOp *op, size_t token, float *scores, size_t padded_rows) {
    const BatchInputs *batch = op->batch;
    size_t end = kv_length(op, token);
    for (size_t row = end; row < padded_rows; row++) scores[row] = -INFINITY;
    for (size_t i = 0; batch->mask && i < batch->mask_width; i++)
        if (!batch->mask[token * batch->mask_width + i]) scores[end - batch->mask_width + i] = -INFINITY;
}

// Replace the scores by their exponentials, and return the factor that makes those sum to one.
static float softmax(float *scores, size_t padded_rows) {
    F32xN highest = splat(-INFINITY);
    for (size_t row = 0; row < padded_rows; row += LANES) {
        F32xN some = load_f32(scores + row, LANES);
        highest = blend(some > highest, some, highest);
    }
    float top = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) top = highest[lane] > top ? highest[lane] : top;
    // Adding and subtracting 2^20 rounds a double to a multiple of 2^-32. Those sum exactly in any order.
    double sums[LANES] = {0}, total = 0;
    for (size_t row = 0; row < padded_rows; row += LANES) {
        store_f32(scores + row, exp_negative(load_f32(scores + row, LANES) - top), LANES);
        for (int lane = 0; lane < LANES; lane++) sums[lane] += scores[row + lane] + 0x1p20 - 0x1p20;
    }
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    return 1 / total;
}

INLINE void mix_values(const AttentionOp *op, const Tile *tile, const float *factors, size_t column,
                       int span) {
    F32xN sums[QUERY_TILE][SPAN];
    const uint16_t *values = values_at(op, tile->kv_head, 0) + column;
    weighted_sums(values, op->value_width, tile->rows, tile->scores, sums, span);
    UNROLL for (int q = 0; q < QUERY_TILE; q++) UNROLL for (int v = 0; v < span; v++) {
        size_t first = column + v * LANES;
        if ((size_t)q < tile->count)
            store_f32(tile->outs[q] + first, sums[q][v] * factors[q], op->head_size - first);
    }
}

static void attention_tile(const void *job, size_t unit, size_t worker) {
    const AttentionOp *op = job;
    Tile tile = find_tile(op, unit, worker);
    score(op, &tile);
    size_t padded_rows = ceil_div(tile.rows, LANES) * LANES, column = 0;
    float factors[QUERY_TILE] = {0};
    for (size_t q = 0; q < tile.count; q++) {
        mask_scores(op, tile.tokens[q], tile.scores[q], padded_rows);
        factors[q] = softmax(tile.scores[q], padded_rows);
    }
    for (; column + SPAN * LANES <= op->head_size; column += SPAN * LANES)
        mix_values(op, &tile, factors, column, SPAN);
    for (; column < op->head_size; column += LANES) mix_values(op, &tile, factors, column, 1);
}

EXPORT void attention(const AttentionOp *op) {
    run_parallel(rope_and_store, op, op->tokens, op->threads);
    run_parallel(attention_tile, op, op->kv_heads * tiles_per_kv_head(op), op->threads);
}
