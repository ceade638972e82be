// The epilogue of a correlation: from a warp's sums to a channels-first array.
#pragma once
#include "conv/mma.cuh"
#include "conv/pipeline.cuh"

// Where rows and positions lie in the result, in elements.
struct Target {
    i64 origin;
    i64 group_step;
    i64 position_carry[4];
    u32 first_row;
    i64 row_step;
    bool patches;  // whether a row is a tap of a patch: a cell of this grid
    Grid row_grid;
    i64 row_carry[4];
    u32 width;  // results in each line
    bool aligned;  // every BUNCH of results is contiguous, aligned, and wanted as a whole or not at all
    bool flat;  // besides, a sample's positions are contiguous
    Divisor sample_positions;
    i64 sample_step;
};

using Tile = Sums[PHASES][FRAGMENTS_M][FRAGMENTS_N];

// A thread's first row, and its warp's first position.
struct Corner {
    u32 group, row, position;
};

// A thread's rows are numbered 2 * fragment + half.
DEVICE constexpr int row_offset(int i) { return i / 2 * ROW_STEP + i % 2 * 8; }

DEVICE void add_bias(Tile& sums, const Acc* bias) {
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS_M; i++) {
        const Real value = bias[row_offset(i)];
#pragma unroll
        for (int j = 0; j < 4 * FRAGMENTS_N; j++) {
            Real& sum = sums[0][i / 2][j / 4].at[j % 4 / 2 * 4 + i % 2 * 2 + j % 2];
            sum = STRICT ? sum + value : value;
        }
    }
}

// Four lanes should fill a 32-byte sector, so with 16-bit results each needs four consecutive positions. Two phases
// give that. Otherwise a fragment's columns hold their positions in another order or, since a halo's slots
// are read in order, neighbouring lanes trade pairs.
constexpr bool NARROW = sizeof(T) == 2 && PHASES == 1, REORDERS = NARROW && !HALO, TRADES = NARROW && HALO;
constexpr int PAIRS = NARROW ? 2 : PHASES, BUNCHES = NARROW ? 1 : 2;  // in a bunch; in a fragment's row

DEVICE u32 position_of(u32 column) { return REORDERS ? (column & ~14) | (column & 6) << 1 | (column & 8) >> 2 : column; }

#if MATH == MATH_HALF
using Bunch = Pack<u32, PAIRS>;
#else
using Bunch = Pack<T, 2 * PAIRS>;
#endif

// Consecutive results in one of a thread's rows.
DEVICE Bunch bunch_of(const Tile& sums, int row, int number) {
    const auto sum = [&](int i) {
        const int j = NARROW ? i / 2 : number % BUNCHES;
        return sums[i % PHASES][row / 2][number / BUNCHES].total(4 * j + row % 2 * 2 + i / PHASES % 2);
    };
#if MATH == MATH_HALF
    const u32 early = pair_of(sum(0), sum(1), T{}), late = pair_of(sum(2), sum(3), T{});
    if (!TRADES) return {early, late};
    const bool odd = threadIdx.x % 2;
    const u32 other = __shfl_xor_sync(ALL_LANES, odd ? early : late, 1);
    return {odd ? other : early, odd ? late : other};
#else
    Bunch bunch;
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; i++) bunch.at[i] = sum(i);
    return bunch;
#endif
}

constexpr int THREAD_ROWS = 2 * FRAGMENTS_M, WARP_WIDTH = FRAGMENTS_N * FRAGMENT;

// Where this lane's first bunch starts among the warp's positions. The others follow at equal distances.
DEVICE u32 first_bunch() {
    const u32 part = threadIdx.x % 4;
    return TRADES ? part / 2 * 4 + part % 2 * 8 : part * (NARROW ? 4 : 2);
}

// Where a position's results lie in their rows, and how many of its phases are wanted: none, if it is idle.
struct Column {
    i64 offset;
    int phases;

    DEVICE Column of_lane(u32 lane) const { return {__shfl_sync(ALL_LANES, offset, lane), __shfl_sync(ALL_LANES, phases, lane)}; }
};

// The usual case: the warp's results are whole, aligned stretches of rows. `first` is this thread's first result.
DEVICE void store_stretches(const Tile& sums, T* first, i64 row_step, int remaining_rows) {
    const i64 eight_rows = kept(8 * sizeof(T) * row_step);
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) {
        Bunch* line = reinterpret_cast<Bunch*>(reinterpret_cast<u8*>(first) + row_offset(i) / 8 * eight_rows);
        Bunch bunches[FRAGMENTS_N * BUNCHES];
#pragma unroll
        for (int j = 0; j < FRAGMENTS_N * BUNCHES; j++) bunches[j] = bunch_of(sums, i, j);
        if (row_offset(i) >= remaining_rows) continue;
#pragma unroll
        for (int j = 0; j < FRAGMENTS_N * BUNCHES; j++) line[4 * j] = bunches[j];
    }
}

// Aligned bunches with gaps between them. Each lane locates one position in 32 for those that hold its results.
template <class Locate> DEVICE void store_bunches(const Tile& sums, T* first_row, i64 row_step, int remaining_rows, Locate&& locate) {
    u8* lines[THREAD_ROWS];
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) lines[i] = kept(reinterpret_cast<u8*>(first_row + row_offset(i) * row_step));
#pragma unroll
    for (int base = 0; base < WARP_WIDTH; base += WARP) {
        const Column own = locate(base + threadIdx.x % WARP);
#pragma unroll
        for (int at = 0; at < WARP && base + at < WARP_WIDTH; at += FRAGMENT / BUNCHES) {
            const Column column = own.of_lane(first_bunch() + at);
            const i64 bytes = kept(column.offset * sizeof(T));
            const int wanted = column.phases > 0 ? remaining_rows : 0;
            unrolled<THREAD_ROWS>([&](auto i) {
                const Bunch bunch = bunch_of(sums, i, (base + at) * BUNCHES / FRAGMENT);
#if MATH == MATH_HALF  // predicated by hand, or the compiler branches around each conversion
                asm volatile("{ .reg .pred p; setp.gt.s32 p, %1, %2; @p st.global.v2.b32 [%0], {%3,%4}; }" ::"l"(lines[i] + bytes),
                             "r"(wanted), "n"(row_offset(i)), "r"(bunch.at[0]), "r"(bunch.at[1])
                             : "memory");
#else
                if (row_offset(i) < wanted) *reinterpret_cast<Bunch*>(lines[i] + bytes) = bunch;
#endif
            });
        }
    }
}

constexpr int STAGING_BYTES = FRAGMENT * WARP * sizeof(Acc);

// Anything else passes through shared memory, 16 rows by 32 columns at a time, so that lanes store neighbours:
// positions of one row or, for patches, rows of two positions. The swizzle keeps all three accesses free of conflicts.
template <class Locate>
DEVICE void store_singly(const Tile& sums, T* result, const Target& target, u32 first_row, u32 rows, Locate&& locate) {
    const u32 lane = threadIdx.x % WARP;
    Acc* staged = reinterpret_cast<Acc*>(shared_memory() + threadIdx.x / WARP * STAGING_BYTES);
    const auto at = [&](u32 row, u32 column) { return staged + row * WARP + (column ^ (row % 4 * 8 + row / 4 * 2)); };
    __syncthreads();
    unrolled<(WARP_WIDTH + WARP - 1) / WARP>([&](auto block) {
        constexpr int BASE = block * WARP, WIDTH = WARP_WIDTH - BASE < WARP ? WARP_WIDTH - BASE : WARP;
        const Column own = locate(BASE + position_of(lane));
#pragma unroll 1
        for (int turn = 0; turn < FRAGMENTS_M * PHASES; turn++) {
            __syncwarp();
            unrolled<FRAGMENTS_M * PHASES>([&](int k) {
                if (k != turn) return;
#pragma unroll
                for (int j = 0; j < WIDTH / 4; j++) {
                    const Sums& sum = sums[k % PHASES][k / PHASES][BASE / FRAGMENT + j / 4];
                    *reinterpret_cast<Pack<Acc, 2>*>(at(lane / 4 + j % 2 * 8, j / 2 * 8 + lane % 4 * 2)) = {Acc(sum.total(j % 4 * 2)),
                                                                                                            Acc(sum.total(j % 4 * 2 + 1))};
                }
            });
            __syncwarp();
            const int phase = turn % PHASES, row = first_row + turn / PHASES * ROW_STEP, count = min(FRAGMENT, int(rows) - row);
            if (target.patches) {
                T* line = result + Cell(target.first_row + row + lane % FRAGMENT, target.row_grid).offset(target.row_carry);
#pragma unroll 2
                for (u32 j = lane / FRAGMENT, i = 0; i < WIDTH / 2; i++, j += 2) {
                    const Column column = own.of_lane(j);
                    if (int(lane % FRAGMENT) < count && column.phases > 0) line[column.offset] = T(*at(lane % FRAGMENT, j));
                }
            } else if (lane < WIDTH && phase < own.phases) {
                T* column = result + (target.first_row + row) * target.row_step + own.offset + phase;
#pragma unroll 4
                for (int i = 0; i < count; i++) column[i * target.row_step] = T(*at(i, lane));
            }
        }
    });
}

// `row` is the thread's first. `locate` gives the Column of one of the warp's columns.
template <class Locate>
DEVICE void store_tile(const Tile& sums, T* result, const Target& target, u32 group, u32 row, u32 rows, Locate&& locate) {
    result += target.origin + group * target.group_step;
    if (target.aligned) store_bunches(sums, result + (target.first_row + row) * target.row_step, target.row_step, rows - row, locate);
    else store_singly(sums, result, target, row - threadIdx.x % WARP / 4, rows, locate);
}

// For columns that are consecutive cells of a grid.
DEVICE void store_consecutive(const Tile& sums, T* result, const Target& target, const Grid& grid, u32 positions, u32 rows, Corner corner) {
    const Divisor& sample = target.sample_positions;
    if (target.flat && corner.position < positions && corner.position % sample + WARP_WIDTH <= sample.value) {
        result += target.origin + corner.group * target.group_step + (target.first_row + corner.row) * target.row_step;
        result += corner.position / sample * target.sample_step + corner.position % sample + first_bunch();
        return store_stretches(sums, result, target.row_step, rows - corner.row);
    }
    store_tile(sums, result, target, corner.group, corner.row, rows, [&](u32 column) {
        const Cell cell(corner.position + column, grid);
        return Column{cell.offset(target.position_carry), cell.number < positions};
    });
}
