// The instructions that only sm_90a has, or that only the kernel for it uses.
#pragma once
#include "common.cuh"

__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Counts the bytes of bulk copies. Each use is one `expect`, and then copies of that many bytes in all.
struct CopyBarrier {
    u64 state;

    __device__ void init() {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(shared_address(this))
                     : "memory");
    }

    __device__ void expect(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    // From global to shared memory. All three are multiples of 16.
    __device__ void copy(u32 to, const u8* from, u32 bytes) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                     "l"(from), "r"(bytes), "r"(shared_address(this))
                     : "memory");
    }

    // Uses are numbered from 0.
    __device__ void wait(u32 use) {
        asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     "@!done bra AGAIN; }" ::"r"(shared_address(this)), "r"(use & 1)
                     : "memory");
    }
};

// Before the first `wgmma` that reads registers which were just written.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int NEWEST>
__device__ inline void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(NEWEST) : "memory");
}

// Keeps the compiler from moving a use of a sum across a wait.
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// Starts `mma` for eight octets of tokens, in four warps at once. `b` is the shared address of the first
// token's 16 terms in a slab (see slabs.cuh), which starts at a multiple of 1024.
__device__ inline void wgmma(float (*sums)[2][4], int m, uint2 upper, uint2 lower, u32 b) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, OCTET_PITCH = u64(1024 / 16) << 32, UNUSED_PITCH = 1 << 16;
#define OCTET(t) "+f"(sums[t][m][0]), "+f"(sums[t][m][1]), "+f"(sums[t][m][2]), "+f"(sums[t][m][3])
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
        "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
        : OCTET(0), OCTET(1), OCTET(2), OCTET(3), OCTET(4), OCTET(5), OCTET(6), OCTET(7)
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y),
          "l"(SWIZZLE_128 | OCTET_PITCH | UNUSED_PITCH | (b & 0x3ffff) / 16));
#undef OCTET
}
