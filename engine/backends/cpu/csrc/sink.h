// Where decoded weights go: into a strip, which a GEMM reuses for many tokens, or straight into a GEMV.
// Which of the two is known when a decoder is inlined, so the choice costs nothing.
#pragma once

#include "tile.h"

typedef struct {
    int run_length, bits;
    bool is_gemv;
    Strip *strip;
    const void *x;  // the token's strip: F32 values or a QuantizedStrip, as the format needs
    F32xN total, even, odd;  // float formats are summed as in f32_tile
    Panel panel;             // a GEMV's rows, at the current strip
    const uint8_t *ahead;    // what to fetch next of adjacent rows, or NULL if the rows are in bands
    size_t ahead_bytes;      // how much to fetch with each run
} Sink;

#define BAND_PREFETCH_BYTES 384

// Reading adjacent rows side by side defeats the hardware prefetcher, so the next panel is prefetched.
INLINE void set_prefetch(Sink *sink, Panel panel, size_t columns, size_t block_weights, size_t block_bytes) {
    size_t row_bytes = columns / block_weights * block_bytes;
    sink->panel = panel;
    sink->ahead = panel.stride == row_bytes ? panel.at + LANES * row_bytes : NULL;
    sink->ahead_bytes = LANES * block_bytes * sink->run_length / block_weights;
}

// The hardware prefetcher starts afresh in each page of a band. The lanes take turns, a few with each run.
INLINE void prefetch_bands(const Sink *sink, size_t run) {
    const size_t run_bytes = sink->ahead_bytes / LANES, turns = run_bytes > CACHE_LINE / 3 ? 2 : 4;
    const size_t lanes = LANES / turns, stride = sink->panel.stride;
    size_t ahead = BAND_PREFETCH_BYTES + run * run_bytes + run % turns * lanes * stride;
    UNROLL for (size_t i = 0; i < lanes; i++) prefetch(sink->panel.at, ahead + i * stride, L1);
}

// A little with each run: a burst would fill the core's queue of misses and stall the arithmetic.
INLINE void prefetch_next(Sink *sink) {
    UNROLL for (size_t line = 0; line < sink->ahead_bytes; line += CACHE_LINE)
        prefetch(sink->ahead, line, L1);
    sink->ahead += sink->ahead_bytes;
}

// The weight in column `first + i`, where `first` is even.
INLINE void emit_f32(Sink *sink, size_t first, int i, F32xN weight) {
    if (!sink->is_gemv) {
        sink->strip->f32[first + i] = weight;
        return;
    }
    F32xN *sum = i % 2 ? &sink->odd : &sink->even;
    *sum = multiply_add(weight, splat(((const float *)sink->x)[first + i]), *sum);
}

// weight = scale * quant + offset.
INLINE void emit_run(Sink *sink, size_t run, const U32xN *quants, F32xN scale, F32xN offset) {
    const int words = sink->run_length / 4;
    if (sink->is_gemv) {
        if (sink->ahead) prefetch_next(sink);
        else prefetch_bands(sink, run);
        Run decoded = {quants, scale, offset};
        add_runs(&decoded, sink->x, run, &sink->total, 1, 1, sink->run_length, sink->bits);
        return;
    }
    UNROLL for (int i = 0; i < words; i++) sink->strip->quants[run * words + i] = quants[i];
    sink->strip->scale[run] = scale;
    sink->strip->offset[run] = offset;
}

INLINE void end_strip(Sink *sink) {
    if (sink->run_length) {
        sink->x = (const QuantizedStrip *)sink->x + 1;
    } else {
        sink->x = (const float *)sink->x + STRIP;
        sink->total += sink->even + sink->odd;
        sink->even = sink->odd = splat(0);
    }
}
