// Measures the VRAM's read bandwidth, which is the roofline for decoding.
#include "common.cuh"

constexpr int THREADS = 256, VECTORS = 8;  // a block reads 32 KiB

struct Arguments {
    uint4* memory;
};

extern "C" __global__ void __launch_bounds__(THREADS) read_memory(Arguments arguments) {
    uint4* from = arguments.memory + u64(blockIdx.x) * THREADS * VECTORS + threadIdx.x;
    u32 mixed = 0;
    UNROLL for (int i = 0; i < VECTORS; i++) {
        uint4 vector = from[i * THREADS];
        mixed += vector.x ^ vector.y ^ vector.z ^ vector.w;
    }
    if (mixed == 1) from->x = 0;  // hardly ever, but the compiler must keep the loads
}
