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
        const auto each_vector = [&](auto use) {
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                if (first + i * stride < vectors) use(i, first + i * stride);
        };
        uint4 arrived[AT_ONCE];
        if (source) each_vector([&](int i, int at) { arrived[i] = __ldcv(source + at); });
        if (spill) each_vector([&](int, int at) { __stwt(spill + at, __ldcg(slot + at)); });
        if (source) each_vector([&](int i, int at) { slot[at] = arrived[i]; });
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
    const float inv_rms =
        input.inv_rms(warp_sum(threadIdx.x % WARP < WARPS ? warp_squares[threadIdx.x % WARP] : 0));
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

    const int index = threadIdx.x;
    bool answered = true;
    for (int round = 0, more = true; more; round++) {
        u64 word = WRITTEN;
        if (index < used * ANSWER_WORDS) {
            word =
                mailbox.await(mailbox.letters->answers[round][index], mailbox.relay->answers[round][index]);
            answers[index / ANSWER_WORDS][index % ANSWER_WORDS] = word & ~(WRITTEN | MORE_TO_COME);
        }
        if (!(answered = __syncthreads_and(word & WRITTEN))) break;
        if (mailbox.operand && round == 0 && blockIdx.x == gridDim.x - 1 &&
            __syncthreads_or(index < used && !answers[index][0]))
            send_operand(mailbox, arguments.input);
        for (int n = 0; n < used; n++) {
            const u64 source = answers[n][SLICES], spill = answers[n][SLICES + 1];
            const u64 slot = answers[n][0] / PAGE_BYTES * PAGE_BYTES;  // the gate starts in the first page
            if (source | spill)
                replace(reinterpret_cast<uint4*>(slot), reinterpret_cast<const uint4*>(source),
                        reinterpret_cast<uint4*>(spill), mailbox.slot_bytes / sizeof(uint4));
        }
        more = __syncthreads_or(word & MORE_TO_COME);
    }
    if (blockIdx.x == 0 && index < used) {
        Group group = {{}, index, answered && answers[index][0]};
        UNROLL for (int i = 0; i < SLICES; i++) group.slices[i] =
            reinterpret_cast<const u8*>(answers[index][i]);
        arguments.groups[index] = group;
    }
}
