// What the attention kernels share. HEADS, KV_HEADS and HEAD_SIZE are compile-time macros.
#pragma once
#include "common.cuh"

constexpr int GROUP = HEADS / KV_HEADS;
constexpr int QUERY_WIDTH = HEADS * HEAD_SIZE, KV_WIDTH = KV_HEADS * HEAD_SIZE;

// A batch's positions and mask. They are in device memory, so that one CUDA graph serves every pass.
struct BatchInfo {
    int start;       // the cache row of the first token
    int mask_width;  // 0 without a mask
    // Then each token's position, and then each token's row of the mask, in whole words of bits.

    __device__ const int* positions() const { return &mask_width + 1; }
};

// The cache rows that one token sees.
struct KvView {
    int open;  // it sees all the rows before this one
    int end;   // and none from this one on
    const int* mask;

    __device__ KvView(const BatchInfo* batch, int tokens, int token) {
        const int width = batch->mask_width;
        end = batch->start + (width ? tokens : token + 1);
        open = end - width;
        mask = batch->positions() + tokens + token * divide_up(width, 32);
    }

    __device__ bool sees(int row) const {
        return row < open || (row < end && mask[(row - open) / 32] >> (row - open) % 32 & 1);
    }
};

// Each has a row of KV_WIDTH F16 values for each position.
struct KvCache {
    u16* keys;
    u16* values;
};

struct AttentionParams {
    KvCache cache;
    const BatchInfo* batch;
    float* queries;  // scaled by log2(e) and the scores' scale, so that the softmax can use exp2
    int tokens;
};
