// F16 GEMM on any card's tensor cores, for prefill and other batches.
#include "gemm.cuh"

constexpr int TOKEN_PITCH = 2 * K_STEP;

// A block's tile, and its two buffers each for the weights and the operand.
struct Tile {
    TileWeights weights;
    const u8* operand;
    int tokens;
    int token_bytes;

    __device__ static u8* weight_buffer(int chunk) { return dynamic_shared() + (chunk & 1) * WEIGHT_BUFFER_BYTES; }

    __device__ static u8* operand_buffer(int step) {
        return dynamic_shared() + 2 * WEIGHT_BUFFER_BYTES + (step & 1) * TOKENS * TOKEN_PITCH;
    }

    // Swizzled so that the eight lanes that read together hit different banks.
    __device__ static int octet_offset(int token, int unit, int octet) {
        return token * TOKEN_PITCH + 16 * (4 * (octet ^ (token & 1)) + unit);
    }

    __device__ void fetch_weights(int chunk) const { weights.fetch<THREADS>(weight_buffer(chunk), chunk); }

    // Tokens past the end are clamped to the last one.
    __device__ void fetch_operand(int step) const {
        UNROLL for (int i = 0; i < divide_up(16 * TOKENS, THREADS); i++) {
            int token = i * (THREADS / 16) + threadIdx.x / 16, vector = threadIdx.x % 16;
            u32 offset = min(token, tokens - 1) * token_bytes + step * TOKEN_PITCH + 16 * vector;
            if (token < TOKENS)
                cp_async(operand_buffer(step) + octet_offset(token, vector / 4, vector % 4),
                           operand + offset);
        }
    }

    __device__ void accumulate(int step, Sums& sums) const {
        const int group = threadIdx.x % WARP / 4, unit = threadIdx.x % 4;
        F16Unit<Format> units[4];
        weights.read(weight_buffer(u32(step) / STEPS_PER_CHUNK), step, units);
        UNROLL for (int octet = 0; octet < 4; octet++) {
            uint4 octets[4];
            UNROLL for (int r = 0; r < 4; r++) octets[r] = units[r].octet(octet);
            const u8* values = operand_buffer(step) + octet_offset(group, unit, octet);
            UNROLL for (int t = 0; t < OCTETS; t++) {
                uint4 b = load<uint4>(values + 8 * t * TOKEN_PITCH);
                UNROLL for (int m = 0; m < 2; m++)
                    mma(sums[t][m], first_half(octets[2 * m]), first_half(octets[2 * m + 1]),
                        first_half(b));
                UNROLL for (int m = 0; m < 2; m++)
                    mma(sums[t][m], second_half(octets[2 * m]), second_half(octets[2 * m + 1]),
                        second_half(b));
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) gemm_f16(Arguments arguments) {
    MatmulParams& matmul = arguments.matmul;
    const int first_token = GROUPED ? 0 : blockIdx.x * TOKENS;
    const int token_bytes = divide_up(matmul.columns, K_STEP) * TOKEN_PITCH;
    if (GROUPED) {  // a group has at most TOKENS rows
        pdl_wait();
        const u64 first_row = enter_group(matmul, blockIdx.x);
        arguments.operand += first_row * token_bytes, arguments.token_scales += first_row;
    }
    const Tile tile = {{rows_from<TILE_ROWS>(matmul, blockIdx.y), matmul.columns},
                       arguments.operand + u64(first_token) * token_bytes, matmul.tokens - first_token,
                       token_bytes};
    const int first_chunk = tile.weights.first_chunk(blockIdx.z), end_chunk = tile.weights.first_chunk(blockIdx.z + 1);
    const int end_step = end_chunk * STEPS_PER_CHUNK;

    pdl_launch_dependents();
    tile.fetch_weights(first_chunk);
    pdl_wait();
    tile.fetch_operand(first_chunk * STEPS_PER_CHUNK);
    cp_async_commit();

    Sums sums = {};
#pragma unroll 1
    for (int step = first_chunk * STEPS_PER_CHUNK; step < end_step; step++) {
        const int chunk = u32(step) / STEPS_PER_CHUNK;
        const bool new_chunk = step == chunk * STEPS_PER_CHUNK;
        if (new_chunk)
            cp_async_wait<0>();
        else
            cp_async_wait<1>();  // the next chunk's weights may still be on their way
        __syncthreads();
        if (step + 1 < end_step) tile.fetch_operand(step + 1);
        cp_async_commit();
        if (new_chunk && chunk + 1 < end_chunk) tile.fetch_weights(chunk + 1);
        cp_async_commit();
        tile.accumulate(step, sums);
    }
    if (gridDim.z == 1 || reduce_split_k(arguments, sums))
        write_out(arguments, tile.weights.piece, first_token, sums);
}
