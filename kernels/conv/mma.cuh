// One warp's product of 16 rows by 16 columns over one unit, in each kind of arithmetic (MATH).
//
// With g = lane / 4 and t = lane % 4, a thread holds part t of rows g and g + 8 of either operand. Its sum number
// 4 j + 2 i + e belongs to row g + 8 i and column 8 j + 2 t + e.
#pragma once
#include "conv/instructions.cuh"

#define MATH_HALF 0  // float16 or bfloat16, summed in float32
#define MATH_TF32 1  // float32 rounded to TF32
#define MATH_SPLIT 2  // float32 as three TF32 products
#define MATH_DOUBLE 3  // float64, or float32 widened to it
#define MATH_SINGLE 4  // float32 without tensor cores

constexpr bool STRICT = MATH != MATH_HALF && MATH != MATH_TF32;
// Tensor cores cut their float32 sums towards zero, so the error of a chain of products grows with its length. Longer
// sums are made of several chains, whose results are added with ordinary rounding. The planner knows this number too.
constexpr int CHAIN_PRODUCTS = 4096;
constexpr int FRAGMENT = 16;  // rows

enum Side { LEFT, RIGHT };

template <class Element> struct FragmentOf {
    u32 at[4];
};
template <> struct FragmentOf<double> {
    double at[2];
};
using Fragment = FragmentOf<T>;

// Where this lane starts reading a fragment. The instructions want the two sides' registers in different orders.
template <class Layout, Side SIDE> DEVICE u32 fragment_offset(u32 lane) {
    if (sizeof(T) == 8) return Layout::at(lane / 4, lane / 2 % 2) + lane % 2 * 8;
    return SIDE == LEFT ? Layout::at(lane % 16, lane / 16) : Layout::at(lane % 8 + lane / 16 * 8, lane / 8 % 2);
}

template <int OFFSET> DEVICE void load_shared(u32& value, u32 address) {
    asm volatile("ld.shared.b32 %0, [%1+%2];" : "=r"(value) : "r"(address), "n"(OFFSET) : "memory");
}
template <int OFFSET> DEVICE void load_shared(double& value, u32 address) {
    asm volatile("ld.shared.f64 %0, [%1+%2];" : "=d"(value) : "r"(address), "n"(OFFSET) : "memory");
}

template <int OFFSET, class Element> DEVICE void load(FragmentOf<Element>& to, u32 address) {
    if constexpr (sizeof(Element) == 8) {
        load_shared<OFFSET>(to.at[0], address), load_shared<OFFSET + 8 * CHUNK_BYTES>(to.at[1], address);
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4+%5];"
                     : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3])
                     : "r"(address), "n"(OFFSET)
                     : "memory");
    }
}

// The same for a right side whose rows in shared memory run along the reduction; its 16 columns span whole units.
template <class Layout> DEVICE u32 transposed_offset(u32 lane) {
    if (sizeof(T) == 2) return Layout::at(lane % 16, lane / 16);
    return Layout::at(lane % 4, lane / 4 / CHUNK) + lane / 4 % CHUNK * sizeof(T);
}

template <class Layout, int OFFSET, class Element> DEVICE void load_transposed(FragmentOf<Element>& to, u32 address) {
    if constexpr (sizeof(Element) == 2) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4+%5];"
                     : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3])
                     : "r"(address), "n"(OFFSET)
                     : "memory");
    } else if constexpr (sizeof(Element) == 4) {
        unrolled<4>([&](auto i) { load_shared<OFFSET + i / 2 * Layout::BYTES + i % 2 * 4 * CHUNK_BYTES>(to.at[i], address); });
    } else {
        unrolled<2>([&](auto i) { load_shared<OFFSET + i * 2 * Layout::BYTES>(to.at[i], address); });
    }
}

DEVICE void add_keeping_loss(float& sum, float& lost, float term) {
    const float rounded = sum + term;
    lost += term - (rounded - sum);
    sum = rounded;
}

// Each arithmetic offers an Operand made from a Fragment, and Sums with add(left, right), end_stage() and total(i).
#if MATH == MATH_HALF || MATH == MATH_TF32

using Real = float;
using Operand = Fragment;
DEVICE Operand operand(const Fragment& fragment) { return fragment; }

struct Sums {
    float at[8];
    DEVICE void add(const Operand& a, const Operand& b) { mma(at, a.at, b.at, T{}), mma(at + 4, a.at, b.at + 2, T{}); }
    DEVICE void end_stage() {}
    DEVICE float total(int i) const { return at[i]; }
};

#elif MATH == MATH_SPLIT

using Real = float;
struct Operand {
    u32 head[4], tail[4];
};

// The head is the value rounded to TF32: grown by about half of its last place, then cut. Growing towards zero keeps
// the largest numbers finite. The tail is the rest, of which tensor cores ignore the last bit or two.
DEVICE Operand operand(const Fragment& fragment) {
    Operand split;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float value = __uint_as_float(fragment.at[i]);
        split.head[i] = __float_as_uint(__fmul_rz(value, 1 + 0x1.6ap-12f)) & 0xffffe000;
        split.tail[i] = __float_as_uint(value - __uint_as_float(split.head[i]));
    }
    return split;
}

// Tensor cores cut as they add, so they sum the heads of one unit only. The tail of an infinity means nothing, so
// products with tails are kept apart, and count only where the heads' sum is finite.
struct Sums {
    float at[8], recent[8], small[8];
    DEVICE void add(const Operand& a, const Operand& b) {
#pragma unroll
        for (int j = 0; j < 2; j++) {
            float heads[4] = {};
            mma(small + 4 * j, a.tail, b.head + 2 * j, float{});
            mma(heads, a.head, b.head + 2 * j, float{});
            mma(small + 4 * j, a.head, b.tail + 2 * j, float{});
#pragma unroll
            for (int i = 0; i < 4; i++) recent[4 * j + i] += heads[i];
        }
    }
    DEVICE void end_stage() {
#pragma unroll
        for (int i = 0; i < 8; i++) add_keeping_loss(at[i], small[i], recent[i]), recent[i] = 0;
    }
    DEVICE float total(int i) const { return isfinite(at[i]) ? at[i] + small[i] : at[i]; }
};

#elif MATH == MATH_SINGLE

using Real = float;
using Operand = Fragment;
DEVICE Operand operand(const Fragment& fragment) { return fragment; }

// Each thread fetches the rest of its rows and columns from the lanes that hold them.
struct Sums {
    float at[8], lost[8];
    DEVICE void add(const Operand& a, const Operand& b) {
        const u32 g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        const auto fetch = [](u32 bits, u32 row, int k) { return __uint_as_float(__shfl_sync(ALL_LANES, bits, 4 * row + k % 4)); };
        float unit[8] = {};
        unrolled<UNIT>([&](int k) {
            const float rows[2] = {fetch(a.at[k / 4 * 2], g, k), fetch(a.at[k / 4 * 2 + 1], g, k)};
            unrolled<4>([&](int c) {
                const float column = fetch(b.at[c / 2 * 2 + k / 4], 2 * t + c % 2, k);
                unrolled<2>([&](int i) { unit[c / 2 * 4 + 2 * i + c % 2] += rows[i] * column; });
            });
        });
        unrolled<8>([&](int i) { add_keeping_loss(at[i], lost[i], unit[i]); });
    }
    DEVICE void end_stage() {}
    DEVICE float total(int i) const { return isfinite(at[i]) ? at[i] + lost[i] : at[i]; }
};

#else

using Real = double;
constexpr int DEPTH = UNIT / 4;  // instructions to a unit
struct Operand {
    double at[2 * DEPTH];
};

DEVICE double widened(u32 bits) { return __uint_as_float(bits); }
DEVICE double widened(double value) { return value; }
DEVICE Operand operand(const Fragment& fragment) {
    Operand wide;
#pragma unroll
    for (int i = 0; i < 2 * DEPTH; i++) wide.at[i] = widened(fragment.at[i]);
    return wide;
}

struct Sums {
    double at[8];
    DEVICE void add(const Operand& a, const Operand& b) {
#pragma unroll
        for (int k = 0; k < DEPTH; k++) mma(at, a.at + 2 * k, b.at[k]), mma(at + 4, a.at + 2 * k, b.at[DEPTH + k]);
    }
    DEVICE void end_stage() {}
    DEVICE double total(int i) const { return at[i]; }
};

#endif

template <int A, int B, int C, class Visit> DEVICE void for_sums(Sums (&sums)[A][B][C], Visit&& visit) {
    unrolled<A * B * C>([&](int i) { visit(sums[i / (B * C)][i / C % B][i % C]); });
}

// A block's warps form a WARPS_M x WARPS_N grid. Down the rows they take fragments in turn, as wgmma does.
constexpr int THREADS = WARPS_M * WARPS_N * WARP;
constexpr int ROW_STEP = WARPS_M * FRAGMENT;
constexpr int FRAGMENTS_M = TILE_M / ROW_STEP, FRAGMENTS_N = TILE_N / (WARPS_N * FRAGMENT);
static_assert(FRAGMENTS_M * ROW_STEP == TILE_M && FRAGMENTS_N * WARPS_N * FRAGMENT == TILE_N, "warps must fill the tile");
