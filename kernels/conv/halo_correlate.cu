// The product of tile_correlate.cu, for a brick of positions whose halo is copied once for all taps (halo.cuh).
//
// A stage is one unit of the halo and its filters at all inner taps. While a block multiplies one stage, it copies
// the next, which may be the first of its next brick. RUN taps are unrolled; with PHASES = 2 they are those along W,
// and feed even and odd results in turn. A block takes the other phases of an input gradient one after another for each
// brick, so all but the first find their halo in L2.
#include "conv/brick_moments.cuh"
#include "conv/chains.cuh"
#include "conv/halo_readers.cuh"

struct Phase {
    u32 first_tap;  // among the offsets of all phases
    u32 runs;
    u32 rounds;  // of copying, for each run
    u32 filter_origin;
    int depth;  // it may have a plane or a line less than the bricks cover
    int height;
    Target target;
};

struct HaloCorrelation {
    Divisor row_tiles;
    Divisor sharers;  // blocks that take the bricks in turn
    Bricks bricks;
    Halo halo;
    Taps taps;
    Strips strips;
    u32 rows;
    u32 units;
    u32 chain_stages;
    i64 target_steps[4];
    MomentPlaces moment_places;
    u32 phase_count;
    Phase phases[8];
};

constexpr int FIRST_BUFFER = THREADS / WARP * STAGING_BYTES, SECOND_BUFFER = FIRST_BUFFER + BUFFER_BYTES;
static_assert(SECOND_BUFFER + BUFFER_BYTES == SHARED_BYTES, "the planner must agree on the layout");

// Where a brick's results belong: the tile's and the thread's first rows, and the place of the tile's moments.
struct Finished {
    const Target& target;
    u32 group, first_row, row;
    int sample;
    i64 place;
};

// The packed filters start with the bias. `totals` is scratch memory, only with CHAINS. Calls `store` for each brick.
template <class Store>
DEVICE void correlate(const Source& source, const u8* __restrict__ filters, float* totals, const HaloCorrelation& job, Store&& store) {
    const u32 column = blockIdx.x / job.row_tiles, group = column / job.sharers, first_row = blockIdx.x % job.row_tiles * TILE_M;
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, first_column = warp / WARPS_M * WARP_WIDTH;
    const u32 stages = job.units * job.taps.outer.value, halo_at = job.taps.inner * FilterPlanes::BYTES;

    // What is being copied.
    Place corner;
    bool moved;
    u32 unit, first_filter, filter_runs;
    const auto locate = [&](u32 brick, u32 phase_number, u32 stage) {
        const Phase& phase = job.phases[phase_number];
        const u32 outer = stage % job.taps.outer;
        moved = job.taps.outer.value > 1 || stage + phase_number == 0;
        corner = moved ? corner_of(job.halo, first_of(job.bricks, brick), outer / job.taps.outer_height, outer % job.taps.outer_height)
                       : Place{};
        unit = stage / job.taps.outer, filter_runs = phase.runs;
        first_filter = phase.filter_origin + ((group * stages + stage) * filter_runs * RUN * job.rows + first_row) * UNIT_BYTES;
    };
    // The share of the copies that goes with one run of a phase. Rows past the end read something harmless: their sums
    // are never stored.
    const auto copy = [&](const Phase& phase, u32 run, u32 buffer) {
#pragma unroll 1
        for (u32 round = 0; round < phase.rounds; round++)
            copy_halo(job.halo, run * phase.rounds + round, buffer + halo_at, source, group, unit, 1,
                      [&](u32 slot) { return noted_position(job.halo, corner, slot, moved); });
#pragma unroll 1
        for (; run < filter_runs; run += phase.runs)
            unrolled<(RUN * 2 * TILE_M - 1) / THREADS + 1>([&](int i) {
                const u32 chunk = i * THREADS + threadIdx.x, tap = run * RUN + chunk / (2 * TILE_M), within = chunk % (2 * TILE_M);
                if (chunk >= RUN * 2 * TILE_M) return;
                const u8* from = filters + (first_filter + tap * job.rows * UNIT_BYTES + within * CHUNK_BYTES);
                copy_chunk(buffer + tap * FilterPlanes::BYTES + FilterPlanes::at(within / 2, within % 2), from, CHUNK_BYTES);
            });
    };

    const Reader reader(job.strips, job.halo.plane_bytes, first_column);
    u32 brick = column % job.sharers, phase_number = 0, ready = shared_base() + FIRST_BUFFER, done = 0;
    note_distances(job.halo);
    locate(brick, 0, 0);
#pragma unroll 1
    for (u32 run = 0; run < job.phases[0].runs; run++) copy(job.phases[0], run, ready);

#pragma unroll 1
    while (brick < job.bricks.count) {
        const Phase& phase = job.phases[phase_number];
        const u32 next_phase = phase_number + 1 < job.phase_count ? phase_number + 1 : 0;
        const u32 next_brick = next_phase ? brick : brick + job.sharers.value;
        const u32 row = first_row + fresh(warp % WARPS_M * FRAGMENT + lane / 4);
        const Acc* bias = reinterpret_cast<const Acc*>(filters) + group * job.rows;
        Tile sums = {};
        if (PHASES == 1 && !STRICT && !TRANSPOSED) add_bias(sums, bias + row);
#pragma unroll 1
        for (u32 stage = 0;;) {
            const u32 chain_end = CHAINS ? min(stage + job.chain_stages, stages) : stages;
#pragma unroll 1
            do {
                const bool is_last = ++stage == stages, goes_on = !is_last || next_brick < job.bricks.count;
                const u32 spare = 2 * shared_base() + FIRST_BUFFER + SECOND_BUFFER - ready;
                locate(is_last ? next_brick : brick, is_last ? next_phase : phase_number, is_last ? 0 : stage);
                if (stages * job.phase_count <= 2 && done++ > 0) filter_runs = 0;  // each buffer keeps those of one stage
                await_copies();
#pragma unroll 1
                for (u32 run = 0; run < phase.runs; run++) {
                    const u32* offsets = job.taps.offsets + (phase.first_tap + run * RUN);
                    reader.multiply(sums, {ready + run * RUN * FilterPlanes::BYTES, ready + halo_at, offsets}, [&] {
                        if (goes_on) copy(phase, run, spare);
                    });
                }
                ready = spare;
            } while (stage < chain_end);
            if (CHAINS && stage > job.chain_stages) Totals(totals).add_to(sums);
            if (!CHAINS || stage == stages) break;
            Totals(totals).take(sums);
        }
        if (PHASES == 1 && STRICT) add_bias(sums, bias + row);
        if (TRANSPOSED) transpose(sums, bias + fresh(first_row));

        const Place first = first_of(job.bricks, brick);
        const auto column_of = [&](u32 column) {
            column += fresh(first_column);
            const Position at(job.bricks, first, Cell(slot_of(job.strips, column), job.halo.grid));
            const bool idle = at.idle | (at.d >= phase.depth) | (at.h >= phase.height) | (strip_of(column) >= job.strips.count);
            return Column{at.offset(job.target_steps), idle ? 0 : int(phase.target.width) - at.w * PHASES};
        };
        const MomentPlaces& places = job.moment_places;
        const i64 place = places.origin + group * places.group_step + first_row * places.row_step + phase_number * places.phase_step +
                          first.n * places.sample_gap + brick;
        store(sums, Finished{phase.target, group, first_row, row, first.n, place}, column_of);
        brick = next_brick, phase_number = next_phase;
    }
}

#ifndef KIND
// Overwrites its part of `target` and, unless that is null, of `moments`.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    halo_correlate(const void* __restrict__ source, const u8* __restrict__ filters, T* target, float* totals, float* moments,
                   const void* __restrict__ early, const __grid_constant__ HaloCorrelation job, u32 seam) {
    correlate({early, source, seam}, filters, totals, job, [&](Tile& sums, const Finished& at, auto& locate) {
        store_tile(sums, target, at.target, at.group, at.row, job.rows, locate);
        if (moments) store_moments(sums, moments + at.place, job.moment_places, job.rows - at.first_row, locate);
    });
}
#else
#include "conv/brick_gradients.cuh"

// The same for a gradient that has a receiver, whose activation is KIND.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    halo_correlate_received(const void* __restrict__ source, const u8* __restrict__ filters, T* __restrict__ target, float* totals,
                            float* term_sums, const T* __restrict__ addend, const T* __restrict__ x, const float* means,
                            const float* variances, const float* weights, const float* bias, const __grid_constant__ HaloCorrelation job,
                            const __grid_constant__ Receiving receiving) {
    correlate({nullptr, source, 0}, filters, totals, job, [&](Tile& sums, const Finished& at, auto& locate) {
        const Receiver to{addend, x, means, variances, weights, bias, term_sums};
        store_received(sums, target, at.target, to, receiving, at.group, at.first_row, job.rows - at.first_row,
                       at.sample * job.target_steps[0], job.target_steps[0], at.place, job.moment_places, locate);
    });
}
#endif
