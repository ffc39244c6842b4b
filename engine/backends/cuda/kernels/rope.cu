// RoPE on the QKV projection, fused with its bias, the QK norms and the write to the KV cache. One warp per
// head and token. The rotated pairs are INTERLEAVED, or half a head apart (NeoX).
#include "attention.cuh"

constexpr int PAIRS = HEAD_SIZE / 2, LANE_PAIRS = divide_up(PAIRS, WARP);
constexpr int QKV_HEADS = HEADS + 2 * KV_HEADS;

struct Arguments {
    AttentionParams attention;
    const float* qkv;
    const float* bias;  // may be null, as may the norms
    const float* query_norm;
    const float* key_norm;
    const double* inv_freq;  // for each pair, in cycles per position (radians / 2 pi)
    float epsilon;
    float score_scale;
};

extern "C" __global__ void __launch_bounds__(WARPS * WARP) rope(Arguments arguments) {
    const AttentionParams& attention = arguments.attention;
    const int token = blockIdx.y, head = blockIdx.x * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
    const float* norm = is_query ? arguments.query_norm : is_value ? nullptr : arguments.key_norm;
    auto each_element = [&](auto use) {
        UNROLL for (int i = 0; i < LANE_PAIRS; i++) {
            int pair = i * WARP + lane;
            UNROLL for (int side = 0; side < 2; side++)
                if (pair < PAIRS) use(i, side, INTERLEAVED ? 2 * pair + side : pair + side * PAIRS);
        }
    };

    pdl_launch_dependents();
    const u64 row = attention.batch->start + token;
    float sines[LANE_PAIRS], cosines[LANE_PAIRS];
    UNROLL for (int i = 0; i < LANE_PAIRS; i++) {
        // In float32 the angle at a late position would be wrong in its third digit.
        double cycles = is_value ? 0
                                 : attention.batch->positions()[token] *
                                       arguments.inv_freq[min(i * WARP + lane, PAIRS - 1)];
        sincospif(2 * float(cycles - rint(cycles)), &sines[i], &cosines[i]);
    }
    pdl_wait();
    if (head >= QKV_HEADS) return;

    float values[LANE_PAIRS][2], squares = 0;
    each_element([&](int i, int side, int element) {
        float value = arguments.qkv[(u64(token) * QKV_HEADS + head) * HEAD_SIZE + element];
        if (arguments.bias) value += arguments.bias[head * HEAD_SIZE + element];
        squares += value * value;
        values[i][side] = norm ? value * norm[element] : value;
    });
    float scale = norm ? rsqrtf(warp_sum(squares) / HEAD_SIZE + arguments.epsilon) : 1;
    if (is_query) scale *= 1.44269504f * arguments.score_scale;

    u16* cached = (is_value ? attention.cache.values : attention.cache.keys) + row * KV_WIDTH +
                  (head - HEADS) % KV_HEADS * HEAD_SIZE;
    each_element([&](int i, int side, int element) {
        float value =
            scale * (values[i][side] * cosines[i] + values[i][1 - side] * (side ? sines[i] : -sines[i]));
        if (is_query)
            attention.queries[u64(token) * QUERY_WIDTH + head * HEAD_SIZE + element] = value;
        else
            cached[element] = f32_to_f16(clamp_to_f16(value));
    });
}
