// The output, or one phase of the input gradient, as a matrix product whose right side is never written out:
//
//     target[row, position] = the sum over units and taps of filters[unit, tap, row] . source[unit, position + tap]
//
// Both operands are packed (tile_pack.cu), padding included, so a tap is one offset and nothing checks a border.
// A block computes TILE_M rows at TILE_N consecutive positions, STEPS units of the reduction in each stage.
#include "conv/chains.cuh"
#include "conv/wgmma.cuh"

// Tap t of position o reads the unpadded source at o * stride + t * dilation + start.
struct Reach {
    int start;
    int stride;
    int dilation;
    int size;
};

// Offsets into packed arrays are in bytes.
struct Correlation {
    Divisor row_tiles;
    Divisor position_tiles;
    Grid grid;
    u32 positions;
    u32 rows;
    u32 units;
    u32 taps[3];
    u32 source_origin;
    u32 source_carry[4];
    u32 source_tap[3];
    u32 source_unit;
    u32 filter_origin;
    bool skips;
    Reach reach[2];
    Target target;
};

using FilterPlanes = Planes<TILE_M>;
using SourcePlanes = Planes<TILE_N>;
constexpr int SOURCE_AT = FilterPlanes::BYTES, STEP_BYTES = SOURCE_AT + SourcePlanes::BYTES;
static_assert(THREADS / WARP * STAGING_BYTES <= SHARED_BYTES, "the epilogue reuses the buffers");
static_assert(STAGES * STEPS * STEP_BYTES == SHARED_BYTES, "the planner must agree on the layout");

struct TapRange {
    u32 first, count;
};

// The taps with which some position from `low` to `high` reads more than padding; at least one.
DEVICE TapRange live_taps(const Reach& axis, int taps, int low, int high) {
    const auto taps_before = [&](int edge, int position) {
        const int distance = edge - (position * axis.stride + axis.start);
        return distance > 0 ? min(taps, (distance - 1) / axis.dilation + 1) : 0;
    };
    const int first = min(taps_before(0, high), taps - 1);
    return {u32(first), u32(max(taps_before(axis.size, low) - first, 1))};
}

// The steps of a tile's reduction: all its taps for one unit, then for the next.
struct Walk {
    TapRange depth, height;
    u32 steps, source, filter;

    DEVICE Walk(const Correlation& job, u32 first_position) : depth{0, job.taps[D]}, height{0, job.taps[H]} {
        if (job.skips) {
            const Cell first(first_position, job.grid), last(min(first_position + TILE_N, job.positions) - 1, job.grid);
            if (first.box == last.box) depth = live_taps(job.reach[D], job.taps[D], first.d, last.d);
            if (first.plane == last.plane) height = live_taps(job.reach[H], job.taps[H], first.h, last.h);
        }
        steps = job.units * depth.count * height.count * job.taps[W];
    }

    // Each lane works out the offsets of one step, so a warp divides once in 32 steps.
    DEVICE void look_ahead(const Correlation& job, u32 group, u32 step) {
        step = min(step, steps - 1);
        const u32 line = step / job.taps[W], plane = line / height.count, unit = group * job.units + plane / depth.count;
        const u32 d = depth.first + plane % depth.count, h = height.first + line % height.count, w = step % job.taps[W];
        source = unit * job.source_unit + d * job.source_tap[D] + h * job.source_tap[H] + w * job.source_tap[W];
        filter = (((unit * job.taps[D] + d) * job.taps[H] + h) * job.taps[W] + w) * job.rows * UNIT_BYTES;
    }
};

// Readers say where a thread's reads of the first buffer start.
#if WARPGROUPS
static_assert(WARPS_M % 4 == 0 && WARPS_N == 1 && TILE_N % 128 == 0, "warpgroups lie down the rows");

struct Readers {
    Descriptor left, right;

    // The shuffle tells the compiler that a warp's lanes agree, so descriptors can stay in uniform registers.
    DEVICE Readers(u32 warp, u32)
        : left(shared_base() + FilterPlanes::at(__shfl_sync(ALL_LANES, warp / 4, 0) * 64, 0), FilterPlanes::HALF, 8 * CHUNK_BYTES),
          right(shared_base() + SOURCE_AT, SourcePlanes::HALF, 8 * CHUNK_BYTES) {}
};

template <class Between> DEVICE void multiply_stage(Tile& sums, const Readers& readers, u32 buffer, Between&& between) {
    begin_products(sums);
    unrolled<STEPS * FRAGMENTS_M * TILE_N / 128>([&](auto i) {
        constexpr int M = i % FRAGMENTS_M, N = i / FRAGMENTS_M % (TILE_N / 128) * 128, STEP = i / (FRAGMENTS_M * TILE_N / 128);
        const u32 chunks = buffer / CHUNK_BYTES + STEP * STEP_BYTES / CHUNK_BYTES;
        wgmma_128(&sums[0][M][N / FRAGMENT], readers.left.after(chunks + M * ROW_STEP), readers.right.after(chunks + N));
    });
    end_products(sums, [&] { unrolled<STEPS>(between); });
}
#else
struct Readers {
    u32 left, right;

    DEVICE Readers(u32 warp, u32 lane)
        : left(kept(shared_base() + FilterPlanes::at(warp % WARPS_M * FRAGMENT, 0) + fragment_offset<FilterPlanes, LEFT>(lane))),
          right(kept(shared_base() + SourcePlanes::at(warp / WARPS_M * FRAGMENTS_N * FRAGMENT, 0) +
                     fragment_offset<SourcePlanes, RIGHT>(lane))) {}
};

template <class Between> DEVICE void multiply_stage(Tile& sums, const Readers& readers, u32 buffer, Between&& between) {
    const u32 left = readers.left + buffer, right = readers.right + buffer;
    unrolled<STEPS>([&](auto step) {
        constexpr int STEP_AT = step * STEP_BYTES;
        Operand columns[FRAGMENTS_N];
        Fragment fragment;
        unrolled<FRAGMENTS_N>([&](auto n) {
            load<STEP_AT + SOURCE_AT + SourcePlanes::at(n * FRAGMENT, 0)>(fragment, right);
            columns[n] = operand(fragment);
        });
        unrolled<FRAGMENTS_M>([&](auto m) {
            load<STEP_AT + FilterPlanes::at(m * ROW_STEP, 0)>(fragment, left);
            const Operand rows = operand(fragment);
#pragma unroll
            for (int n = 0; n < FRAGMENTS_N; n++) sums[0][m][n].add(rows, columns[n]);
        });
        between(step);
    });
    for_sums(sums, [](Sums& sum) { sum.end_stage(); });
}
#endif

// Overwrites its part of `target`. The packed filters start with the bias. `totals` is scratch memory, only with CHAINS.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    tile_correlate(const void* __restrict__ source, const u8* __restrict__ filters, T* target, float* totals, Correlation job) {
    const u32 column = blockIdx.x / job.row_tiles, group = column / job.position_tiles;
    const u32 first_row = blockIdx.x % job.row_tiles * TILE_M, first_position = column % job.position_tiles * TILE_N;
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;

    // Two threads copy a row. Rows and positions past the end read something harmless: their sums are never stored.
    constexpr int ROUND = THREADS / 2, FILTER_ROUNDS = (TILE_M - 1) / ROUND + 1, SOURCE_ROUNDS = (TILE_N - 1) / ROUND + 1;
    const u32 row = threadIdx.x / 2, half = threadIdx.x % 2;
    const u8* filter_row = kept(filters + (job.filter_origin + first_row * UNIT_BYTES + threadIdx.x * CHUNK_BYTES));
    const u8* source_rows[SOURCE_ROUNDS];
#pragma unroll
    for (int i = 0; i < SOURCE_ROUNDS; i++) {
        const Cell cell(min(first_position + position_of(row) + i * ROUND, job.positions - 1), job.grid);
        source_rows[i] = kept(static_cast<const u8*>(source) + (job.source_origin + half * CHUNK_BYTES + cell.offset(job.source_carry)));
    }
    const u32 filter_slot = kept(shared_base() + FilterPlanes::at(row, half)),
              source_slot = kept(shared_base() + SourcePlanes::at(row, half));

    Walk walk(job, first_position);
    u32 first_step;
    const auto locate = [&](int stage) {
        first_step = stage * STEPS;
        if (first_step % WARP == 0) walk.look_ahead(job, group, first_step + lane);
    };
    const auto copy = [&](auto step, u32 buffer) {
        constexpr int STEP_AT = step * STEP_BYTES;
        const u32 bytes = step == 0 || first_step + step < walk.steps ? CHUNK_BYTES : 0;
        const u32 source_offset = __shfl_sync(ALL_LANES, walk.source, first_step + step);
        const u8* filter = filter_row + __shfl_sync(ALL_LANES, walk.filter, first_step + step);
        unrolled<FILTER_ROUNDS>([&](auto i) {
            constexpr int TO = STEP_AT + FilterPlanes::at(i * ROUND, 0);
            if ((i + 1) * ROUND <= TILE_M || int(row) < TILE_M % ROUND)
                copy_chunk<TO, i * ROUND * UNIT_BYTES>(buffer + filter_slot, filter, bytes);
        });
        unrolled<SOURCE_ROUNDS>([&](auto i) {
            constexpr int TO = STEP_AT + SOURCE_AT + SourcePlanes::at(i * ROUND, 0);
            if ((i + 1) * ROUND <= TILE_N || int(row) < TILE_N % ROUND)
                copy_chunk<TO>(buffer + source_slot, source_rows[i] + source_offset, bytes);
        });
    };

    const Corner corner{group, first_row + warp % WARPS_M * FRAGMENT + lane / 4, first_position + warp / WARPS_M * FRAGMENTS_N * FRAGMENT};
    const Readers readers(warp, lane);
    const Acc* bias = reinterpret_cast<const Acc*>(filters) + (group * job.rows + corner.row);
    Tile sums = {};
    // Starting from the bias costs nothing, but every later addition then rounds at its magnitude.
    if (!STRICT) add_bias(sums, bias);
    constexpr bool INTERLEAVES = !STRICT && !WARPGROUPS;
    constexpr int CHAIN_STAGES = CHAIN_PRODUCTS / (STEPS * UNIT);
    const int stages = (walk.steps + STEPS - 1) / STEPS;
#pragma unroll 1
    for (int first = 0;; first += CHAIN_STAGES) {
        pipeline<STEPS * STEP_BYTES, INTERLEAVES, INTERLEAVES && !CHAINS>(
            CHAINS ? min(stages - first, CHAIN_STAGES) : stages, [&](int stage) { locate(first + stage); }, copy,
            [&](u32 buffer, auto&& between) { multiply_stage(sums, readers, buffer, between); });
        if (first) Totals(totals).add_to(sums);
        if (!CHAINS || first + CHAIN_STAGES >= stages) break;
        Totals(totals).take(sums);
        __syncthreads();  // nobody still reads the buffers
    }
    if (STRICT) add_bias(sums, bias);
    store_consecutive(sums, target, job.target, job.grid, job.positions, job.rows, corner);
}
