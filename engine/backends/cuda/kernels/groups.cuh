// Experts in the matmul kernels. With GROUPED, a launch multiplies by several experts, and each block finds
// its own in a table in device memory. So a CUDA graph stays valid when the experts or their slots change.
#pragma once
#include "common.cuh"

#ifndef GROUPED
#define GROUPED 0
#endif

constexpr int SLICES = 3;  // gate, up and down

// One expert, and consecutive rows of the operand and the output.
struct alignas(16) Group {
    const u8* slices[SLICES];
    int first_row;
    int rows;  // 0 if the expert is left out
};

struct Grouping {
    const Group* groups;
    int first_slice;     // the matmul's pieces are this slice and the next
    int shares_operand;  // whether every group reads the operand's first row
};

// Past the L1 cache, which may still hold the table of the layer before.
__device__ inline Group read_group(const Group* from) {
    union {
        uint4 vectors[2];
        Group group;
    } read;
    UNROLL for (int i = 0; i < 2; i++) read.vectors[i] = __ldcg(reinterpret_cast<const uint4*>(from) + i);
    return read.group;
}
