// The partial sums of tile_grad_weight.cu, from channels-first lines (lines.cuh).
//
// A product has 16 source lines as its rows, each of some channel at some tap along D and H, and eight filters as its
// columns. It sums over positions. In a step, lane 4 g + t loads stretch t of four: from the lines g and g + 8 of each
// of the warp's LINE_TILES, and from the gradient's rows g, g + 8 and so on.
//
// A stage is one brick. A block's warps divide its filters, its source lines and the steps among them.
#include "conv/lines.cuh"

// Shared memory holds two buffers and zeros. A buffer holds the gradient's lines, and then those of the source.
struct LineReduction {
    Divisor row_tiles;
    Divisor channel_tiles;
    Divisor groups;
    Divisor filter_warps;
    Divisor line_warps;
    u32 step_warps;
    u32 splits;  // they take the bricks in turn
    Bricks bricks;
    u32 stretches[128];  // each is a StretchPlace
    u32 steps;
    u32 chain_bricks;
    Lines source;
    Lines gradient;
    u32 position_pitch[2];  // in shared memory, along D and H
    u32 gradient_pitch[2];
    Grid taps;  // along D and H; its boxes are channels
    u32 tap_pitch[2];
    u32 rows;
    u32 channels;
    u32 tile_channels;  // of one block
    u32 source_at;
    u32 buffer_bytes;
    u32 partial_pitch;  // a row holds (tiles of source lines, TAPS, 16), then its share of the bias gradient
    u32 bias_at;
};

// In lane 4 g + t, sum 2 i + e is of source line g + 8 i and row 2 t + e. The bias's are a product with ones.
struct Tile {
    static constexpr int COUNT = (LINE_TILES * TAPS + 1) * EIGHTS;
    float sums[COUNT][4];

    DEVICE float* of_tap(int tile, int tap, int n) { return sums[(tile * TAPS + tap) * EIGHTS + n]; }
    DEVICE float* of_bias(int n) { return of_tap(LINE_TILES, 0, n); }
};

// What a warp sums. It is worked out anew at each use, which leaves the registers to the products.
struct Share {
    u32 matrix, group;  // a matrix is one group of one split
    u32 first_row, first_channel, channels, lines;  // of the block
    u32 own_row, own_line, first_step;  // within it

    DEVICE Share(const LineReduction& job) {
        const u32 block = fresh(blockIdx.x), column = block / job.row_tiles, warp = same_in_warp(threadIdx.x / WARP),
                  team = warp / job.filter_warps;
        matrix = column / job.channel_tiles, group = matrix % job.groups;
        first_row = block % job.row_tiles * job.filter_warps.value * FILTERS;
        first_channel = column % job.channel_tiles * job.tile_channels, channels = min(job.tile_channels, job.channels - first_channel);
        lines = channels * job.taps.size[D].value * job.taps.size[H].value;
        own_row = warp % job.filter_warps * FILTERS, own_line = team % job.line_warps * LINE_TILES * 16, first_step = team / job.line_warps;
    }
};

// Where a lane's operands lie in a buffer, relative to its stretch.
struct Offsets {
    u32 lines[LINE_TILES][2];
    u32 row;
};

// `length` says how many of the stretch's positions exist. At the others both sides are zero.
DEVICE void multiply_step(Tile& tile, const LineReduction& job, const Offsets& own, u32 source, u32 gradient, int length, bool sums_bias) {
    constexpr int PAIRS = STRETCH / 2;
    const u32 zeros = shared_base() + 2 * job.buffer_bytes;
    u32 rows[EIGHTS][PAIRS], masks[PAIRS];
    unrolled<EIGHTS>([&](int n) {
        const u32 address = min(gradient + own.row + 8 * n * job.gradient.pitch[0], zeros);
        unrolled<PAIRS / 4>([&](auto chunk) { load_words<4, chunk * CHUNK_BYTES>(rows[n] + 4 * chunk, address); });
    });
    unrolled<PAIRS>([&](int pair) { masks[pair] = !RAGGED || 2 * pair + 1 < length ? ~0u : 2 * pair < length ? 0xffff : 0; });

    unrolled<LINE_TILES>([&](auto m) {
        Stretch lines[2];
        unrolled<2>([&](int i) { lines[i].load(min(source + own.lines[m][i], zeros)); });
        unrolled<PAIRS / 2 * TAPS>([&](auto k) {
            constexpr int FIRST_PAIR = k / TAPS * 2, TAP = k % TAPS;
            u32 values[4];
            unrolled<4>([&](int i) {
                const int pair = FIRST_PAIR + i / 2, early = element_of(2 * pair, TAP), late = element_of(2 * pair + 1, TAP);
                const Stretch& line = lines[i % 2];
                values[i] = masks[pair] & (early % 2 == 0 && late == early + 1 ? line.words[early / 2] : paired(line, early, line, late));
            });
            unrolled<EIGHTS>([&](int n) { mma(tile.of_tap(m, TAP, n), values, rows[n] + FIRST_PAIR, T{}); });
        });
    });
    if (!sums_bias) return;
    const u32 one = pair_of(1, 1, T{}), ones[4] = {one, one, one, one};
    unrolled<PAIRS / 2 * EIGHTS>([&](int i) { mma(tile.of_bias(i % EIGHTS), ones, rows[i % EIGHTS] + i / EIGHTS * 2, T{}); });
}

// Warps that differ only in their steps leave their sums with the first of them, by way of a spent buffer.
DEVICE void join_warps(Tile& tile, const LineReduction& job, u32 buffer) {
    using Four = Pack<float, 4>;
    const u32 team = job.filter_warps.value * job.line_warps.value * WARP, thread = fresh(threadIdx.x);
    const auto place = [&](u32 owner, int i) -> Four& {
        return shared_at<Four>(buffer + (((owner - team) / WARP * Tile::COUNT + i) * WARP + owner % WARP) * sizeof(Four));
    };
    __syncthreads();
    if (thread >= team)
        unrolled<Tile::COUNT>([&](int i) { place(thread, i) = {tile.sums[i][0], tile.sums[i][1], tile.sums[i][2], tile.sums[i][3]}; });
    __syncthreads();
#pragma unroll 1
    for (u32 other = thread + team; thread < team && other < blockDim.x; other += team)
        unrolled<Tile::COUNT>([&](int i) {
            const Four theirs = place(other, i);
            unrolled<4>([&](int j) { tile.sums[i][j] += theirs.at[j]; });
        });
}

// Over the block's partial sums or, if it `adds`, on top of them.
DEVICE void store_partials(Tile& tile, float* partials, const LineReduction& job, bool adds, bool sums_bias) {
    const Share share(job);
    if (share.first_step) return;
    const u32 lane = fresh(threadIdx.x) % WARP, row = share.first_row + share.own_row + lane % 4 * 2, pitch = job.partial_pitch;
    const int rows = job.rows - row;
    partials += (u64(share.matrix) * job.rows + row) * pitch;
    const auto store = [&](float* column, auto&& sum_of) {
        float earlier[2 * EIGHTS] = {};
        unrolled<2 * EIGHTS>([&](int i) {
            if (adds && i / 2 * 8 + i % 2 < rows) earlier[i] = column[(i / 2 * 8 + i % 2) * pitch];
        });
        unrolled<2 * EIGHTS>([&](int i) {
            if (i / 2 * 8 + i % 2 < rows) column[(i / 2 * 8 + i % 2) * pitch] = earlier[i] + sum_of(i / 2)[i % 2];
        });
    };
    unrolled<2 * LINE_TILES>([&](int half) {
        const u32 own = share.own_line + 8 * half + lane / 4,
                  line = own + share.first_channel * job.taps.size[D].value * job.taps.size[H].value;
        if (own >= share.lines) return;
        float* first = kept(partials + line / 16 * TAPS * 16 + line % 16);
        unrolled<TAPS>([&](int tap) { store(first + tap * 16, [&](int n) { return tile.of_tap(half / 2, tap, n) + half % 2 * 2; }); });
    });
    if (sums_bias && lane < 4) store(partials + job.bias_at, [&](int n) { return tile.of_bias(n); });
}

// Overwrites partials (splits, groups, rows, partial_pitch). Of `grad_bias` it only matters whether it is null.
extern "C" __global__ void __launch_bounds__(MOST_WARPS* WARP, 1)
    line_grad_weight(const T* __restrict__ source, const T* __restrict__ gradient, float* partials, const float* grad_bias,
                     const __grid_constant__ LineReduction job) {
    const auto copy = [&](u32 brick, u32 buffer) {
        const Share share(job);
        const Place first = first_of(job.bricks, brick);
        const u32 rows = min(job.filter_warps.value * FILTERS, job.rows - share.first_row);
        copy_lines<TARGET_COUNT>(job.gradient, first, buffer, gradient, share.group, share.first_row, rows);
        copy_lines<SOURCE_COUNT>(job.source, first, buffer + job.source_at, source, share.group, share.first_channel, share.channels);
    };

    // Lines and rows past the last read something harmless: their sums are never stored.
    const Share share(job);
    Offsets own;
    unrolled<2 * LINE_TILES>([&](int half) {
        const Cell tap(min(share.own_line + 8 * half + threadIdx.x % WARP / 4, share.lines - 1), job.taps);
        own.lines[half / 2][half % 2] =
            kept(job.source_at + tap.box * job.source.pitch[0] + tap.d * job.tap_pitch[D] + tap.h * job.tap_pitch[H]);
    });
    own.row = kept((share.own_row + threadIdx.x % WARP / 4) * job.gradient.pitch[0]);
    const bool sums_bias = grad_bias && share.first_channel + share.own_line == 0;

    u32 brick = share.matrix / job.groups, ready = shared_base();
    const u32 both_buffers = 2 * shared_base() + job.buffer_bytes;
    copy(brick, ready);
    write_zeros(shared_base() + 2 * job.buffer_bytes);

    // Each chain of products starts from zero, and ends by adding to this block's partial sums.
#pragma unroll 1
    for (bool adds = false; brick < job.bricks.count; adds = true) {
        Tile tile = {};
#pragma unroll 1
        for (u32 link = 0; link < job.chain_bricks && brick < job.bricks.count; link++) {
            const Place first = first_of(job.bricks, brick);
            brick += job.splits;
            await_copies();
            if (brick < job.bricks.count) copy(brick, both_buffers - ready);
#pragma unroll 1
            for (u32 step = share.first_step; step < job.steps; step += job.step_warps) {
                const StretchPlace place(job.stretches[4 * step + threadIdx.x % 4]);
                const int length = job.bricks.extent[3] - first.w - place.w * STRETCH;
                const bool idle = place.idle | (length <= 0) | (first.d + place.d * job.bricks.spacing[D].value >= job.bricks.extent[1]) |
                                  (first.h + place.h * job.bricks.spacing[H].value >= job.bricks.extent[2]);
                const u32 buffer = idle ? NOWHERE : ready;
                multiply_step(tile, job, own, kept(buffer + place.offset(job.position_pitch, Stretch::BYTES)),
                              kept(buffer + place.offset(job.gradient_pitch, STRETCH * sizeof(T))), length, sums_bias);
            }
            ready = both_buffers - ready;
        }
        if (job.step_warps > 1) join_warps(tile, job, both_buffers - ready);
        store_partials(tile, partials, job, adds, sums_bias);
    }
}
