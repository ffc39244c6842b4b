// The GPU's side of the exchange that backends/mailbox.py describes. All of this memory is the host's.
#pragma once
#include "groups.cuh"

constexpr int MAX_USED = 32;
constexpr int ANSWER_WORDS = SLICES + 2;  // then the source and the spill
constexpr u64 PATIENCE_NS = 1000000000;

struct Letters {
    u64 asked[MAX_USED];
    u64 answers[MAX_USED * ANSWER_WORDS];
    u64 operand_ready[16];
    u64 result_ready[16];
};

struct Mailbox {
    volatile Letters* letters;
    volatile int* called_off;
    float* operand;
    const float* result;
    u64 slot_bytes;

    // Returns the word once the host has written it, or 0 if the pass is called off.
    __device__ u64 await(const volatile u64& word) const {
        const u64 began_ns = now_ns();
        for (u32 polls = 1;; polls++) {
            if (const u64 value = word) return value;
            if (polls % 32) continue;
            if (now_ns() - began_ns > PATIENCE_NS) *called_off = 1;
            if (*called_off) return 0;
        }
    }
};
