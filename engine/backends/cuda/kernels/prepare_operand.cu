// Computes a lazy operand, one block per token: in F32, or with TO_F16 in F16 for a GEMM.
#include "operand.cuh"
#include "slabs.cuh"

#ifndef IN_SLABS
#define IN_SLABS 0
#endif

constexpr int THREADS = WARPS * WARP;
constexpr int GEMM_K_STEP = 128;

struct Arguments {
    LazyOperand input;
    void* out;
    float* token_scales;
    const int* gather;  // the input's row for each row of the output, or null
};

extern "C" __global__ void __launch_bounds__(THREADS) prepare_operand(Arguments arguments) {
    __shared__ float warp_squares[WARP], warp_peaks[WARP];
    pdl_launch_dependents();
    pdl_wait();
    const int token = blockIdx.x, lane = threadIdx.x % WARP;
    const LazyOperand input = arguments.input.of_token(arguments.gather ? arguments.gather[token] : token);
    const int places = TO_F16 ? divide_up(input.columns, GEMM_K_STEP) * GEMM_K_STEP : input.columns;

    // Calls `use` on each element, loading several at a time so that their latencies overlap.
    auto each_element = [&](auto use) {
        constexpr int AT_ONCE = 8;
        for (int first = threadIdx.x; first < places; first += AT_ONCE * THREADS) {
            float values[AT_ONCE], factors[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                int place = first + i * THREADS, column = IN_SLABS ? column_at(place) : place;
                values[i] = column < input.columns ? input.values[column] : 0;
                factors[i] = column < input.columns ? input.factors[column] : 0;
            }
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                int place = first + i * THREADS;
                if (place < places) use(place, values[i], input.combine(values[i], factors[i]));
            }
        }
    };

    float squares = 0, peak = 0;
    if (TO_F16 || input.op == RMS_NORM) {
        each_element([&](int, float value, float element) {
            squares += value * value;
            peak = fmaxf(peak, fabsf(element));
        });
        squares = warp_sum(squares), peak = warp_max(peak);
        if (lane == 0) warp_squares[threadIdx.x / WARP] = squares, warp_peaks[threadIdx.x / WARP] = peak;
        __syncthreads();
        squares = warp_sum(lane < WARPS ? warp_squares[lane] : 0);
        peak = warp_max(lane < WARPS ? warp_peaks[lane] : 0);
    }
    const float inv_rms = input.inv_rms(squares);

    if (TO_F16) {
        // Real models' activations overflow F16, so each token's largest magnitude is scaled to 2^14.
        const float scale = fmaxf(peak, 1e-30f) / 16384, inverse = 1 / scale;
        u16* out = static_cast<u16*>(arguments.out);
        each_element([&](int place, float, float element) {
            out[IN_SLABS ? slab_offset(place, token, gridDim.x) : u64(token) * places + place] =
                f32_to_f16(element * inverse);
        });
        if (threadIdx.x == 0) arguments.token_scales[token] = scale * inv_rms;
    } else {
        float* out = static_cast<float*>(arguments.out) + u64(token) * input.columns;
        each_element([&](int column, float, float element) { out[column] = element * inv_rms; });
    }
}
