// How the warps of halo_correlate.cu read a halo and its filters, and multiply a run of RUN taps.
//
// With SLIDES, a fragment is part of a line, the next fragment lies one line further, and a run is the taps along H.
// What one fragment reads at a tap, the fragment before it then reads at the next tap, so it is loaded only once.
#pragma once
#include "conv/halo.cuh"
#include "conv/tile_store.cuh"
#include "conv/wgmma.cuh"

constexpr int PAIR = 128;  // columns in two strips
static_assert(TILE_N % PAIR == 0 && (PAIR % WARP_WIDTH == 0 || WARP_WIDTH % PAIR == 0), "a warp has part of a pair, or whole ones");
static_assert(!SLIDES || (WARP_WIDTH <= PAIR && PHASES == 1 && sizeof(T) == 2), "a warp slides along one pair");

// Columns come in strips of eight groups of eight consecutive slots, since that is what one wgmma can read. Two strips
// make eight fragments: each has one group of the first, and one of the second.
struct Strips {
    u32 starts[16];  // in slots
    u32 group_step;
    u32 count;
};
DEVICE u32 strip_of(u32 column) { return column / PAIR * 2 + column / 8 % 2; }
DEVICE u32 slot_of(const Strips& strips, u32 column) {
    return strips.starts[strip_of(column)] + column % PAIR / FRAGMENT * strips.group_step + column % 8;
}

using FilterPlanes = Planes<TILE_M>;

DEVICE constexpr int phase_of(int tap) { return (tap + FIRST_PHASE) % PHASES; }

// Where this lane starts reading its warp's filters at a tap.
DEVICE u32 own_filters() {
    return kept(FilterPlanes::at(threadIdx.x / WARP % WARPS_M * FRAGMENT, 0) + fragment_offset<FilterPlanes, LEFT>(threadIdx.x % WARP));
}

// Where a run's operands lie in shared memory.
struct Run {
    u32 filters, halo;
    const u32* offsets;  // of its taps in the halo
};

// wgmma takes 64 rows. A tile of 32 is therefore multiplied transposed: the positions of four warps are the rows.
constexpr bool TRANSPOSED = WARPGROUPS && SLIDES;

// Each kind of Reader calls `meanwhile` where that delays the tensor cores least.
#if WARPGROUPS && SLIDES
struct Reader {
    static_assert(TILE_M == 32 && WARPS_M == 1, "each warp has all filters");
    u32 start, line_bytes;

    DEVICE Reader(const Strips& strips, u32 plane_bytes, u32 first_column)
        : start(kept(slot_of(strips, first_column + threadIdx.x % 16) * CHUNK_BYTES + threadIdx.x / 16 % 2 * plane_bytes)),
          line_bytes(strips.group_step * CHUNK_BYTES) {}

    template <class Meanwhile> DEVICE void multiply(Tile& sums, const Run& run, Meanwhile&& meanwhile) const {
        Fragment lines[FRAGMENTS_N + RUN - 1];
        const u32 first_line = start + run.halo + run.offsets[0];
        unrolled<FRAGMENTS_N + RUN - 1>([&](int line) { load<0>(lines[line], first_line + line * line_bytes); });
        const Descriptor filters(run.filters, FilterPlanes::HALF, 8 * CHUNK_BYTES);
        begin_products(sums);
        unrolled<RUN * FRAGMENTS_N>([&](int i) {
            const int tap = i / FRAGMENTS_N, n = i % FRAGMENTS_N;
            wgmma_32<false>([&](int group) { return sums[0][group / 2][n].at + group % 2 * 4; }, lines[n + tap],
                            filters.after(tap * FilterPlanes::BYTES / CHUNK_BYTES));
        });
        end_products(sums, meanwhile);
    }
};
#elif WARPGROUPS
struct Reader {
    static constexpr int STRIPS = WARP_WIDTH / 64;
    u32 starts[STRIPS], own_rows, plane_bytes, group_bytes;
    bool uses_last;  // bricks often leave one strip over

    DEVICE Reader(const Strips& strips, u32 plane_bytes, u32 first_column)
        : own_rows(own_filters()), plane_bytes(plane_bytes), group_bytes(strips.group_step * CHUNK_BYTES) {
        const u32 first = same_in_warp(first_column / 64);
        unrolled<STRIPS>([&](int i) { starts[i] = strips.starts[first + i]; });
        uses_last = first + STRIPS <= strips.count;
    }

    template <int USED, class Meanwhile> DEVICE void multiply_strips(Tile& sums, const Run& run, Meanwhile&& meanwhile) const {
        Fragment rows[RUN][FRAGMENTS_M];
        unrolled<RUN * FRAGMENTS_M>([&](auto i) {
            load<i / FRAGMENTS_M * FilterPlanes::BYTES + FilterPlanes::at(i % FRAGMENTS_M * ROW_STEP, 0)>(
                rows[i / FRAGMENTS_M][i % FRAGMENTS_M], run.filters + own_rows);
        });
        begin_products(sums);
        unrolled<RUN>([&](int tap) {
            const Descriptor first(run.halo + run.offsets[tap], plane_bytes, group_bytes);
            unrolled<FRAGMENTS_M * USED>([&](auto i) {
                constexpr int M = i / USED, STRIP = i % USED;
                Sums* pair = &sums[phase_of(tap)][M][STRIP / 2 * 8];
                wgmma_64<false>([&](int group) { return pair[group].at + STRIP % 2 * 4; }, rows[tap][M], first.after(starts[STRIP]));
            });
        });
        end_products(sums, meanwhile);
    }

    template <class Meanwhile> DEVICE void multiply(Tile& sums, const Run& run, Meanwhile&& meanwhile) const {
        if (uses_last) multiply_strips<STRIPS>(sums, run, meanwhile);
        else multiply_strips<STRIPS - 1>(sums, run, meanwhile);
    }
};
#else
struct Reader {
    static constexpr int PAIRS = (WARP_WIDTH - 1) / PAIR + 1;
    u32 starts[PAIRS][2], own_rows, group_bytes;  // float64 reads each half of a fragment by itself

    DEVICE Reader(const Strips& strips, u32 plane_bytes, u32 first_column)
        : own_rows(own_filters()), group_bytes(strips.group_step * CHUNK_BYTES) {
        const u32 lane = threadIdx.x % WARP;
        const u32 column = sizeof(T) == 8 ? lane / 4 : lane % 8 + lane / 16 * 8;
        const u32 part = sizeof(T) == 8 ? lane / 2 % 2 * plane_bytes + lane % 2 * 8 : lane / 8 % 2 * plane_bytes;
        unrolled<PAIRS * (sizeof(T) == 8 ? 2 : 1)>([&](int i) {
            starts[i % PAIRS][i / PAIRS] =
                kept(slot_of(strips, first_column + i % PAIRS * PAIR + i / PAIRS * 8 + column) * CHUNK_BYTES + part);
        });
    }

    template <class Element> DEVICE void load_columns(FragmentOf<Element>& to, int n, u32 offset) const {
        if constexpr (sizeof(Element) == 8) unrolled<2>([&](int i) { load_shared<0>(to.at[i], starts[n / 8][i] + offset); });
        else load<0>(to, starts[n / 8][0] + offset);
    }

    template <class Meanwhile> DEVICE void multiply(Tile& sums, const Run& run, Meanwhile&& meanwhile) const {
        meanwhile();
        Operand columns[FRAGMENTS_N];
        unrolled<RUN>([&](auto tap) {
            constexpr int TAP = tap;
            Fragment fragment;
            Operand rows[FRAGMENTS_M];
            unrolled<FRAGMENTS_M>([&](auto m) {
                load<TAP * FilterPlanes::BYTES + FilterPlanes::at(m * ROW_STEP, 0)>(fragment, run.filters + own_rows);
                rows[m] = operand(fragment);
            });
            const u32 offset = run.halo + run.offsets[TAP];
            unrolled<FRAGMENTS_N>([&](auto n) {
                if constexpr (SLIDES && TAP > 0 && n + 1 < FRAGMENTS_N) columns[n] = columns[n + 1];
                else load_columns(fragment, n, offset + n % 8 * group_bytes), columns[n] = operand(fragment);
                unrolled<FRAGMENTS_M>([&](int m) { sums[phase_of(TAP)][m][n].add(rows[m], columns[n]); });
            });
        });
        for_sums(sums, [](Sums& sum) { sum.end_stage(); });
    }
};
#endif

// Adds the bias of the tile's rows to TRANSPOSED sums, and turns them the right way round. movmatrix transposes
// 8 x 8 values of 16 bits, so they are rounded here already.
DEVICE void transpose(Tile& sums, const Acc* bias) {
#if WARPGROUPS && SLIDES
    unrolled<FRAGMENTS_M * FRAGMENTS_N>([&](int i) {
        const Sums before = sums[0][i / FRAGMENTS_N][i % FRAGMENTS_N];
        unrolled<4>([&](int block) {
            const Acc* own = bias + i / FRAGMENTS_N * FRAGMENT + block / 2 * 8 + threadIdx.x % 4 * 2;
            u32 bits = pair_of(before.at[2 * block] + own[0], before.at[2 * block + 1] + own[1], T{});
            asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(bits));
            Pack<T, 2> pair;
            memcpy(&pair, &bits, sizeof bits);
            float* after = sums[0][i / FRAGMENTS_N][i % FRAGMENTS_N].at + block % 2 * 4 + block / 2 * 2;
            after[0] = float(pair.at[0]), after[1] = float(pair.at[1]);
        });
    });
#endif
}
