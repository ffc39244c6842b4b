// RMSNorm, SwiGLU, bias and int8 quantization: the operations that take one token's row at a time.
#include <math.h>

#include "pool.h"
#include "ops.h"

void normalize(const float *x, const float *weight, size_t count, float epsilon, float *out) {
    F32xN squares = {0};
    for (size_t i = 0; i < count; i += LANES) {
        F32xN values = load_f32(x + i, count - i);
        squares = multiply_add(values, values, squares);
    }
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += squares[lane];
    float scale = 1 / sqrtf(sum / count + epsilon);
    for (size_t i = 0; i < count; i++) out[i] = x[i] * scale * weight[i];
}

static void rms_norm_token(const void *job, size_t token, size_t worker) {
    const RmsNormOp *op = job;
    size_t first = token * op->columns;
    normalize(op->x + first, op->weight, op->columns, op->epsilon, op->out + first);
}

EXPORT void rms_norm(const RmsNormOp *op) { run_parallel(rms_norm_token, op, op->tokens, op->threads); }

void swiglu_row(const float *gate_up, size_t columns, float *out) {
    const float *gates = gate_up, *ups = gates + columns;
    for (size_t i = 0; i < columns; i += LANES) {
        F32xN gate = load_f32(gates + i, columns - i);
        F32xN decay = exp_negative(blend(gate < 0, gate, -gate));
        F32xN sigmoid = blend(gate < 0, decay, splat(1)) / (1 + decay);
        store_f32(out + i, gate * sigmoid * load_f32(ups + i, columns - i), columns - i);
    }
}

static void swiglu_token(const void *job, size_t token, size_t worker) {
    const SwigluOp *op = job;
    swiglu_row(op->gate_up + 2 * token * op->columns, op->columns, op->out + token * op->columns);
}

EXPORT void swiglu(const SwigluOp *op) { run_parallel(swiglu_token, op, op->tokens, op->threads); }

static void add_bias_token(const void *job, size_t token, size_t worker) {
    const AddBiasOp *op = job;
    for (size_t i = 0; i < op->columns; i++) op->x[token * op->columns + i] += op->bias[i];
}

EXPORT void add_bias(const AddBiasOp *op) { run_parallel(add_bias_token, op, op->tokens, op->threads); }

static void quantize_run(const float *x, size_t run, QuantizedStrip *out) {
    // Magnitudes are compared as integers, so that a NaN is the largest and reaches the result.
    int32_t largest_bits = 0;
    for (int i = 0; i < 32; i++) {
        int32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        bits &= INT32_MAX;
        largest_bits = bits > largest_bits ? bits : largest_bits;
    }
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);
    float scale = largest * (1.f / 127), inverse = largest > 1e-30f ? 127 / largest : 0;
    int8_t quants[32];
    for (int i = 0; i < 32; i++) {
        float rounded = x[i] * inverse + ROUNDER;
        int32_t bits;
        memcpy(&bits, &rounded, sizeof bits);
        quants[i] = (int8_t)bits;
    }
    int32_t sums[2] = {0};
    for (int half = 0; half < 2; half++)
        for (int i = 0; i < 16; i++) sums[half] += quants[16 * half + i];
    memcpy(out->quants + 32 * run, quants, sizeof quants);
    out->scale[run] = scale;
    out->bias[run] = -128 * (sums[0] + sums[1]);
    out->sum_of_32[run] = scale * (sums[0] + sums[1]);
    out->sum_of_16[2 * run] = scale * sums[0];
    out->sum_of_16[2 * run + 1] = scale * sums[1];
}

void quantize_row(const float *x, size_t columns, QuantizedStrip *out, size_t stride) {
    for (size_t column = 0; column < columns; column += 32)
        quantize_run(x + column, column % STRIP / 32, out + column / STRIP * stride);
}

static void quantize_token(const void *job, size_t token, size_t worker) {
    const QuantizeOp *op = job;
    quantize_row(op->x + token * op->columns, op->columns, op->out + token, op->tokens);
}

EXPORT void quantize(const QuantizeOp *op) { run_parallel(quantize_token, op, op->tokens, op->threads); }
