// The operations that Python calls. Each takes one structure, mirrored field for field in ops.py.
// Matrices are float32 and row-major, with a row for each token.
#pragma once

#include "formats.h"

_Static_assert(sizeof(QuantizedStrip) == 416, "ops.py allocates this much for each");

typedef struct {
    size_t threads, tokens, columns;
    const float *x;
    QuantizedStrip *out;  // [strip][token]
} QuantizeOp;

typedef struct {
    size_t threads, tokens, columns;
    const float *x, *weight;
    float *out;
    float epsilon;
} RmsNormOp;

typedef struct {
    size_t threads, tokens, columns;
    const float *gate_up;
    float *out;
} SwigluOp;

typedef struct {
    size_t threads, tokens, columns;
    float *x;
    const float *bias;
} AddBiasOp;

typedef struct {
    const uint8_t *blocks;
    size_t ggml_id, rows, first_output;
} WeightRows;

typedef struct {
    size_t threads, tokens, columns;
    const float *x;
    const QuantizedStrip *quantized;  // NULL to multiply quantized weights by `x` too
    const WeightRows *weights;
    size_t weight_count;
    float *out;
    size_t out_stride, add;
    size_t one_stream;  // the order of reads, which changes no result: see band_rows in matmul.c
} MatmulOp;

// What changes between two replays of a recorded pass. `Batch` in base.py explains the mask.
typedef struct {
    size_t start;
    const uint8_t *mask;  // [token][mask_width], or NULL
    size_t mask_width;
    const float *cosines, *sines;  // [token][head_size / 2]
} BatchInputs;

#define KEY_TILE 64
#define QUERY_TILE 4

typedef struct {
    size_t threads, tokens, heads, kv_heads, head_size;
    size_t cache_rows;  // a multiple of KEY_TILE
    size_t value_width;  // the head size, rounded up to whole vectors
    size_t rope_halves;
    const BatchInputs *batch;
    float *qkv;
    const float *bias, *query_norm, *key_norm;  // or NULL
    uint16_t *keys;  // [kv_head][cache_rows / KEY_TILE][head_size][KEY_TILE]
    uint16_t *values;  // [kv_head][cache_rows][value_width]
    float *scores;  // scratch, [thread][QUERY_TILE][cache_rows]
    float *out;
    float epsilon;
} AttentionOp;

void normalize(const float *x, const float *weight, size_t count, float epsilon, float *out);
