// Matmul's register tiles. Every tile shape adds a row's terms in the same order, so batching
// never changes a bit.
#pragma once

#include "formats.h"

// The largest tile: the sums of PANELS * LANES rows for TOKENS tokens stay in registers.
#define PANELS (REGISTERS / 16)
#define TOKENS 4
#define FOR_TILE UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int p = 0; p < panels; p++)

typedef struct {
    const U32xN *quants;
    F32xN scale, offset;
} Run;

// Add one run of each of `panels` panels, times each of `tokens` tokens, to totals[token][panel].
INLINE void add_runs(const Run *w, const QuantizedStrip *x, size_t run, F32xN *totals, int panels, int tokens,
                     int run_length, int bits) {
    const int words = run_length / 4, steps = smaller(words, DOT_STEPS(bits));
    size_t run_of_32 = run / (32 / run_length);
    I32xN dots[TOKENS][PANELS], partial[TOKENS][PANELS];
    FOR_TILE dots[t][p] = (I32xN){0};
    UNROLL for (int i = 0; i < words; i++) FOR_TILE {
        int32_t four_quants;
        memcpy(&four_quants, x[t].quants + run * run_length + 4 * i, sizeof four_quants);
        if (i % steps == 0) partial[t][p] = dot_start(x[t].bias[run_of_32], bits);
        partial[t][p] = dot_step(partial[t][p], w[p].quants[i], four_quants, bits);
        if (i % steps == steps - 1) dots[t][p] += dot_finish(partial[t][p]);
    }
    FOR_TILE {
        F32xN *total = totals + t * panels + p;
        *total = multiply_add(to_f32(dots[t][p]), w[p].scale * x[t].scale[run_of_32], *total);
        // With 8 bits, the dot product has counted from 128 already.
        float sum = run_length == 16 ? x[t].sum_of_16[run] : x[t].sum_of_32[run];
        if (bits < 8) *total = multiply_add(w[p].offset, splat(sum), *total);
    }
}

typedef F32xN Sums[PANELS];

INLINE void quant_tile(const Strip *w, const QuantizedStrip *x, size_t columns, Sums *sums, int panels,
                       int tokens, int run_length, int bits) {
    F32xN totals[TOKENS * PANELS];
    FOR_TILE totals[t * panels + p] = sums[t][p];
    for (size_t run = 0; run < columns / run_length; run++) {
        Run runs[PANELS];
        UNROLL for (int p = 0; p < panels; p++)
            runs[p] = (Run){w[p].quants + run * (run_length / 4), w[p].scale[run], w[p].offset[run]};
        add_runs(runs, x, run, totals, panels, tokens, run_length, bits);
    }
    FOR_TILE sums[t][p] = totals[t * panels + p];
}

// Even and odd columns are summed apart, so that a single token has two chains of additions in flight.
INLINE void f32_tile(const Strip *w, const float *x, size_t stride, size_t columns, Sums *sums, int panels,
                     int tokens) {
    Sums even[TOKENS], odd[TOKENS];
    FOR_TILE even[t][p] = odd[t][p] = splat(0);
    size_t i = 0;
    for (; i + 2 <= columns; i += 2) FOR_TILE {
        even[t][p] = multiply_add(w[p].f32[i], splat(x[t * stride + i]), even[t][p]);
        odd[t][p] = multiply_add(w[p].f32[i + 1], splat(x[t * stride + i + 1]), odd[t][p]);
    }
    if (i < columns) FOR_TILE even[t][p] = multiply_add(w[p].f32[i], splat(x[t * stride + i]), even[t][p]);
    FOR_TILE sums[t][p] += even[t][p] + odd[t][p];
}
