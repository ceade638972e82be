// Partial sums of the weight gradient, as a matrix product that reduces over positions:
//
//     partial[row, unit, tap] = the sum over one split's positions of gradient[row, position] * source[unit, position + tap]
//
// The gradient is read as it is, channels first; the source is packed (tile_pack.cu). A strip is one unit at one tap.
// A block computes TILE_M rows of TILE_N / UNIT strips, STEPS * UNIT positions in each stage.
#include "conv/mma.cuh"
#include "conv/pipeline.cuh"

// Offsets into the source are in bytes, all others in elements.
struct Reduction {
    Divisor row_tiles;
    Divisor strip_tiles;
    Divisor groups;
    Grid grid;
    u32 positions;
    u32 split_positions;
    u32 rows;
    u32 strips;  // of one group
    Grid taps;
    u32 source_carry[4];
    u32 strip_carry[4];
    i64 gradient_origin;
    Divisor sample_positions;
    i64 gradient_carry;  // from the end of one sample's positions to the next's
    i64 gradient_row;
    i64 gradient_group;
    u32 partial_pitch;  // a row holds its strips, then its share of the bias gradient
};

constexpr int SPAN = STEPS * UNIT;  // positions in a stage
constexpr int STRIPS = TILE_N / UNIT;
// The skew spreads the chunks of one row, which neighbouring threads copy, over the banks.
using GradientPlanes = Planes<TILE_M, 64 / STEPS>;
using SourcePlanes = Planes<SPAN>;
constexpr int SOURCE_AT = STEPS * GradientPlanes::BYTES, STAGE_BYTES = SOURCE_AT + STRIPS * SourcePlanes::BYTES;
static_assert(STAGES * STAGE_BYTES == SHARED_BYTES, "the planner must agree on the layout");
static_assert(THREADS % (2 * SPAN) == 0, "a thread copies one position");
static_assert(CHAIN_PRODUCTS % SPAN == 0, "a chain is whole stages");
using Pair = Pack<Acc, 2>;

// The bias gradient of 16 rows, read from the same stages. Lane l starts at chunk l / 16 of row l % 16.
#if MATH == MATH_HALF
struct RowSums {
    float at[4];  // of a product with ones, whose columns are all alike

    DEVICE void add_stage(u32 offset) {
        const u32 one = T(1.0f).bits * 0x10001u, ones[2] = {one, one};
        unrolled<STEPS>([&](auto step) {
            Fragment rows;
            load<step * GradientPlanes::BYTES>(rows, shared_base() + offset);
            mma(at, rows.at, ones, T{});
        });
    }
    DEVICE float of_row(u32 row) const {
        const float upper = __shfl_sync(ALL_LANES, at[0], row % 8 * 4), lower = __shfl_sync(ALL_LANES, at[2], row % 8 * 4);
        return row < 8 ? upper : lower;
    }
};
#else
struct RowSums {
    Real sum;

    DEVICE void add_stage(u32 offset) {
        T stage = 0;
        unrolled<STEPS>([&](int step) {
            const Chunk values = *reinterpret_cast<const Chunk*>(shared_memory() + offset + step * GradientPlanes::BYTES);
            unrolled<CHUNK>([&](int i) { stage += values.at[i]; });
        });
        sum += stage;
    }
    DEVICE Real of_row(u32) const { return sum + __shfl_xor_sync(ALL_LANES, sum, FRAGMENT); }
};
#endif

// Overwrites partials (splits, groups, rows, partial_pitch). Of `grad_bias` it only matters whether it is null.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    tile_grad_weight(const void* __restrict__ source, const T* __restrict__ gradient, Acc* partials, const Acc* grad_bias, Reduction job) {
    const u32 column = blockIdx.x / job.row_tiles, matrix = column / job.strip_tiles, group = matrix % job.groups;
    const u32 first_row = blockIdx.x % job.row_tiles * TILE_M, first_strip = column % job.strip_tiles * STRIPS;
    const u32 first_position = matrix / job.groups * job.split_positions;
    const u32 end = kept(min(first_position + job.split_positions, job.positions));
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;

    constexpr int ROUND = THREADS / (2 * STEPS), GRADIENT_ROUNDS = (TILE_M - 1) / ROUND + 1;
    const u32 row = threadIdx.x / (2 * STEPS), chunk = threadIdx.x % (2 * STEPS);
    const int remaining_rows = kept(job.rows - first_row - row);
    const u32 gradient_slot = kept(shared_base() + chunk / 2 * GradientPlanes::BYTES + GradientPlanes::at(row, chunk % 2));
    const i64 round_bytes = kept(ROUND * sizeof(T) * job.gradient_row);
    gradient = kept(gradient + job.gradient_origin + group * job.gradient_group + (first_row + row) * job.gradient_row);

    // A team of threads copies a strip, two threads for each position.
    constexpr int TEAM = 2 * SPAN, TEAMS = THREADS / TEAM, SOURCE_ROUNDS = (STRIPS - 1) / TEAMS + 1;
    const u32 team = threadIdx.x / TEAM, slot = threadIdx.x % TEAM / 2, half = threadIdx.x % 2;
    const u32 source_slot = kept(shared_base() + SOURCE_AT + team * SourcePlanes::BYTES + SourcePlanes::at(slot, half));
    u32 strip_offsets[SOURCE_ROUNDS];
#pragma unroll
    for (int i = 0; i < SOURCE_ROUNDS; i++)
        strip_offsets[i] = Cell(group * job.strips + min(first_strip + team + i * TEAMS, job.strips - 1), job.taps).offset(job.strip_carry);

    // Past the end both operands are zero, since zero times a stray infinity would not be.
    const u8 *row_from, *position;
    int wanted_rows;
    u32 bytes, chain_start;
    const u32 own_chunk = kept(chunk * CHUNK), own_slot = kept(slot);
    const auto locate = [&](int stage) {
        const u32 first = chain_start + stage * SPAN, along = first + own_chunk;
        const Cell cell(first + own_slot, job.grid);
        row_from = kept(reinterpret_cast<const u8*>(gradient + along + along / job.sample_positions * job.gradient_carry));
        wanted_rows = along < end ? remaining_rows : 0;
        position = kept(static_cast<const u8*>(source) + (cell.offset(job.source_carry) + half * CHUNK_BYTES));
        bytes = cell.number < end ? CHUNK_BYTES : 0;
    };
    const auto copy = [&](int step, u32 buffer) {
        unrolled<GRADIENT_ROUNDS>([&](auto i) {
            if (i * STEPS / GRADIENT_ROUNDS != step) return;
            if ((i + 1) * ROUND <= TILE_M || int(row) < TILE_M % ROUND)
                copy_chunk<GradientPlanes::at(i * ROUND, 0)>(buffer + gradient_slot, row_from, i * ROUND < wanted_rows ? CHUNK_BYTES : 0);
            row_from = kept(row_from + round_bytes);
        });
        unrolled<SOURCE_ROUNDS>([&](auto i) {
            if (i * STEPS / SOURCE_ROUNDS != step || ((i + 1) * TEAMS > STRIPS && int(team) >= STRIPS % TEAMS)) return;
            copy_chunk<i * TEAMS * SourcePlanes::BYTES>(buffer + source_slot, position + strip_offsets[i], bytes);
        });
    };

    constexpr int WARPS = THREADS / WARP, BIAS_FRAGMENTS = (TILE_M / FRAGMENT - 1) / WARPS + 1;
    constexpr int FRAGMENT_STRIPS = FRAGMENT / UNIT;
    const bool sums_bias = grad_bias && first_strip == 0;
    const u32 warp_row = warp % WARPS_M * FRAGMENT, warp_strip = warp / WARPS_M * FRAGMENTS_N * FRAGMENT_STRIPS;
    const u32 rows_at = kept(shared_base() + GradientPlanes::at(warp_row, 0) + fragment_offset<GradientPlanes, LEFT>(lane));
    const u32 strips_at = kept(shared_base() + SOURCE_AT + warp_strip * SourcePlanes::BYTES + transposed_offset<SourcePlanes>(lane));
    Sums sums[FRAGMENTS_M][FRAGMENTS_N] = {};
    const u32 bias_row = warp * FRAGMENT + lane % FRAGMENT, bias_at = kept(GradientPlanes::at(bias_row, lane / FRAGMENT));
    RowSums bias_sums[BIAS_FRAGMENTS] = {};

    const auto multiply_stage = [&](u32 buffer, auto&& between) {
        const u32 left = buffer + rows_at, right = buffer + strips_at;
        Fragment fragment;
        unrolled<STEPS>([&](auto step) {
            constexpr int STEP = step;
            Operand rows[FRAGMENTS_M];
            unrolled<FRAGMENTS_M>([&](auto m) {
                load<STEP * GradientPlanes::BYTES + GradientPlanes::at(m * ROW_STEP, 0)>(fragment, left);
#if MATH == MATH_TF32
                for (u32& word : fragment.at) word = rounded_to_tf32(word);
#endif
                rows[m] = operand(fragment);
            });
            unrolled<FRAGMENTS_N>([&](auto n) {
                constexpr int AT = n * FRAGMENT_STRIPS * SourcePlanes::BYTES + SourcePlanes::at(STEP * UNIT, 0);
                load_transposed<SourcePlanes, AT>(fragment, right);
                const Operand columns = operand(fragment);
#pragma unroll
                for (int m = 0; m < FRAGMENTS_M; m++) {
                    sums[m][n].add(rows[m], columns);
                    if (STEP == STEPS - 1) sums[m][n].end_stage();
                }
            });
            between(step);
        });
        if (!sums_bias) return;
        unrolled<BIAS_FRAGMENTS>([&](int i) {
            if ((i + 1) * WARPS * FRAGMENT <= TILE_M || (i * WARPS + warp) * FRAGMENT < TILE_M)
                bias_sums[i].add_stage(buffer + bias_at + GradientPlanes::at(i * WARPS * FRAGMENT, 0));
        });
    };

    // Visits each pair of this thread's sums with its place among the partial sums.
    const auto for_partials = [&](auto&& visit) {
        const u32 own_row = fresh(warp_row + lane / 4), own_strip = fresh(first_strip + warp_strip + lane % 4 * 2 / UNIT);
        const int remaining = job.rows - first_row - own_row, strips = job.strips - own_strip;
        Acc* corner =
            partials + (u64(matrix) * job.rows + first_row + own_row) * job.partial_pitch + (own_strip * UNIT + lane % 4 * 2 % UNIT);
        unrolled<2 * FRAGMENTS_M>([&](int i) {
            const int below = i / 2 * ROW_STEP + i % 2 * 8;
            if (below >= remaining) return;
            Acc* line = kept(corner + below * job.partial_pitch);
            unrolled<2 * FRAGMENTS_N>([&](int j) {
                const int strip = j * 8 / UNIT;
                Pair& pair = *reinterpret_cast<Pair*>(line + j * 8);
                if (strip < strips) visit(sums[i / 2][j / 2], j % 2 * 4 + i % 2 * 2, pair);
            });
        });
    };
    const auto store_bias = [&](bool adds) {
        unrolled<BIAS_FRAGMENTS>([&](int i) {
            const u32 below = i * WARPS * FRAGMENT + fresh(bias_row);
            const Acc sum = bias_sums[i].of_row(lane % FRAGMENT);
            if (lane >= FRAGMENT || below >= TILE_M || first_row + below >= job.rows) return;
            Acc* place = partials + (u64(matrix) * job.rows + first_row + below) * job.partial_pitch + job.strips * UNIT;
            *reinterpret_cast<Pack<Acc, CHUNK_BYTES / sizeof(Acc)>*>(place) = {adds ? *place + sum : sum};
        });
    };

    // Each chain of products starts from zero, and ends by adding to this block's partial sums.
    constexpr bool CUTS = MATH != MATH_DOUBLE && MATH != MATH_SINGLE;
#pragma unroll 1
    for (chain_start = first_position;; chain_start += CHAIN_PRODUCTS) {
        const u32 positions = CUTS ? min(end - chain_start, CHAIN_PRODUCTS) : end - chain_start;
        pipeline<STAGE_BYTES, !STRICT, false>((positions + SPAN - 1) / SPAN, locate, copy, multiply_stage);
        const bool adds = chain_start != first_position;
        if (adds) for_partials([](Sums& sum, int at, Pair earlier) { sum.at[at] += earlier.at[0], sum.at[at + 1] += earlier.at[1]; });
        for_partials([](Sums& sum, int at, Pair& pair) { pair = {Acc(sum.total(at)), Acc(sum.total(at + 1))}; });
        if (sums_bias) store_bias(adds);
        if (!CUTS || chain_start + CHAIN_PRODUCTS >= end) break;
        unrolled<FRAGMENTS_M * FRAGMENTS_N>([&](int i) { sums[i / FRAGMENTS_N][i % FRAGMENTS_N] = {}; });
        unrolled<BIAS_FRAGMENTS>([&](int i) { bias_sums[i] = {}; });
        __syncthreads();  // nobody still reads the buffers
    }
}
