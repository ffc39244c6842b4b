// Matmul in F32, one warp per ROWS rows and TOKENS tokens. It is the reference for the quantized GEMV and the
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
    const Piece piece = rows_from<ROWS>(matmul, blockIdx.x * WARPS + threadIdx.x / WARP);
    const int row_bytes = bytes_of<Format>(matmul.columns);
    pdl_launch_dependents();
    if (FUSED_NORM && piece.rows > 0) {
        for (int offset = 128 * lane; offset < row_bytes; offset += 128 * WARP)
            prefetch(piece.weights + offset);
        if (threadIdx.x < matmul.columns / 32) prefetch(input.factors + 32 * threadIdx.x);
    }
    pdl_wait();
    if (piece.rows <= 0) return;

    float sums[ROWS][TOKENS] = {}, squares = 0;
#pragma unroll(SPAN * TOKENS <= 8 ? 4 : 1)
    for (int index = lane; index < spans; index += WARP) {
        Span<float> weights[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++)
            weights[r] = read_weights<Format>(piece.weights + min(r, piece.rows - 1) * row_bytes, index);
        UNROLL for (int t = 0; t < TOKENS; t++) {
            u64 token = min(first_token + t, matmul.tokens - 1);
            Span<float> values = reinterpret_cast<const Span<float>*>(input.values)[token * spans + index];
            if (FUSED_NORM) {
                const Span<float> factors = reinterpret_cast<const Span<float>*>(input.factors)[index];
                UNROLL for (int i = 0; i < SPAN; i++)
                    squares += values.at[i] * values.at[i], values.at[i] *= factors.at[i];
            }
            UNROLL for (int r = 0; r < ROWS; r++) {
                UNROLL for (int i = 0; i < SPAN; i++)
                    sums[r][t] = fmaf(weights[r].at[i], values.at[i], sums[r][t]);
            }
        }
    }
    float sum = 0;  // each lane keeps one
    UNROLL for (int i = 0; i < ROWS * TOKENS; i++) {
        const float total = warp_sum(sums[i % ROWS][i / ROWS]);
        if (lane == i) sum = total;
    }
    if (FUSED_NORM) sum *= input.inv_rms(warp_sum(squares));
    const int row = lane % ROWS, token = first_token + lane / ROWS;
    float* out = matmul.out + u64(token) * matmul.width + piece.first_output + row;
    if (lane < ROWS * TOKENS && row < piece.rows && token < matmul.tokens)
        *out = matmul.add ? *out + sum : sum;
}
