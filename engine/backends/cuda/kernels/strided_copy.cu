// A strided copy of 32-bit words, or an F32 add. Either side may be pinned host memory. It is a kernel
// because a small cudaMemcpy would queue behind the streamed weights.
#include "common.cuh"

struct Arguments {
    const u32* from;
    u32* to;
    int count;
    int columns;
    int from_pitch;  // words from row to row; 0 repeats one row
    int to_pitch;
    int add;
};

extern "C" __global__ void strided_copy(Arguments arguments) {
    pdl_launch_dependents();
    pdl_wait();
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= arguments.count) return;
    const u64 row = index / arguments.columns, column = index % arguments.columns;
    const u32 word = arguments.from[row * arguments.from_pitch + column];
    u32& to = arguments.to[row * arguments.to_pitch + column];
    to = arguments.add ? __float_as_uint(__uint_as_float(to) + __uint_as_float(word)) : word;
}
