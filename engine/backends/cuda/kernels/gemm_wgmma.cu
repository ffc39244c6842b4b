// F16 GEMM with Hopper's asynchronous tensor cores, which multiply while the lanes decode the next weights.
//
// No warp waits for another. Each fetches its own rows, and the last to finish with a step's operand
// starts the copy that replaces it, STAGES steps ahead.
#include "gemm.cuh"
#include "hopper.cuh"
#include "slabs.cuh"

constexpr int STEP_SLABS = K_STEP / SLAB_PLACES, SLAB_BYTES = TOKENS * SLAB_PITCH;
constexpr int STAGE_BYTES = STEP_SLABS * SLAB_BYTES;
// The octet after which a lane has all of a step's weights in its registers.
constexpr int LAST_READ = Format::QUANTIZED ? 0 : 3;

__shared__ CopyBarrier arrived[STAGES];
__shared__ u32 finished_warps[STAGES];

// The operand's steps, counted from the block's first. Tokens past the end are left as they are.
struct OperandRing {
    u32 stages;  // a shared address
    const u8* operand;
    u32 slab_bytes;  // of all tokens
    u32 tile_bytes;  // of this tile's tokens in a slab
    u32 steps;

    __device__ u32 stage(u32 step) const { return stages + step % STAGES * STAGE_BYTES; }

    __device__ void fetch(u32 step) const {
        if (step >= steps) return;
        CopyBarrier& barrier = arrived[step % STAGES];
        barrier.expect(STEP_SLABS * tile_bytes);
        UNROLL for (int slab = 0; slab < STEP_SLABS; slab++)
            barrier.copy(stage(step) + slab * SLAB_BYTES, operand + u64(STEP_SLABS * step + slab) * slab_bytes, tile_bytes);
    }

    __device__ void wait(u32 step) const { arrived[step % STAGES].wait(step / STAGES); }

    __device__ void release(u32 step) const {
        if (threadIdx.x % WARP == 0 && atomicAdd(finished_warps + step % STAGES, 1) % WARPS == WARPS - 1)
            fetch(step + STAGES);
        __syncwarp();
    }
};

// Starts the products of an octet of each unit, and waits for those of the octet before.
__device__ inline void multiply(const F16Unit<Format> (&units)[4], int octet, u32 stage, Sums& sums) {
    uint4 octets[4];
    UNROLL for (int r = 0; r < 4; r++) octets[r] = units[r].octet(octet);
    wgmma_fence();
    const u32 values = stage + octet / 2 * SLAB_BYTES + octet % 2 * 64;
    UNROLL for (int half = 0; half < 2; half++)
        UNROLL for (int m = 0; m < 2; m++)
            UNROLL for (int t = 0; t < OCTETS; t += 8) {
                const auto part = half ? second_half : first_half;
                wgmma(sums + t, m, part(octets[2 * m]), part(octets[2 * m + 1]), values + 8 * t * SLAB_PITCH + 32 * half);
            }
    wgmma_commit();
    wgmma_wait<1>();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm_wgmma(Arguments arguments) {
    const MatmulParams& matmul = arguments.matmul;
    const TileWeights weights = {rows_from<TILE_ROWS>(matmul, blockIdx.y), matmul.columns};
    const int first_chunk = weights.first_chunk(blockIdx.z), end_chunk = weights.first_chunk(blockIdx.z + 1);
    const int first_step = first_chunk * STEPS_PER_CHUNK, first_token = blockIdx.x * TOKENS;
    const u32 slab_bytes = matmul.tokens * SLAB_PITCH;
    const OperandRing ring = {(shared_address(dynamic_shared()) + 2 * WEIGHT_BUFFER_BYTES + 1023) & ~1023u,
                              arguments.operand + u64(STEP_SLABS * first_step) * slab_bytes + first_token * SLAB_PITCH,
                              slab_bytes, u32(min(TOKENS, matmul.tokens - first_token) * SLAB_PITCH),
                              u32((end_chunk - first_chunk) * STEPS_PER_CHUNK)};
    auto buffer = [](int chunk) { return dynamic_shared() + (chunk & 1) * WEIGHT_BUFFER_BYTES; };
    auto fetch_weights = [&](int chunk) {
        if (chunk < end_chunk) weights.fetch<WARP>(buffer(chunk), chunk);
        cp_async_commit();
    };

    pdl_launch_dependents();
    fetch_weights(first_chunk);
    fetch_weights(first_chunk + 1);
    if (threadIdx.x < STAGES) arrived[threadIdx.x].init(), finished_warps[threadIdx.x] = 0;
    __syncthreads();
    pdl_wait();
    if (threadIdx.x < STAGES) ring.fetch(threadIdx.x);

    Sums sums = {};
    auto pin_sums = [&] {
        UNROLL for (int i = 0; i < 8 * OCTETS; i++) pin(sums[i / 8][i / 4 % 2][i % 4]);
    };
    pin_sums();
#pragma unroll 1
    for (u32 step = 0; step < ring.steps; step++) {
        const int chunk = first_chunk + step / STEPS_PER_CHUNK;
        cp_async_wait<1>();
        __syncwarp();
        F16Unit<Format> units[4];
        weights.read(buffer(chunk), first_step + step, units);
        ring.wait(step);
        UNROLL for (int octet = 0; octet < 4; octet++) {
            multiply(units, octet, ring.stage(step), sums);
            if (octet == 0 && step) ring.release(step - 1);
            if (octet == LAST_READ && (step + 1) % STEPS_PER_CHUNK == 0) __syncwarp(), fetch_weights(chunk + 2);
        }
    }
    wgmma_wait<0>();
    pin_sums();
    if (gridDim.z == 1 || reduce_split_k(arguments, sums)) write_out(arguments, weights.piece, first_token, sums);
}
