// Matmul in F32, one warp per row and TOKENS tokens. It is the reference for the quantized GEMV and the
// F16 GEMM, and the GEMV for unquantized weights. A lane takes SPAN consecutive weights at a time.
//
// With FUSED_NORM, for one token, it applies the operand's RMSNorm itself. That saves a router a launch.
#include "matmul.cuh"
#include "operand.cuh"

#ifndef FUSED_NORM
#define FUSED_NORM 0
#endif

struct Arguments {
    MatmulParams matmul;
    LazyOperand input;
};

template <class T>
struct alignas(SPAN == 1 ? sizeof(T) : 16) Span {
    T at[SPAN];
};

template <class F>
__device__ inline Span<float> read_weights(const u8* row, u32 index) {
    Span<float> weights;
    if constexpr (F::QUANTIZED) {
        Unit unit = decode_unit<F>(row, {index / 2, index % 2});
        UNROLL for (int i = 0; i < SPAN; i++) {
            int quant = static_cast<signed char>(unit.quants[i / 4] >> i % 4 * 8);
            weights.at[i] = unit.scale[i / 16] * (quant - F::ZERO) + unit.bias[i / 16];
        }
    } else {
        auto stored = reinterpret_cast<const Span<typename F::Bits>*>(row)[index];
        UNROLL for (int i = 0; i < SPAN; i++) weights.at[i] = F::to_f32(stored.at[i]);
    }
    return weights;
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP) matmul_f32(Arguments arguments) {
    MatmulParams& matmul = arguments.matmul;
    LazyOperand& input = arguments.input;
    if (GROUPED) {  // a group has at most TOKENS rows
        pdl_wait();
        input = input.of_token(enter_group(matmul, blockIdx.y));
        if (!matmul.tokens) return;
    }
    const int lane = threadIdx.x % WARP, first_token = GROUPED ? 0 : blockIdx.y * TOKENS;
    const int spans = matmul.columns / SPAN;
    const Piece row = rows_from<1>(matmul, blockIdx.x * WARPS + threadIdx.x / WARP);
    pdl_launch_dependents();
    if (FUSED_NORM && row.rows > 0) {
        for (int offset = 128 * lane; offset < bytes_of<Format>(matmul.columns); offset += 128 * WARP)
            prefetch(row.weights + offset);
        if (threadIdx.x < matmul.columns / 32) prefetch(input.factors + 32 * threadIdx.x);
    }
    pdl_wait();
    if (row.rows <= 0) return;

    float sums[TOKENS] = {}, squares = 0;
#pragma unroll(SPAN * TOKENS <= 8 ? 4 : 1)
    for (int index = lane; index < spans; index += WARP) {
        Span<float> weights = read_weights<Format>(row.weights, index);
        UNROLL for (int t = 0; t < TOKENS; t++) {
            u64 token = min(first_token + t, matmul.tokens - 1);
            Span<float> values = reinterpret_cast<const Span<float>*>(input.values)[token * spans + index];
            if (FUSED_NORM) {
                const Span<float> factors = reinterpret_cast<const Span<float>*>(input.factors)[index];
                UNROLL for (int i = 0; i < SPAN; i++)
                    squares += values.at[i] * values.at[i], values.at[i] *= factors.at[i];
            }
            UNROLL for (int i = 0; i < SPAN; i++) sums[t] += weights.at[i] * values.at[i];
        }
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
        float sum = warp_sum(sums[t]);
        if (FUSED_NORM) sum *= input.inv_rms(warp_sum(squares));
        float* out = matmul.out + u64(first_token + t) * matmul.width + row.first_output;
        if (lane == t && first_token + t < matmul.tokens) *out = matmul.add ? *out + sum : sum;
    }
}
