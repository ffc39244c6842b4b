// The F16 operand as gemm_wgmma.cu reads it, so that plain copies bring it into shared memory.
//
// A slab has 64 places of every token, token after token. A token's eight vectors of 16 bytes are swizzled by its
// number, as `wgmma` expects. Within each 128 places, the columns stand in the order in which the lanes hold weights.
#pragma once
#include "common.cuh"

constexpr int SLAB_PLACES = 64, SLAB_PITCH = 2 * SLAB_PLACES;

// Of the 16 terms of a product, lane t gives 2t, 2t + 1, 2t + 8 and 2t + 9: four neighbours in unit t.
__device__ inline int column_at(u32 place) { return (place & ~127u) + place % 8 / 2 * 32 + place % 128 / 8 * 2 + place % 2; }

// In F16 values.
__device__ inline u64 slab_offset(u32 place, u32 token, int tokens) {
    return (u64(place / SLAB_PLACES) * tokens + token) * SLAB_PLACES + (place % SLAB_PLACES ^ token % 8 * 8);
}
