// Types and helpers that all kernels share. It includes none of CUDA's headers, which keeps compiling quick.
//
// Upper-case names that a kernel uses but does not define are constants given at compile time; T is the element type.
// Dimension letters: N samples, C input channels, K filters, D H W depth, height and width.
#pragma once

using i8 = signed char;
using i16 = short;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

// A grid-stride loop, launched by Kernel.for_each.
#define FOR_EACH(index, count) \
    for (i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x; index < (count); index += i64(gridDim.x) * blockDim.x)

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

// The half types only store. Arithmetic converts them to float: `T(Acc(x) + 1)`.
struct Half {
    u16 bits;
    Half() = default;
    DEVICE explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    DEVICE explicit operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

struct BFloat16 {
    u16 bits;
    BFloat16() = default;
    DEVICE explicit BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
        const u32 word = __float_as_uint(value);
        bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;  // to nearest, ties to even
#endif
    }
    DEVICE explicit operator float() const { return __uint_as_float(u32(bits) << 16); }
};

template <class Real> struct alignas(2 * sizeof(Real)) Complex {
    Real real, imag;
    DEVICE Complex& operator+=(Complex other) { return real += other.real, imag += other.imag, *this; }
};
using Complex64 = Complex<float>;
using Complex128 = Complex<double>;

// The type that sums are kept in.
template <class Element> struct AccumulatorOf {
    using Type = Element;
};
template <> struct AccumulatorOf<Half> {
    using Type = float;
};
template <> struct AccumulatorOf<BFloat16> {
    using Type = float;
};
#ifdef T
using Acc = AccumulatorOf<T>::Type;
#endif

// One access to several elements. Arrays start at a multiple of 16 bytes.
template <class Element, int COUNT> struct alignas(sizeof(Element) * COUNT) Pack {
    Element at[COUNT];
};

// Tells the compiler that all lanes agree. The value can then stay in a uniform register, and a branch on it need not
// provide for a divided warp.
template <class Number> DEVICE Number same_in_warp(Number value) { return __shfl_sync(ALL_LANES, value, 0); }

// Every lane gets the sum, added in a fixed order.
template <class Number> DEVICE Number warp_sum(Number value) {
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <class Real> DEVICE Complex<Real> warp_sum(Complex<Real> value) { return {warp_sum(value.real), warp_sum(value.imag)}; }

// Every thread of a one-dimensional block of whole warps gets the sum, added in a fixed order.
template <class Number> DEVICE Number block_sum(Number value) {
    __shared__ Number warp_sums[WARP];
    const int lane = threadIdx.x % WARP;
    value = warp_sum(value);
    __syncthreads();  // an earlier call may still be reading
    if (lane == 0) warp_sums[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / WARP ? warp_sums[lane] : Number{});
}

// 0 <= coordinate < size, in one comparison.
DEVICE bool inside(int coordinate, int size) { return u32(coordinate) < u32(size); }
