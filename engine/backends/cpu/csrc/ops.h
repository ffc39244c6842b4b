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
    float epsilon, scale;
} AttentionOp;

// A token's choice of an expert.
typedef struct {
    uint32_t token;
    float weight;
} Choice;

typedef struct {
    size_t threads, tokens, count, used, normalize;
    const float *logits;
    int32_t *chosen;  // [token][used]
    float *weights;   // scratch, [token][used]
    Choice *choices;  // grouped by expert
    uint32_t *starts;  // [count + 1]: where each expert's choices begin
} RouteOp;

#define WAVE_ROWS 256

// One layer's experts, with scratch memory for a wave. The slices are gate, up and down.
typedef struct {
    size_t threads, used, hidden, width, exact, one_stream;
    size_t ggml_ids[3], slice_bytes[3];
    float *states;  // [row][hidden]: the inputs, then the outputs
    float *gate_up, *activated;
    QuantizedStrip *quantized;
} ExpertMlps;

typedef struct {
    const ExpertMlps *mlps;
    size_t tokens;
    const float *x;
    float *out;
    const Choice *choices;
    const uint32_t *starts;
    size_t expert_count;
    const int32_t *experts;  // NULL for all of them, stacked: `slices` then has only the first one's
    const uint8_t *const (*slices)[3];
} AddExpertsOp;

void normalize(const float *x, const float *weight, size_t count, float epsilon, float *out);
void swiglu_row(const float *gate_up, size_t columns, float *out);
// The row's strips go `stride` apart.
void quantize_row(const float *x, size_t columns, QuantizedStrip *out, size_t stride);
// Up to WAVE_ROWS matmuls as one job for the pool.
void grouped_matmul(const MatmulOp *ops, size_t count, size_t threads);
