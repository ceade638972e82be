// What the tile engine's kernels share: the unit of packed data, and numbering positions without dividing.
//
// A packed array is (units, positions, UNIT channels). One unit of one position fills a 32-byte memory sector, and is
// what one tensor-core instruction reduces over. Its two halves are the 16-byte chunks that threads copy.
#pragma once
#include "window.cuh"

constexpr int CHUNK_BYTES = 16, UNIT_BYTES = 32;
constexpr int CHUNK = CHUNK_BYTES / sizeof(T), UNIT = UNIT_BYTES / sizeof(T);
using Chunk = Pack<T, CHUNK>;

// A loop whose index is a constant expression, as the offset in an instruction must be.
template <int VALUE> struct Index {
    DEVICE constexpr operator int() const { return VALUE; }
};
template <int COUNT, int FIRST = 0, class Body> DEVICE void unrolled(Body&& body) {
    if constexpr (FIRST < COUNT) {
        body(Index<FIRST>{});
        unrolled<COUNT, FIRST + 1>(body);
    }
}

// Divides numbers below 2^31 by a multiplication.
struct Divisor {
    u32 value;
    u32 magic;
    u32 shift;
};
DEVICE u32 operator/(u32 number, const Divisor& by) { return (__umulhi(number, by.magic) + number) >> by.shift; }
DEVICE u32 operator%(u32 number, const Divisor& by) { return number - number / by * by.value; }

// Boxes of size (D, H, W), one after another, whose cells are numbered in one sequence.
struct Grid {
    Divisor size[3];
};

// A cell's number, and the numbers of the line, plane and box that hold it.
struct Cell {
    u32 number, line, plane, box;
    int d, h, w;

    DEVICE Cell(u32 number, const Grid& grid)
        : number(number), line(number / grid.size[W]), plane(line / grid.size[H]), box(plane / grid.size[D]),
          d(plane - box * grid.size[D].value), h(line - plane * grid.size[H].value), w(number - line * grid.size[W].value) {}

    // `carry` holds what the offset gains with each box, plane, line and cell, beyond what the smaller ones add.
    template <class Offset> DEVICE Offset offset(const Offset (&carry)[4]) const {
        return box * carry[0] + plane * carry[1] + line * carry[2] + number * carry[3];
    }
};

template <class> constexpr bool IS_POINTER = false;
template <class Element> constexpr bool IS_POINTER<Element*> = true;

// The same value, which the compiler must now keep instead of working it out again from its terms at each use.
template <class Value> DEVICE Value kept(Value value) {
    if constexpr (sizeof(Value) == 8) asm("" : "+l"(value));
    else asm("" : "+r"(value));
    if constexpr (IS_POINTER<Value>) __builtin_assume(__isGlobal(value));
    return value;
}

// The same value, but the compiler cannot work out what follows from it ahead of a loop, and hold that in registers.
DEVICE u32 fresh(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

// From the bits of a float to those of the nearest TF32 number.
DEVICE u32 rounded_to_tf32(u32 bits) {
    u32 rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "r"(bits));
    return rounded;
}

// With ROUNDS, the values are rounded to TF32.
template <int COUNT> DEVICE void store_chunk(u8* packed, Pack<T, COUNT> values) {
#if ROUNDS
#pragma unroll
    for (int i = 0; i < COUNT; i++) values.at[i] = __uint_as_float(rounded_to_tf32(__float_as_uint(values.at[i])));
#endif
    *reinterpret_cast<Pack<T, COUNT>*>(packed) = values;
}
