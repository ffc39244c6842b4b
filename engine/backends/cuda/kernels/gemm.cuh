// What the two GEMMs share. A block makes a tile of WARPS * 32 rows by TOKENS tokens. Raw blocks pass through
// shared memory, and each lane decodes whole units straight into the registers that the tensor cores read.
// Split-K: gridDim.z blocks share a tile's columns.
#pragma once
#include "matmul.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int TILE_ROWS = WARPS * 32;
constexpr int OCTETS = TOKENS / 8;
constexpr int K_STEP = 4 * UNIT;  // columns: a unit for each of the four lanes that share a row
// Weights are fetched in whole blocks.
constexpr int STEPS_PER_CHUNK = divide_up(Format::BLOCK_WEIGHTS, K_STEP);
constexpr int CHUNK_BYTES = bytes_of<Format>(STEPS_PER_CHUNK * K_STEP);
constexpr bool SKEWED = Format::QUANTIZED && Format::BLOCK_BYTES % 16;
constexpr int CHUNK_VECTORS = divide_up(CHUNK_BYTES + (SKEWED ? 14 : 0), 16);
static_assert(Format::BLOCK_BYTES % 2 == 0 || CHUNK_BYTES + 15 <= 16 * CHUNK_VECTORS, "an odd skew must fit");
constexpr int ROW_PITCH = 16 * (CHUNK_VECTORS | 1);  // odd, to spread the rows over the banks
constexpr int WEIGHT_BUFFER_BYTES = TILE_ROWS * ROW_PITCH;

struct Arguments {
    MatmulParams matmul;
    const u8* operand;
    const float* token_scales;
    float4* partials;
    u32* arrivals;
};

using Sums = float[OCTETS][2][4];

// A unit of weights, converted to F16 an octet (eight) at a time. A unit past the row's end is all zeros.
template <class F, bool = F::QUANTIZED>
struct F16Unit {
    u32 quants[8];
    F16x2 scale[2], bias[2];

    __device__ void read(const u8* chunk, u32 index, bool inside) {
        const Unit unit = decode_unit<F>(chunk, {index / 2, index % 2});
        UNROLL for (int i = 0; i < 8; i++) quants[i] = unit.quants[i] ^ (F::SIGNED_QUANTS ? 0x80808080 : 0);
        UNROLL for (int half = 0; half < 2; half++) {
            scale[half] = inside ? pack_f16(unit.scale[half], unit.scale[half]) : 0;
            bias[half] = inside && F::BIASED ? pack_f16(unit.bias[half], unit.bias[half]) : 0;
        }
    }

    __device__ uint4 octet(int index) const {
        // The bits 0x6400 | b are the F16 number 1024 + b.
        constexpr F16x2 ZERO = (0x6400 + (F::SIGNED_QUANTS ? 128 : F::ZERO)) * 0x10001u;
        auto pair = [&](int word, u32 bytes) {
            F16x2 quant = sub_f16x2(__byte_perm(quants[2 * index + word], 0x64646464, bytes), ZERO);
            return fma_f16x2(quant, scale[index / 2], bias[index / 2]);
        };
        return make_uint4(pair(0, 0x4140), pair(0, 0x4342), pair(1, 0x4140), pair(1, 0x4342));
    }
};

template <class F>
struct F16Unit<F, false> {
    const u8* weights;
    bool inside;

    __device__ void read(const u8* chunk, int index, bool is_inside) {
        weights = chunk + bytes_of<F>(index * UNIT), inside = is_inside;
    }

    __device__ uint4 octet(int index) const {
        uint4 stored = inside ? load<uint4>(weights + 16 * index) : uint4{};
        return make_uint4(F::to_f16x2(stored.x), F::to_f16x2(stored.y), F::to_f16x2(stored.z),
                          F::to_f16x2(stored.w));
    }
};

// A tile's weights. A buffer in shared memory holds one chunk of each row.
struct TileWeights {
    Piece piece;
    int columns;

    __device__ int row_bytes() const { return bytes_of<Format>(columns); }

    // Where the share of the block with this blockIdx.z starts.
    __device__ int first_chunk(int split) const { return divide_up(row_bytes(), CHUNK_BYTES) * split / gridDim.z; }

    // Rows past the end are clamped to the last one.
    __device__ u32 chunk_offset(int row, int chunk) const {
        return min(row, piece.rows - 1) * row_bytes() + chunk * CHUNK_BYTES;
    }

    // Each run of LANES threads fetches as many rows.
    template <int LANES>
    __device__ void fetch(u8* buffer, int chunk) const {
#pragma unroll 1
        for (u32 i = 0; i < CHUNK_VECTORS; i++) {
            const u32 index = i * LANES + threadIdx.x % LANES, offset = index % CHUNK_VECTORS * 16;
            const u32 row = (LANES < THREADS ? threadIdx.x / LANES * LANES : 0) + index / CHUNK_VECTORS;
            cp_async(buffer + row * ROW_PITCH + offset, piece.weights + ((chunk_offset(row, chunk) & ~15u) + offset));
        }
    }

    // Lane 4g + t reads a step's unit t, in rows g, g + 8, g + 16 and g + 24 of its warp's.
    __device__ void read(const u8* buffer, int step, F16Unit<Format> (&units)[4]) const {
        const int group = threadIdx.x % WARP / 4, unit = threadIdx.x % 4, chunk = u32(step) / STEPS_PER_CHUNK;
        const bool inside = STEPS_PER_CHUNK > 1 || step * K_STEP + unit * UNIT < columns;
        UNROLL for (int r = 0; r < 4; r++) {
            int row = threadIdx.x / WARP * 32 + 8 * r + group;
            int skew = SKEWED ? chunk_offset(row, chunk) % 16 : 0;
            units[r].read(buffer + row * ROW_PITCH + skew, u32(step) % STEPS_PER_CHUNK * 4 + unit, inside);
        }
    }
};

// Returns true in the last block of a tile to finish, which then holds the whole sums.
__device__ inline bool reduce_split_k(const Arguments& arguments, Sums& sums) {
    constexpr int VECTORS = 2 * OCTETS;
    const int tile = blockIdx.y * gridDim.x + blockIdx.x;
    float4* partials = arguments.partials + tile * gridDim.z * VECTORS * THREADS + threadIdx.x;
    UNROLL for (int i = 0; i < VECTORS; i++) {
        float (&sum)[4] = sums[i / 2][i % 2];
        partials[(blockIdx.z * VECTORS + i) * THREADS] = make_float4(sum[0], sum[1], sum[2], sum[3]);
        sum[0] = sum[1] = sum[2] = sum[3] = 0;
    }
    if (!arrives_last(arguments.arrivals + tile, gridDim.z)) return false;
#pragma unroll(divide_up(4, OCTETS))
    for (int split = 0; split < gridDim.z; split++) {
        UNROLL for (int i = 0; i < VECTORS; i++) {
            float (&sum)[4] = sums[i / 2][i % 2];
            float4 part = partials[(split * VECTORS + i) * THREADS];
            sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
        }
    }
    return true;
}

// Several loads come before their stores, or each would wait for the one before it.
__device__ inline void write_out(const Arguments& arguments, Piece piece, int first_token, Sums& sums) {
    const MatmulParams& matmul = arguments.matmul;
    const int first_row = threadIdx.x / WARP * 32 + threadIdx.x % WARP / 4;
    constexpr int AT_ONCE = OCTETS < 2 ? 2 : 4;  // tokens
    UNROLL for (int first = 0; first < 2 * OCTETS; first += AT_ONCE) {
        auto each_sum = [&](auto use) {
            UNROLL for (int t = first; t < first + AT_ONCE; t++) {
                const int token = first_token + t / 2 * 8 + threadIdx.x % 4 * 2 + t % 2;
                float* out = matmul.out + u64(token) * matmul.width + piece.first_output + first_row;
                UNROLL for (int r = 0; r < 4; r++)
                    if (token < matmul.tokens && first_row + 8 * r < piece.rows)
                        use(sums[t / 2][r / 2][r % 2 * 2 + t % 2], token, out[8 * r]);
            }
        };
        each_sum([&](float& sum, int token, const float& out) {
            sum = fmaf(sum, arguments.token_scales[token], matmul.add ? out : 0);
        });
        each_sum([&](float& sum, int, float& out) { out = sum; });
    }
}
