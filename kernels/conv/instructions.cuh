// The instructions that C++ has no words for: asynchronous copies, tensor-core products, and rounding in pairs.
#pragma once
#include "conv/tile.cuh"

DEVICE u8* shared_memory() {
    extern __shared__ __align__(128) u8 shared[];
    return shared;
}
DEVICE u32 shared_base() { return u32(__cvta_generic_to_shared(shared_memory())); }

// Copies a chunk past the registers. With `bytes` 0 it reads nothing and writes zeros.
template <int TO = 0, int FROM = 0> DEVICE void copy_chunk(u32 target, const void* source, u32 bytes) {
    asm volatile("cp.async.cg.shared.global [%0+%3], [%1+%4], 16, %2;" ::"r"(target), "l"(source), "r"(bytes), "n"(TO), "n"(FROM)
                 : "memory");
}

// Once each thread has waited for its own copies, this lets all threads read them.
DEVICE void publish_copies() {
#if WARPGROUPS
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
}

// For a kernel with two buffers. After this, the one that was being filled is ready, and nobody reads the other.
DEVICE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    publish_copies();
}

#define MMA(SHAPE, TYPE) \
    asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE \
        ".f32 " \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};" \
        : "=f"(sum[0]), "=f"(sum[1]), "=f"(sum[2]), "=f"(sum[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(sum[0]), "f"(sum[1]), "f"(sum[2]), "f"(sum[3]))

// 16 rows by 8 columns. The last argument only chooses the type.
DEVICE void mma(float* sum, const u32* a, const u32* b, Half) { MMA("m16n8k16", "f16"); }
DEVICE void mma(float* sum, const u32* a, const u32* b, BFloat16) { MMA("m16n8k16", "bf16"); }
DEVICE void mma(float* sum, const u32* a, const u32* b, float) { MMA("m16n8k8", "tf32"); }

DEVICE void mma(double* sum, const double* a, double b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%8,%9,%10};"
        : "=d"(sum[0]), "=d"(sum[1]), "=d"(sum[2]), "=d"(sum[3])
        : "d"(a[0]), "d"(a[1]), "d"(b), "d"(sum[0]), "d"(sum[1]), "d"(sum[2]), "d"(sum[3]));
#else
#pragma unroll
    for (int i = 0; i < 2; i++)
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+d"(sum[2 * i]), "+d"(sum[2 * i + 1])
            : "d"(a[i]), "d"(b));
#endif
}

DEVICE u32 pair_of(float low, float high, Half) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}
DEVICE u32 pair_of(float low, float high, BFloat16) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}
