// The GPU's side of the exchange that backends/mailbox.py describes.
#pragma once
#include "groups.cuh"

constexpr int MAX_USED = 32;
constexpr int ANSWER_WORDS = SLICES + 2;  // then the source and the spill
constexpr int ROUNDS = 2;
constexpr u64 WRITTEN = 1, MORE_TO_COME = 2;
constexpr u64 PATIENCE_NS = 1000000000;

// In pinned RAM.
struct Letters {
    u64 asked[MAX_USED];
    u64 answers[ROUNDS][MAX_USED * ANSWER_WORDS];
    u64 operand_ready[16];
    u64 result_ready[16];
};

// In VRAM, zeroed by the router. Reads of one address over PCIe take a microsecond each, one after another.
// So only the first block of a kernel polls the host, and it passes the words on through this.
struct Relay {
    u64 answers[ROUNDS][MAX_USED * ANSWER_WORDS];
    u64 result_ready;
};

constexpr u64 CALLED_OFF = 4;  // unlike the host's words, it lacks WRITTEN

struct Mailbox {
    volatile Letters* letters;
    volatile int* called_off;
    float* operand;
    const float* result;
    u64 slot_bytes;
    volatile Relay* relay;

    // Returns the word once the host has written it, or CALLED_OFF.
    __device__ u64 await(const volatile u64& word, volatile u64& relayed) const {
        u64 value;
        if (blockIdx.x + blockIdx.y) {
            while (!(value = relayed)) {}
            return value;
        }
        const u64 began_ns = now_ns();
        for (u32 polls = 1; !(value = word); polls++) {
            if (polls % 32) continue;
            if (now_ns() - began_ns > PATIENCE_NS) *called_off = 1;
            if (*called_off) return relayed = CALLED_OFF, CALLED_OFF;
        }
        relayed = value;
        return value;
    }
};
