// Hopper's products, in which four warps multiply 64 rows together while they go on with other work. Planes of chunks
// are wgmma's unswizzled layout, and its sums lie as those of mma.sync do.
#pragma once
#include "conv/mma.cuh"
#if WARPGROUPS

// Where an operand lies in shared memory: its start, and the bytes to the next block of 8 x 16 bytes along the
// reduction and across it.
struct Descriptor {
    u32 low, high;

    DEVICE Descriptor(u32 address, u32 along, u32 across)
        : low((address & 0x3ffff) / CHUNK_BYTES | along / CHUNK_BYTES << 16), high(across / CHUNK_BYTES) {}
    DEVICE u64 after(u32 chunks) const {
        u64 both;
        asm("mov.b64 %0, {%1,%2};" : "=l"(both) : "r"(low + chunks), "r"(high));
        return both;
    }
};

#define FOUR(s) "+f"((s)[0]), "+f"((s)[1]), "+f"((s)[2]), "+f"((s)[3])
#define EIGHT(i) FOUR(sums[i].at), FOUR(sums[i].at + 4)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NEXT_32 \
    "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(SHAPE, TYPE) "wgmma.mma_async.sync.aligned." SHAPE ".f32." TYPE "." TYPE

template <class> constexpr bool IS_FLOAT16 = false;
template <> constexpr bool IS_FLOAT16<Half> = true;

// 128 columns, with both sides in shared memory.
DEVICE void wgmma_128(Sums* sums, u64 left, u64 right) {
#define PRODUCT(SHAPE, TYPE, TRANSPOSES) \
    asm volatile(WGMMA(SHAPE, TYPE) " {" FIRST_32 "," NEXT_32 "}, %64, %65, 1, 1, 1" TRANSPOSES ";" \
                 : EIGHT(0), EIGHT(1), EIGHT(2), EIGHT(3), EIGHT(4), EIGHT(5), EIGHT(6), EIGHT(7) \
                 : "l"(left), "l"(right) \
                 : "memory")
    if constexpr (sizeof(T) == 4) PRODUCT("m64n128k8", "tf32", "");
    else if constexpr (IS_FLOAT16<T>) PRODUCT("m64n128k16", "f16", ", 0, 0");
    else PRODUCT("m64n128k16", "bf16", ", 0, 0");
#undef PRODUCT
}

// 64 columns, with the left side in registers. `sums(i)` gives the four sums of the i-th group of eight columns.
template <bool TRANSPOSED, class Group> DEVICE void wgmma_64(Group&& sums, const Fragment& left, u64 right) {
#define PRODUCT(SHAPE, TYPE, TRANSPOSES) \
    asm volatile(WGMMA(SHAPE, TYPE) " {" FIRST_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1" TRANSPOSES ";" \
                 : FOUR(sums(0)), FOUR(sums(1)), FOUR(sums(2)), FOUR(sums(3)), FOUR(sums(4)), FOUR(sums(5)), FOUR(sums(6)), FOUR(sums(7)) \
                 : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "l"(right), "n"(int(TRANSPOSED)) \
                 : "memory")
    if constexpr (sizeof(T) == 4) PRODUCT("m64n64k8", "tf32", "");
    else if constexpr (IS_FLOAT16<T>) PRODUCT("m64n64k16", "f16", ", %37");
    else PRODUCT("m64n64k16", "bf16", ", %37");
#undef PRODUCT
}

// The same for 32 columns, in the half types.
template <bool TRANSPOSED, class Group> DEVICE void wgmma_32(Group&& sums, const Fragment& left, u64 right) {
#define PRODUCT(TYPE) \
    asm volatile(WGMMA("m64n32k16", TYPE) " {" FIRST_16 "}, {%16,%17,%18,%19}, %20, 1, 1, 1, %21;" \
                 : FOUR(sums(0)), FOUR(sums(1)), FOUR(sums(2)), FOUR(sums(3)) \
                 : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "l"(right), "n"(int(TRANSPOSED)) \
                 : "memory")
    if constexpr (IS_FLOAT16<T>) PRODUCT("f16");
    else PRODUCT("bf16");
#undef PRODUCT
}

// Keeps the compiler from moving ordinary uses of the sums across this point.
template <class All> DEVICE void pin(All& all) {
    for_sums(all, [](Sums& sums) { asm volatile("" : FOUR(sums.at), FOUR(sums.at + 4)::"memory"); });
}

template <class All> DEVICE void begin_products(All& sums) {
    pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <class All, class Meanwhile> DEVICE void end_products(All& sums, Meanwhile&& meanwhile) {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    meanwhile();
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);
}

#endif
