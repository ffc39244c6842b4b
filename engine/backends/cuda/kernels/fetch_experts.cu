// Waits for the host's answers, copies the missing experts from pinned RAM, and writes the table of groups.
// A kernel reads over PCIe about as fast as the copy engine does, and it can be part of the graph.
#include "mailbox.cuh"
#include "operand.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int AT_ONCE = 4;
constexpr u64 PAGE_BYTES = 4096;

struct Arguments {
    Mailbox mailbox;
    Group* groups;
    LazyOperand input;
    int used;
};

// The host refills its slots, so no cache of the GPU may keep their bytes.
__device__ inline void replace(uint4* slot, const uint4* source, uint4* spill, int vectors) {
    const int stride = gridDim.x * THREADS;
    for (int first = blockIdx.x * THREADS + threadIdx.x; first < vectors; first += AT_ONCE * stride) {
        uint4 arrived[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            if (first + i * stride < vectors) arrived[i] = __ldcv(source + first + i * stride);
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            if (spill && first + i * stride < vectors) __stwt(spill + first + i * stride, __ldcg(slot + first + i * stride));
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            if (first + i * stride < vectors) slot[first + i * stride] = arrived[i];
    }
    if (spill) __threadfence_system();
}

__device__ inline void send_operand(const Mailbox& mailbox, const LazyOperand& input) {
    __shared__ float warp_squares[WARPS];
    float squares = 0;
    for (int column = threadIdx.x; column < input.columns; column += THREADS)
        squares += input.values[column] * input.values[column];
    squares = warp_sum(squares);
    if (threadIdx.x % WARP == 0) warp_squares[threadIdx.x / WARP] = squares;
    __syncthreads();
    const float inv_rms = input.inv_rms(warp_sum(threadIdx.x % WARP < WARPS ? warp_squares[threadIdx.x % WARP] : 0));
    for (int column = threadIdx.x; column < input.columns; column += THREADS)
        mailbox.operand[column] = input.combine(input.values[column], input.factors[column]) * inv_rms;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();
        mailbox.letters->operand_ready[0] = 1;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) fetch_experts(Arguments arguments) {
    __shared__ u64 answers[MAX_USED][ANSWER_WORDS];
    const Mailbox& mailbox = arguments.mailbox;
    const int used = arguments.used;
    pdl_launch_dependents();
    pdl_wait();

    u64 word = 1;
    if (threadIdx.x < used * ANSWER_WORDS) {
        word = mailbox.await(mailbox.letters->answers[threadIdx.x], mailbox.relay->answers[threadIdx.x]);
        answers[threadIdx.x / ANSWER_WORDS][threadIdx.x % ANSWER_WORDS] = word & ~1ull;
    }
    const bool answered = __syncthreads_and(word != CALLED_OFF);
    if (blockIdx.x == 0 && threadIdx.x < used) {
        Group group = {{}, int(threadIdx.x), answered && answers[threadIdx.x][0]};
        UNROLL for (int i = 0; i < SLICES; i++) group.slices[i] = reinterpret_cast<const u8*>(answers[threadIdx.x][i]);
        arguments.groups[threadIdx.x] = group;
    }
    if (!answered) return;

    if (mailbox.operand && blockIdx.x == gridDim.x - 1 && __syncthreads_or(threadIdx.x < used && !answers[threadIdx.x][0]))
        send_operand(mailbox, arguments.input);
    for (int n = 0; n < used; n++) {
        if (!answers[n][SLICES]) continue;
        // The gate starts in its slot's first page.
        replace(reinterpret_cast<uint4*>(answers[n][0] / PAGE_BYTES * PAGE_BYTES),
                reinterpret_cast<const uint4*>(answers[n][SLICES]), reinterpret_cast<uint4*>(answers[n][SLICES + 1]),
                mailbox.slot_bytes / sizeof(uint4));
    }
}
