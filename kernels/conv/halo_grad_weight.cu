// The partial sums of tile_grad_weight.cu, over bricks of positions whose halo is copied once for all taps (halo.cuh).
//
// A stage is one brick: its gradient in TILE_M rows, and its halo in a few units. A fragment of the source is 16
// channels at one inner tap, and a block has TILE_N / 16 of them. They are the left side of the products, because
// wgmma takes only that side from registers, which can be loaded from any slots.
//
// The gradient is copied as the source is. With IN_PLACE its rows are whole chunks, and are copied as they are.
//
// With SLIDES, a step is a line of the brick, and taps along H follow each other. What a tap reads at one step, the tap
// before it reads at the next, so it stays in its registers.
#include "conv/halo.cuh"
#include "conv/wgmma.cuh"

struct HaloReduction {
    Divisor row_tiles;
    Divisor unit_tiles;
    Divisor groups;
    u32 splits;  // they take the bricks in turn
    Bricks bricks;
    Halo halo;
    Taps taps;
    Divisor inner_taps;
    u32 slot_carry[4];  // from a cell of the brick to its slot, in bytes
    u32 halo_at;
    u32 steps;  // in a stage, of UNIT positions each
    u32 rounds;  // of copying
    u32 round_steps;
    u32 chain_bricks;
    u32 rows;
    u32 units;  // of one group
    u32 tile_units;  // of one block
    Halo gradient;  // its slots are the brick's cells
    i64 gradient_steps[4];  // IN_PLACE, in elements
    i64 row_bytes;
    u32 partial_pitch;  // a row holds its units and taps, then its share of the bias gradient
};

// A buffer starts with a table: for each position its slot or, if it is idle, a slot of zeros. Both operands are then
// zero, since zero times a stray infinity would not be.
constexpr int TABLE_BYTES = 4096, FRAGMENT_UNITS = FRAGMENT / UNIT, WARPS = THREADS / WARP;
static_assert(2 * BUFFER_BYTES == SHARED_BYTES, "the planner must agree on the layout");
static_assert(TILE_M / FRAGMENT <= WARPS, "a warp sums the bias gradient of 16 rows");

// IN_PLACE, a plane holds one chunk of every row. The odd chunk at its end spreads a row's chunks over the banks.
struct RowPlanes {
    static constexpr int HALF = (TILE_M + 1) * CHUNK_BYTES;
    DEVICE static constexpr u32 at(u32 row, u32 half) { return row * CHUNK_BYTES + half * HALF; }
};

// Reads 16 channels at a step's positions from planes of slots. Each lane gives the slots of its own positions.
struct Gather {
    static constexpr int POSITIONS = sizeof(T) == 4 ? 2 : 1;
    u32 at[POSITIONS];

    DEVICE static u32 position(int i) { return sizeof(T) == 2 ? threadIdx.x % 16 : threadIdx.x % 4 + 4 * i; }
    DEVICE static u32 channel(u32 plane_bytes) {
        const u32 lane = threadIdx.x % WARP;
        return sizeof(T) == 2 ? lane / 16 * plane_bytes : lane / 4 / CHUNK * plane_bytes + lane / 4 % CHUNK * sizeof(T);
    }

    template <Side SIDE, class Element> DEVICE void load(FragmentOf<Element>& to, u32 plane_bytes) const {
        if constexpr (sizeof(Element) == 2) load_transposed<RowPlanes, 0>(to, at[0]);
        else
            unrolled<2 * POSITIONS>(
                [&](int i) { load_shared<0>(to.at[i], at[i % POSITIONS] + i / POSITIONS * (8 / CHUNK) * plane_bytes); });
        if constexpr (SIDE == LEFT && sizeof(Element) < 8) to = {to.at[0], to.at[2], to.at[1], to.at[3]};
    }
};

// 16 rows of the gradient at one step's positions.
DEVICE Fragment gradient_fragment(const HaloReduction& job, u32 buffer, u32 row, u32 step) {
    Fragment fragment;
#if IN_PLACE
    load<0>(fragment, buffer + TABLE_BYTES + RowPlanes::at(row, 2 * step) + fragment_offset<RowPlanes, RIGHT>(threadIdx.x % WARP));
#else
    const u32 plane_bytes = job.gradient.plane_bytes,
              first = buffer + TABLE_BYTES + row / CHUNK * plane_bytes + Gather::channel(plane_bytes);
    Gather gather;
    unrolled<Gather::POSITIONS>([&](int i) { gather.at[i] = first + (step * UNIT + Gather::position(i)) * CHUNK_BYTES; });
    gather.load<RIGHT>(fragment, plane_bytes);
#endif
    return fragment;
}

DEVICE Operand gradient_rows(const HaloReduction& job, u32 buffer, u32 row, u32 step) {
    Fragment fragment = gradient_fragment(job, buffer, row, step);
#if IN_PLACE && MATH == MATH_TF32
    for (u32& word : fragment.at) word = rounded_to_tf32(word);
#endif
    return operand(fragment);
}

// What a block sums. It is worked out anew at each use, which leaves the registers to the products.
struct Share {
    u32 matrix, group, first_row, outer, first_unit;  // a matrix is one group of one split
    int rows, units;

    DEVICE Share(const HaloReduction& job) {
        const u32 block = fresh(blockIdx.x), column = block / job.row_tiles, tile = column / job.taps.outer;
        matrix = tile / job.unit_tiles, group = matrix % job.groups, outer = column % job.taps.outer;
        first_row = block % job.row_tiles * TILE_M, rows = min(TILE_M, job.rows - first_row);
        first_unit = tile % job.unit_tiles * job.tile_units, units = min(job.tile_units, job.units - first_unit);
    }

    DEVICE Acc* first_of(Acc* partials, const HaloReduction& job) const {
        return partials + (u64(matrix) * job.rows + first_row) * job.partial_pitch;
    }
};

// Where a stage comes from.
struct Stage {
    Share share;
    Place first, corner;

    DEVICE Stage(const HaloReduction& job, u32 brick)
        : share(job), first(first_of(job.bricks, brick)),
          corner(corner_of(job.halo, first, share.outer / job.taps.outer_height, share.outer % job.taps.outer_height)) {}
};

// In each round, every warp starts to copy eight chunks of all rows.
DEVICE void copy_rows(const HaloReduction& job, const Place& first, u32 round, u32 target, const u8* gradient, const Share& share) {
    const u32 thread = fresh(threadIdx.x), row = thread % WARP / 8, chunk = (round * WARPS + thread / WARP) * 8 + thread % 8;
    if (chunk >= 2 * job.steps) return;
    const Position at(job.bricks, first, Cell(chunk * CHUNK, job.gradient.grid));
    gradient += job.gradient.origin + share.group * job.gradient.group_bytes + (share.first_row + row) * job.row_bytes;
    gradient += at.offset(job.gradient_steps) * sizeof(T);
    const int wanted = at.idle ? 0 : share.rows - row;
    unrolled<TILE_M / 4>([&](auto i) {
        copy_chunk<RowPlanes::at(4 * i, 0)>(target + RowPlanes::at(row, chunk), gradient, 4 * i < wanted ? CHUNK_BYTES : 0);
        gradient = kept(gradient + 4 * job.row_bytes);
    });
}

using Tile = Sums[1][FRAGMENTS_N][FRAGMENTS_M];

// Each warp has whole runs of taps, as far as its fragments go. Those that are left over come after the runs of all warps.
constexpr int IN_RUNS = FRAGMENTS_N / RUN * RUN, SLIDING_STEPS = SLIDES ? 8 : 1;
DEVICE u32 fragment_number(u32 thread, int n) {
    const u32 warp = thread / WARP / WARPS_M;
    return n < IN_RUNS ? warp * IN_RUNS + n : WARPS_N * IN_RUNS + warp * (FRAGMENTS_N - IN_RUNS) + n - IN_RUNS;
}

// `channels(n)` gives the left side for one of the warp's fragments.
template <class Channels> DEVICE void multiply_step(Tile& sums, const HaloReduction& job, u32 buffer, u32 step, Channels&& channels) {
#if WARPGROUPS
    static_assert(sizeof(T) == 2 && WARPS_M == 1, "each warp has all rows");
    Operand left[FRAGMENTS_N];
    unrolled<FRAGMENTS_N>([&](auto n) { left[n] = channels(n); });
    const Descriptor rows = IN_PLACE
                                ? Descriptor(buffer + TABLE_BYTES + RowPlanes::at(0, 2 * step), RowPlanes::HALF, 8 * CHUNK_BYTES)
                                : Descriptor(buffer + TABLE_BYTES + step * UNIT * CHUNK_BYTES, 8 * CHUNK_BYTES, job.gradient.plane_bytes);
    begin_products(sums);
    unrolled<FRAGMENTS_N*((TILE_M + 63) / 64)>([&](auto i) {
        constexpr int N = i % FRAGMENTS_N, ROW = i / FRAGMENTS_N * 64;
        const auto group_of = [&](int group) { return sums[0][N][ROW / FRAGMENT + group / 2].at + group % 2 * 4; };
        const u32 chunks = IN_PLACE ? ROW : ROW / CHUNK * (job.gradient.plane_bytes / CHUNK_BYTES);
        if constexpr (TILE_M == 32) wgmma_32<!IN_PLACE>(group_of, left[N], rows.after(chunks));
        else wgmma_64<!IN_PLACE>(group_of, left[N], rows.after(chunks));
    });
    end_products(sums, [] {});
#else
    Operand rows[FRAGMENTS_M];
    unrolled<FRAGMENTS_M>(
        [&](int m) { rows[m] = gradient_rows(job, buffer, threadIdx.x / WARP % WARPS_M * FRAGMENT + m * ROW_STEP, step); });
    unrolled<FRAGMENTS_N>([&](auto n) {
        const Operand left = channels(n);
        unrolled<FRAGMENTS_M>([&](int m) { sums[0][n][m].add(left, rows[m]); });
    });
#endif
}

DEVICE u32 table_entry(u32 buffer, u32 position) {
    u32 slot;
    load_shared<0>(slot, buffer + position * sizeof(u32));
    return slot;
}

// One step, or several lines of a plane. `fragments` says where the warp's channels and taps lie, relative to a position's slot.
template <int LINES>
DEVICE void multiply_lines(Tile& sums, const HaloReduction& job, const u32 (&fragments)[FRAGMENTS_N], u32 buffer, u32 step) {
    u32 slots[Gather::POSITIONS], is_real[Gather::POSITIONS];
    unrolled<Gather::POSITIONS>([&](int i) {
        slots[i] = table_entry(buffer, step * UNIT + Gather::position(i));
        is_real[i] = kept(u32(slots[i] != job.halo.slots * CHUNK_BYTES));
        slots[i] = kept(slots[i] + buffer + job.halo_at + Gather::channel(job.halo.plane_bytes));
    });
    Fragment held[FRAGMENTS_N];
    unrolled<LINES>([&](auto line) {
        constexpr int LINE = line;
        multiply_step(sums, job, buffer, step + LINE, [&](auto n) {
            if constexpr (LINE > 0 && n < IN_RUNS && n % RUN < RUN - 1) {
                held[n] = held[n + 1];
            } else {
                Gather gather;
                unrolled<Gather::POSITIONS>([&](int i) { gather.at[i] = slots[i] + is_real[i] * fragments[n]; });
                gather.load<LEFT>(held[n], job.halo.plane_bytes);
            }
            return operand(held[n]);
        });
        if (LINE + 1 < LINES) slots[0] = kept(slots[0] + is_real[0] * job.halo.grid.size[W].value * CHUNK_BYTES);
    });
}

// An idle line must read zeros, not what the lines before it left.
DEVICE void multiply_steps(Tile& sums, const HaloReduction& job, const u32 (&fragments)[FRAGMENTS_N], u32 buffer, u32 step) {
    if (!SLIDES || __all_sync(ALL_LANES, table_entry(buffer, (step + SLIDING_STEPS - 1) * UNIT) != job.halo.slots * CHUNK_BYTES))
        return multiply_lines<SLIDING_STEPS>(sums, job, fragments, buffer, step);
#pragma unroll 1
    for (int line = 0; line < SLIDING_STEPS; line++) multiply_lines<1>(sums, job, fragments, buffer, step + line);
}

// Split sums want ending every few steps.
DEVICE bool ends_stage(u32 step, u32 steps) { return MATH == MATH_SPLIT && (step % 4 == 3 || step + 1 == steps); }

// Which of a warp's 16 rows a lane below 16 sums for the bias gradient.
DEVICE u32 bias_row_of(u32 lane) { return lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2; }

#if MATH == MATH_TF32
// By plain additions, since tensor cores would round the values. Four lanes hold a row, and the one eight further down.
DEVICE Real row_sum(const HaloReduction& job, u32 buffer) {
    float sums[2] = {};
#pragma unroll 2
    for (u32 step = 0; step < job.steps; step++) {
        const Fragment rows = gradient_fragment(job, buffer, fresh(threadIdx.x) / WARP * FRAGMENT, step);
        unrolled<4>([&](int i) { sums[i / 2] += __uint_as_float(rows.at[i]); });
    }
    const u32 row = bias_row_of(threadIdx.x % FRAGMENT);
    for (float& sum : sums) {
        sum += __shfl_xor_sync(ALL_LANES, sum, 1);
        sum = __shfl_sync(ALL_LANES, sum + __shfl_xor_sync(ALL_LANES, sum, 2), row % 8 * 4);
    }
    return row < 8 ? sums[0] : sums[1];
}
#else
// By a product with ones, whose rows are all alike.
DEVICE Real row_sum(const HaloReduction& job, u32 buffer) {
    Sums sums = {};
    const Chunk ones = [] {
        Chunk all;
        unrolled<CHUNK>([&](int i) { all.at[i] = T(1.0f); });
        return all;
    }();
    Fragment fragment;
    memcpy(&fragment, &ones, sizeof fragment);
#pragma unroll 2
    for (u32 step = 0; step < job.steps; step++) {
        sums.add(operand(fragment), gradient_rows(job, buffer, fresh(threadIdx.x) / WARP * FRAGMENT, step));
        if (ends_stage(step, job.steps)) sums.end_stage();
    }
    const bool odd = threadIdx.x / 4 % 2;
    return threadIdx.x / 8 % 2 ? (odd ? sums.total(5) : sums.total(4)) : (odd ? sums.total(1) : sums.total(0));
}
#endif

// Over the block's partial sums or, if it `adds`, on top of them.
DEVICE void store_partials(const Tile& sums, Acc* partials, const HaloReduction& job, bool adds) {
    const Share share(job);
    const u32 thread = fresh(threadIdx.x), own_row = thread / WARP % WARPS_M * FRAGMENT + thread % 4 * 2;
    const int remaining_rows = share.rows - own_row;
    Acc* first = share.first_of(partials, job) + own_row * job.partial_pitch;
    unrolled<2 * FRAGMENTS_N>([&](int half) {
        const u32 fragment = fragment_number(thread, half / 2), channel = thread % WARP / 4 + half % 2 * 8;
        const u32 unit = fragment / job.inner_taps * FRAGMENT_UNITS + channel / UNIT,
                  tap = share.outer * job.taps.inner + fragment % job.inner_taps;
        if (unit >= share.units) return;
        Acc* column = kept(first + ((share.first_unit + unit) * job.taps.outer.value * job.taps.inner + tap) * UNIT + channel % UNIT);
        const u32 pitch = fresh(job.partial_pitch);
        const auto for_rows = [&](auto&& visit) {
            unrolled<4 * FRAGMENTS_M>([&](int i) {
                const int below = i / 4 * ROW_STEP + i / 2 % 2 * 8 + i % 2;
                if (below < remaining_rows) visit(i, column[below * pitch]);
            });
        };
        Acc earlier[4 * FRAGMENTS_M] = {};
        if (adds) for_rows([&](int i, Acc partial) { earlier[i] = partial; });
        for_rows(
            [&](int i, Acc& partial) { partial = earlier[i] + Acc(sums[0][half / 2][i / 4].total(i / 2 % 2 * 4 + half % 2 * 2 + i % 2)); });
    });
}

// Overwrites partials (splits, groups, rows, partial_pitch). Of `grad_bias` it only matters whether it is null.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    halo_grad_weight(const void* __restrict__ source, const void* __restrict__ gradient, Acc* partials, const Acc* grad_bias,
                     const void* __restrict__ early, const __grid_constant__ HaloReduction job, u32 seam) {
    const auto copy = [&](const Stage& stage, u32 round, u32 buffer) {
        const Share& share = stage.share;
        const Place& first = stage.first;
        copy_halo(job.halo, round, buffer + job.halo_at, {early, source, seam}, share.group, share.first_unit, share.units,
                  [&](u32 slot) { return source_position(job.halo, stage.corner, noted_distance(slot), slot); });
        if (IN_PLACE) copy_rows(job, first, round, buffer + TABLE_BYTES, static_cast<const u8*>(gradient), share);
        else
            copy_halo(job.gradient, round, buffer + TABLE_BYTES, {nullptr, gradient, 0}, share.group, share.first_row / UNIT,
                      (share.rows - 1) / UNIT + 1,
                      [&](u32 slot) { return source_position(job.gradient, first, distance_of(job.gradient, slot), slot); });
        const u32 position = round * THREADS + fresh(threadIdx.x);
        if (position >= job.steps * UNIT) return;
        const Cell cell(position, job.gradient.grid);
        u32* table = reinterpret_cast<u32*>(shared_memory() + (buffer - shared_base()));
        table[position] = Position(job.bricks, first, cell).idle ? job.halo.slots * CHUNK_BYTES : cell.offset(job.slot_carry);
    };

    const Share own(job);
    u32 fragments[FRAGMENTS_N];
    unrolled<FRAGMENTS_N>([&](int n) {
        const u32 number = fragment_number(threadIdx.x, n), unit = number / job.inner_taps * FRAGMENT_UNITS;
        fragments[n] = kept(unit < own.units ? 2 * unit * job.halo.plane_bytes + job.taps.offsets[number % job.inner_taps] : 0);
    });

    Tile sums = {};
    Real bias_sum = 0;
    const bool sums_bias = grad_bias && own.first_unit + own.outer == 0 && threadIdx.x / WARP < TILE_M / FRAGMENT;

    u32 brick = own.matrix / job.groups, ready = shared_base();
    note_distances(job.halo);
#pragma unroll 1
    for (u32 round = 0; round < job.rounds; round++) copy(Stage(job, brick), round, ready);

    // Each chain of products starts from zero, and ends by adding to this block's partial sums.
#pragma unroll 1
    for (bool adds = false; brick < job.bricks.count; adds = true) {
#pragma unroll 1
        for (u32 link = 0; link < job.chain_bricks && brick < job.bricks.count; link++) {
            const u32 spare = 2 * shared_base() + BUFFER_BYTES - ready;
            brick += job.splits;
            const Stage next(job, brick);  // which more than eight warps have no registers to keep
            await_copies();
#pragma unroll 1
            for (u32 round = 0, step = 0; round < job.rounds; round++) {
                if (brick < job.bricks.count) copy(WARPS > 8 ? Stage(job, brick) : next, round, spare);
#pragma unroll 1
                for (const u32 end = min((round + 1) * job.round_steps, job.steps); step + SLIDING_STEPS <= end; step += SLIDING_STEPS) {
                    multiply_steps(sums, job, fragments, ready, step);
                    if (ends_stage(step, job.steps)) for_sums(sums, [](Sums& sum) { sum.end_stage(); });
                }
            }
            if (sums_bias) bias_sum += row_sum(job, ready);
            ready = spare;
        }
        store_partials(sums, partials, job, adds);
        for_sums(sums, [](Sums& sum) { sum = {}; });
    }
    const Share share(job);
    const u32 thread = fresh(threadIdx.x), bias_row = thread / WARP * FRAGMENT + bias_row_of(thread % FRAGMENT);
    Acc* after_taps = share.first_of(partials, job) + job.units * job.taps.outer.value * job.taps.inner * UNIT;
    if (sums_bias && thread % WARP < FRAGMENT && bias_row < share.rows) after_taps[bias_row * job.partial_pitch] = bias_sum;
}
