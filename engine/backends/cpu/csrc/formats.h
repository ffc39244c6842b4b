// Weights and activations as matmul reads them. A SIMD lane is a row of the matrix, so no sum ever
// crosses lanes, and a row's result cannot depend on its neighbours.
#pragma once

#include "simd.h"

// Columns are decoded and multiplied this many at a time: whole blocks of every format.
#define STRIP 256
// Float formats are read this many columns at a time, or a divisor of it.
#define FLOAT_STEP 16

// LANES rows, as the file has them.
typedef struct {
    const uint8_t *at;
    size_t stride;
} Panel;

// A decoded strip of a panel. Word i holds the unsigned quants of columns 4i to 4i + 3. In each run (a
// sub-block of 16 or 32 columns with one scale), weight = scale * quant + offset.
typedef union {
    struct {
        U32xN quants[STRIP / 4];
        F32xN scale[STRIP / 16], offset[STRIP / 16];
    };
    F32xN f32[STRIP];
} Strip;

// A strip of one token's activations as signed bytes, with a scale for each 32.
typedef struct {
    int8_t quants[STRIP];
    float scale[STRIP / 32];
    int32_t bias[STRIP / 32];                            // -128 times the sum of the quants
    float sum_of_32[STRIP / 32], sum_of_16[STRIP / 16];  // of the scaled quants
} QuantizedStrip;

typedef struct {
    size_t block_weights, block_bytes;
    int run_length, bits;  // both 0 for a float format
    void (*decode)(Panel panel, size_t columns, Strip *out);
    // Whole rows times one token, `x`, in F32 or quantized strips. FLOAT_STEP must divide `columns`.
    F32xN (*gemv)(Panel panel, size_t columns, const void *x);
} Format;

const Format *format_of(size_t ggml_id);

INLINE size_t bytes_of(const Format *format, size_t columns) {
    return columns / format->block_weights * format->block_bytes;
}

INLINE I32xN byte_of(U32xN word, int index) { return (I32xN)(word >> 8 * index & 255); }

// Decode up to LANES rows and STRIP columns, and read nothing outside them.
void decode(const Format *format, Panel panel, size_t rows, size_t columns, Strip *out);
void decode_to_f32(const Format *format, Panel panel, size_t rows, size_t columns, Strip *out);
