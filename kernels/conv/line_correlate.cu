// The output, or the input's gradient, of a layer whose filters fit shared memory (lines.cuh).
//
// A warp has eight stretches, and lane 4 g + t works on stretch g. A product has one position from each half of each
// stretch as its rows, and eight filters as its columns. It sums over one step: 16 source lines, each of some channel at
// some tap along D and H, of which the lane loads four.
//
// A stage is some channels of a brick. While a block multiplies one stage, it copies the next.
#include "conv/line_store.cuh"

// A dense correlation along D and H. A strided input gradient has several, each with its own taps and results.
struct Phase {
    Lines lines;
    u32 position_pitch[2];  // in shared memory, along D and H
    Grid taps;  // along D and H; its boxes are channels
    u32 tap_pitch[2];
    Divisor stage_steps;
    u32 first_step;  // among those of all phases
    u32 steps;
    int first_target[2];
    i64 weight_origin;
    i64 weight_carry[4];  // from a channel and tap to its weight
};

// Shared memory holds the warps' staging, a table of source lines, the filters, two buffers, and zeros.
struct LineCorrelation {
    Divisor row_tiles;
    Divisor sharers;  // blocks that take the bricks in turn
    Divisor filter_warps;
    Bricks bricks;
    Results results;
    u32 rows;
    u32 channels;
    u32 stage_channels;
    u32 phase_count;  // 1, unless PHASED
    Phase phases[4];
    i64 weight_group;
    i64 weight_row;
    int weight_tap;  // along W
    u32 table_at;
    u32 filters_at;
    u32 buffer_at[2];
    u32 zeros_at;
};

constexpr int STEP = 16, TABLE_STEP_BYTES = STEP * sizeof(u32), FILTER_STEP_BYTES = TAPS * FILTERS * UNIT_BYTES;

// Where each step finds its source lines, and their weights as (filter warps, taps, FILTERS, STEP). Lane t takes
// the lines t, t + 4, t + 8 and t + 12: neighbouring lines lie in different banks.
DEVICE void lay_out_steps(const LineCorrelation& job, const Phase& phase, const T* weight, u32 rows) {
    const u32 entries = phase.steps * STEP, filter_warps = job.filter_warps.value;
#pragma unroll 1
    for (u32 item = threadIdx.x; item < 8 * entries; item += blockDim.x) {
        const u32 step = item / (8 * STEP), first_row = item / STEP % 8, line = item % STEP, place = line % 4 * 4 + line / 4;
        const Cell tap(step % phase.stage_steps * STEP + line, phase.taps);
        const u32 first_channel = step / phase.stage_steps * job.stage_channels;
        const bool real = tap.box < min(job.stage_channels, job.channels - first_channel);
        if (!first_row)
            shared_at<u32>(shared_base() + job.table_at + (phase.first_step + step) * TABLE_STEP_BYTES + place * sizeof(u32)) =
                real ? tap.box * phase.lines.pitch[0] + tap.d * phase.tap_pitch[D] + tap.h * phase.tap_pitch[H] : NOWHERE;

        const u32 number = tap.number + first_channel * phase.taps.size[D].value * phase.taps.size[H].value;
        const T* from = weight + phase.weight_origin + Cell(number, phase.taps).offset(phase.weight_carry) + first_row * job.weight_row;
        u32 to = shared_base() + job.filters_at + (phase.first_step + step) * filter_warps * FILTER_STEP_BYTES + first_row * UNIT_BYTES +
                 place * sizeof(T);
#pragma unroll 1
        for (u32 row = first_row; row < filter_warps * FILTERS; row += FILTERS, from += FILTERS * job.weight_row, to += FILTER_STEP_BYTES) {
            T values[TAPS * EIGHTS] = {};
            unrolled<TAPS * EIGHTS>([&](int i) {
                if (real && row + i % EIGHTS * 8 < rows) values[i] = from[i % EIGHTS * 8 * job.weight_row + i / EIGHTS * job.weight_tap];
            });
            unrolled<TAPS * EIGHTS>([&](int i) { shared_at<T>(to + i * 8 * UNIT_BYTES) = values[i]; });
        }
    }
}

// `stretch`, `table` and `filters` are this lane's addresses in shared memory.
DEVICE void multiply_step(Tile& sums, u32 stretch, u32 table, u32 filters, u32 zeros) {
    u32 offsets[4];
    load_words<4, 0>(offsets, table);
    u32 pairs[2][Stretch::CHUNKS * CHUNK];  // an operand register holds one element of two lines
    unrolled<2>([&](int i) {
        Stretch lines[2];
        unrolled<2>([&](int k) { lines[k].load(min(stretch + offsets[2 * i + k], zeros)); });
        unrolled<STRETCH>([&](int position) {
            unrolled<TAPS>([&](int tap) {
                const int at = element_of(position, tap);
                if (meets(position, tap)) pairs[i][at] = paired(lines[0], at, lines[1], at);
            });
        });
    });
    unrolled<TAPS>([&](auto tap) {
        constexpr int TAP = tap;
        u32 weights[EIGHTS][2];
        unrolled<EIGHTS>([&](auto n) { load_words<2, (TAP * EIGHTS + n) * 8 * UNIT_BYTES>(weights[n], filters); });
        unrolled<HALF>([&](int j) {
            if (!meets(j, TAP)) return;
            const int early = element_of(j, TAP), late = element_of(j + HALF, TAP);
            const u32 values[4] = {pairs[0][early], pairs[0][late], pairs[1][early], pairs[1][late]};
            unrolled<EIGHTS>([&](int n) { mma(sums[n][j], values, weights[n], T{}); });
        });
    });
}

// What a warp computes of each brick.
struct Share {
    u32 group, first_brick, first_row;  // of the block
    u32 filter_warp, own_row, first_stretch;

    DEVICE Share(const LineCorrelation& job) {
        const u32 column = blockIdx.x / job.row_tiles, warp = same_in_warp(threadIdx.x / WARP);
        group = column / job.sharers, first_brick = column % job.sharers,
        first_row = blockIdx.x % job.row_tiles * job.filter_warps.value * FILTERS;
        filter_warp = warp % job.filter_warps, own_row = first_row + filter_warp * FILTERS, first_stretch = warp / job.filter_warps * 8;
    }
};

DEVICE void finish(Tile& sums, T* target, float* moments, const LineCorrelation& job, const Share& share, const Phase& phase, u32 brick) {
    const Destination destination(job.results, first_of(job.bricks, brick), phase.first_target, share.first_stretch);
    store_tile(sums, target + (share.group * job.rows + share.own_row) * job.results.row_step, job.rows - share.own_row, destination);
    if (!moments) return;
    moments += i64(share.group * job.rows + share.first_row) * job.bricks.count + brick;
    store_moments(sums, moments, job.rows - share.first_row, job.filter_warps.value, job.bricks.count, destination);
}

// Overwrites `target`. `bias` and `moments` may be null. The arrays after them and `sets` count only if it FOLDS.
extern "C" __global__ void __launch_bounds__(MOST_WARPS* WARP, 1)
    line_correlate(const T* __restrict__ source, const T* __restrict__ weight, const T* __restrict__ bias, T* target, float* moments,
                   const float* means, const float* variances, const float* weights, const float* shifts,
                   const __grid_constant__ LineCorrelation job, const __grid_constant__ Sets sets) {
    const Share share(job);
    const auto copy = [&](u32 brick, const Phase& phase, u32 first_channel, u32 buffer) {
        Place first = first_of(job.bricks, brick);
        first.w /= SPREAD;
        const u32 channels = min(job.stage_channels, job.channels - first_channel);
        copy_lines<SOURCE_COUNT>(phase.lines, first, buffer, source, share.group, first_channel, channels);
    };
    const u32 zeros = shared_base() + job.zeros_at, both_buffers = 2 * shared_base() + job.buffer_at[0] + job.buffer_at[1];
    u32 brick = share.first_brick, number = 0, ready = shared_base() + job.buffer_at[0];
    copy(brick, job.phases[0], 0, ready);
    write_zeros(zeros);
#pragma unroll 1
    for (u32 i = 0; i < job.phase_count; i++)
        lay_out_steps(job, job.phases[i], weight + share.group * job.weight_group + share.first_row * job.weight_row,
                      job.rows - share.first_row);

#pragma unroll 1
    while (brick < job.bricks.count) {
        const Phase& phase = job.phases[PHASED ? number : 0];
        const u32 next_number = PHASED && number + 1 < job.phase_count ? number + 1 : 0,
                  next_brick = next_number ? brick : brick + job.sharers.value;
        const u32 lane = fresh(threadIdx.x) % WARP;
        const u32 stretch =
            StretchPlace(job.results.stretches[share.first_stretch + lane / 4]).offset(phase.position_pitch, Stretch::BYTES);
        const u32 table = kept(shared_base() + job.table_at + lane % 4 * CHUNK_BYTES);
        const u32 filters = kept(shared_base() + job.filters_at + share.filter_warp * FILTER_STEP_BYTES + lane * 8);

        Tile sums;
        start_with_bias(sums, bias ? bias + (share.group * job.rows + share.own_row) : nullptr, job.rows - share.own_row);
        u32 channel = 0, step = phase.first_step;
#pragma unroll 1
        do {
            channel += job.stage_channels;
            const bool is_last = channel >= job.channels;
            await_copies();
            if (!is_last) copy(brick, phase, channel, both_buffers - ready);
            else if (next_brick < job.bricks.count) copy(next_brick, job.phases[next_number], 0, both_buffers - ready);
            const u32 end = min(step + phase.stage_steps.value, phase.first_step + phase.steps), own = kept(ready + stretch);
#pragma unroll 1
            do
                multiply_step(sums, own, table + step * TABLE_STEP_BYTES, filters + step * job.filter_warps.value * FILTER_STEP_BYTES,
                              zeros);
            while (++step < end);
            ready = both_buffers - ready;
        } while (channel < job.channels);

        if (FOLDS) fold_in(sums, means, variances, weights, shifts, sets, share.group * job.rows + share.own_row, job.rows - share.own_row);
        finish(sums, target, moments, job, share, phase, brick);
        brick = next_brick, number = next_number;
    }
}
