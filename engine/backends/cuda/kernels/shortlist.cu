// The best token of each class of a row of logits, as `DeviceBackend.shortlist` describes it.
// A block takes a row's WARP neighbouring classes, and its warps share their tokens.
#include "common.cuh"

struct Arguments {
    const float* logits;
    float* out;
    int vocabulary;
    int classes;
};

struct Best {
    float logit;
    int token;

    // NaN beats every number, so that the sampler sees it.
    __device__ void meet(Best other) {
        if (other.logit > logit || (other.logit == logit && other.token < token) || isnan(other.logit)) *this = other;
    }
};

extern "C" __global__ void __launch_bounds__(WARPS * WARP) shortlist(Arguments arguments) {
    __shared__ Best by_warp[WARPS][WARP + 1];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, classes = arguments.classes;
    const int own = min(blockIdx.x * WARP + lane, classes - 1);
    const float* logits = arguments.logits + u64(blockIdx.y) * arguments.vocabulary;
    pdl_launch_dependents();
    pdl_wait();

    Best best = {logits[own], own};
#pragma unroll 8
    for (int token = own + warp * classes; token < arguments.vocabulary; token += WARPS * classes)
        best.meet({logits[token], token});
    by_warp[warp][lane] = best;
    __syncthreads();
    if (warp) return;
    UNROLL for (int other = 1; other < WARPS; other++) best.meet(by_warp[other][lane]);
    float* out = arguments.out + u64(blockIdx.y) * 2 * classes + own;
    out[0] = best.logit, out[classes] = best.token;
}
