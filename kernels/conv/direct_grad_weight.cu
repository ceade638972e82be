// The weight and bias gradients of a convolution whose groups have few channels.
#include "conv/direct.cuh"
#include "teams.cuh"

static_assert(!TRANSPOSED && TILE_W == TARGET_PACK, "tiles cover the output, and are never ragged along W");

// Overwrites the partial sums for the weight (weights, splits) and for the bias (filters, splits), which may be null.
// One warp for each (split, group, block of filters, channel, rolled tap); it sums `rounds` rounds of the batch's `tiles`,
// and one more in the first `longer_splits`.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    direct_grad_weight(const T* __restrict__ x, const T* __restrict__ grad_output, Acc* __restrict__ weight_partials,
                       Acc* __restrict__ bias_partials, Window window, Tiling tiling, i64 tiles, int splits, int rounds,
                       int longer_splits) {
    i64 index = warp_number();
    const int channels = tiling.source_planes, filters = tiling.target_planes;
    Point rolled_tap;
    rolled_tap.w = take_digit(index, AlongW::rolled_taps(window));
    rolled_tap.h = take_digit(index, AlongH::rolled_taps(window));
    rolled_tap.d = take_digit(index, AlongD::rolled_taps(window));
    const int channel = take_digit(index, channels), first_filter = take_digit(index, tiling.plane_blocks) * PLANES;
    const int group = take_digit(index, tiling.groups);
    const int split = same_in_warp(index);
    if (split >= splits) return;
    const i64 first_round = i64(split) * rounds + min(split, longer_splits);

    Acc sums[PLANES][UNROLLED_TAPS] = {}, bias_sums[PLANES] = {};
#pragma unroll 1
    for (int round = 0; round < rounds + (split < longer_splits); round++) {
        const Turn turn = turn_in(first_round + round, tiles, tiling);
        i64 sample = turn.index;
        const Point origin = take_tile(sample, tiling);
        const bool computes = turn.computes && origin.w < window.output[W];
        const i64 sample_group = sample * tiling.groups + group;
        Loaded<TILE_W> loaded[PLANES][TILE_D][TILE_H];
        UNROLLED(p, PLANES) {
            const int filter = min(first_filter + p, filters - 1);  // a ragged block repeats its last filter
            const T* volume = grad_output + (sample_group * filters + filter) * volume_of(window.output);
            UNROLLED(d, TILE_D) UNROLLED(h, TILE_H) {
                const TileRow row = tile_row(origin, d, h, window.output);
                loaded[p][d][h].load(volume + row.offset, computes & row.exists);
            }
        }
        const T* volume = x + (sample_group * channels + channel) * volume_of(window.input);
        const Point first = first_source(window, origin, rolled_tap);
        Acc grads[PLANES][TILE_D][TILE_H][TILE_W], tile_sums[PLANES] = {};
        for_each_row(volume, window.input, first, [&](int d, int h, int tap, const Acc* row) {
            if (tap == 0) {  // the first visit to this row
                UNROLLED(p, PLANES) UNROLLED(w, TILE_W) grads[p][d][h][w] = loaded[p][d][h][w];
                UNROLLED(p, PLANES) UNROLLED(w, TILE_W) tile_sums[p] += grads[p][d][h][w];
            }
            // Zero gradients would not silence the rows that a ragged tile lacks: 0 * NaN is NaN.
            const bool exists = computes & tile_row(origin, d, h, window.output).exists;
            UNROLLED(p, PLANES) UNROLLED(t, AlongW::TAPS) {
                Acc sum = sums[p][tap + t];
                UNROLLED(w, TILE_W) sum += grads[p][d][h][w] * row[AlongW::source(w, t)];
                sums[p][tap + t] = exists ? sum : sums[p][tap + t];
            }
        });
        UNROLLED(p, PLANES) bias_sums[p] += tile_sums[p];
    }

    const i64 taps = volume_of(window.kernel);
    const i64 first_tap = (i64(rolled_tap.d) * window.kernel[H] + rolled_tap.h) * window.kernel[W] + rolled_tap.w;
    UNROLLED(p, PLANES) {
        const i64 filter = i64(group) * filters + first_filter + p;
        const bool writes = threadIdx.x % WARP == 0 && first_filter + p < filters;
        Acc* partials = weight_partials + ((filter * channels + channel) * taps + first_tap) * splits + split;
        UNROLLED(t, UNROLLED_TAPS) sums[p][t] = warp_sum(sums[p][t]);
        if (writes) UNROLLED(t, UNROLLED_TAPS) partials[t * splits] = sums[p][t];
        const Acc sum = warp_sum(bias_sums[p]);
        if (writes && bias_partials && channel == 0 && first_tap == 0) bias_partials[filter * splits + split] = sum;
    }
}

// Overwrites both gradients with the sums of their splits. A team takes one of `count` elements: the weight's, then the bias's.
extern "C" __global__ void direct_sum_splits(const Acc* __restrict__ weight_partials, const Acc* __restrict__ bias_partials,
                                             Acc* grad_weight, Acc* grad_bias, i64 weights, i64 count, int splits, int team) {
    for_each_team(count, team, [&](i64 element, int member) {
        const bool is_bias = element >= weights, exists = element < count;
        const i64 index = is_bias ? element - weights : element;
        const Acc* partials = (is_bias ? bias_partials : weight_partials) + index * splits;
        Acc sum{};
#pragma unroll 4
        for (int split = member; exists && split < splits; split += team) sum += partials[split];
        sum = team_sum(sum, team);
        if (exists && member == 0) (is_bias ? grad_bias : grad_weight)[index] = sum;
    });
}
