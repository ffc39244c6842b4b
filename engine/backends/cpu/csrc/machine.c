// What this CPU can run, and how fast it reads memory.
#include "pool.h"
#include "simd.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

// An index into INSTRUCTION_SETS in library.py. Ask the portable library: the others may not even start.
EXPORT size_t best_instruction_set(void) {
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    int f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
    if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    int avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    return avx512 ? 2 : 1;
#else
    return 0;
#endif
}

// AMD's cores, but for Zen 4, which decodes a quarter to four fifths faster from many streams.
EXPORT bool prefers_one_stream(void) {
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    if (!__builtin_cpu_is("amd") || !__get_cpuid(1, &eax, &ebx, &ecx, &edx)) return false;
    unsigned family = (eax >> 8 & 15) + (eax >> 20 & 255);
    return !(family == 0x19 && __builtin_cpu_supports("avx512f"));  // Zen 3 has that family too
#else
    return false;
#endif
}

#define UNIT_BYTES 4096

typedef struct {
    size_t threads;
    const uint8_t *memory;
    size_t streams, stream_bytes;  // consecutive parts of the memory, which are read side by side
    size_t prefetch_bytes;         // how far ahead to ask for memory, or 0 to leave that to the CPU
} ReadMemoryOp;

static void read_unit(const void *job, size_t unit, size_t worker) {
    const ReadMemoryOp op = *(const ReadMemoryOp *)job;
    size_t end = smaller((unit + 1) * UNIT_BYTES, op.stream_bytes);
    for (size_t offset = unit * UNIT_BYTES; offset < end; offset += CACHE_LINE)
        for (size_t stream = 0; stream < op.streams; stream++) {
            const uint8_t *line = op.memory + stream * op.stream_bytes + offset;
            if (op.prefetch_bytes) prefetch(line, op.prefetch_bytes, L2);
            // One byte brings in its whole cache line.
            (void)*(const volatile uint8_t *)line;
        }
}

EXPORT void read_memory(const ReadMemoryOp *op) {
    run_parallel(read_unit, op, ceil_div(op->stream_bytes, UNIT_BYTES), op->threads);
}
