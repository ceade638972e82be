// Convolution without tensor cores, for groups of few channels: the output or, with TRANSPOSED, the input gradient.
#include "conv/direct.cuh"

// One element of the input gradient from the outputs that exist. The tiles multiply zeros in place of the others, which
// is the same unless a weight is infinite or NaN.
DEVICE Acc careful_gradient(const T* volumes, const T* filter, const Window& window, const Tiling& tiling, Point at) {
    const i64 taps = volume_of(window.kernel);
    Acc sum{};
#pragma unroll 1
    for (int tap = 0; tap < taps; tap++) {
        const int d = rolled_source<D>(window, at.d, tap / window.kernel[W] / window.kernel[H]);
        const int h = rolled_source<H>(window, at.h, tap / window.kernel[W] % window.kernel[H]);
        const int w = rolled_source<W>(window, at.w, tap % window.kernel[W]);
        if (!inside(d, window.output[D]) || !inside(h, window.output[H]) || !inside(w, window.output[W])) continue;
        const T* source = volumes + (i64(d) * window.output[H] + h) * window.output[W] + w;
#pragma unroll 1
        for (i64 plane = 0; plane < tiling.source_planes; plane++)
            sum += Acc(filter[plane * tiling.target_planes * taps + tap]) * Acc(source[plane * volume_of(window.output)]);
    }
    return sum;
}

DEVICE void careful_tile(const T* grad_output, const T* weight, T* grad_input, const Window& window, const Tiling& tiling, i64 sample_group,
                         i64 group, int first_plane, Point origin) {
    const T* volumes = grad_output + sample_group * tiling.source_planes * volume_of(window.output);
#pragma unroll 1
    for (int i = 0; i < min(PLANES, tiling.target_planes - first_plane) * TILE_D * TILE_H * TILE_W; i++) {
        const int w = i % TILE_W, h = i / TILE_W % TILE_H, d = i / (TILE_W * TILE_H) % TILE_D;
        const int plane = first_plane + i / (TILE_W * TILE_H * TILE_D);
        const Point at = {origin.d + d * AlongD::PITCH, origin.h + h * AlongH::PITCH, origin.w + w};
        const TileRow row = tile_row(origin, d, h, window.input);
        if (!row.exists || at.w >= window.input[W]) continue;
        const T* filter = weight + (group * tiling.source_planes * tiling.target_planes + plane) * volume_of(window.kernel);
        T* volume = grad_input + (sample_group * tiling.target_planes + plane) * volume_of(window.input);
        volume[row.offset + w] = T(careful_gradient(volumes, filter, window, tiling, at));
    }
}

// A thread with a single sum has few loads in flight, so many threads must run at once.
constexpr bool IS_TINY = AlongW::ROLLED && PLANES == 1 && sizeof(Acc) == 4;

// Overwrites `targets`. One lane for each of `tiles` (sample, group, block of planes, tile). `bias` may be null.
// ONE_SOURCE drops the loop over source planes, whose invariants would crowd the registers of a depthwise layer.
extern "C" __global__ void __launch_bounds__(THREADS, IS_TINY ? 12 : 1)
    direct_conv(const T* __restrict__ sources, const T* __restrict__ weight, const T* __restrict__ bias, T* __restrict__ targets,
                Window window, Tiling tiling, i64 tiles) {
    const Turn turn = turn_in(warp_number(), tiles, tiling);
    i64 index = turn.index;
    const auto& source_size = TRANSPOSED ? window.output : window.input;
    const auto& target_size = TRANSPOSED ? window.input : window.output;
    const Point origin = take_tile(index, tiling);
    const int first_plane = take_digit(index, tiling.plane_blocks) * PLANES;
    const i64 sample_group = index, group = take_digit(index, tiling.groups), taps = volume_of(window.kernel);

    Acc sums[PLANES][TILE_D][TILE_H][TILE_W] = {}, weights_times_zero{};
#pragma unroll 1
    for (int source_plane = 0; source_plane < (ONE_SOURCE ? 1 : tiling.source_planes); source_plane++) {
        const T* volume = sources + (sample_group * tiling.source_planes + source_plane) * volume_of(source_size);
        const T* filters[PLANES];
        UNROLLED(p, PLANES) {
            const int plane = min(first_plane + p, tiling.target_planes - 1);  // a ragged block repeats its last plane
            filters[p] = weight + taps * (TRANSPOSED ? (group * tiling.source_planes + source_plane) * tiling.target_planes + plane
                                                     : (group * tiling.target_planes + plane) * tiling.source_planes + source_plane);
        }
        i64 first_tap = 0;
#pragma unroll 1
        for (int tap_d = 0; tap_d < AlongD::rolled_taps(window); tap_d++)
#pragma unroll 1
            for (int tap_h = 0; tap_h < AlongH::rolled_taps(window); tap_h++)
#pragma unroll 1
                for (int tap_w = 0; tap_w < AlongW::rolled_taps(window); tap_w++, first_tap += UNROLLED_TAPS) {
                    const Point first = first_source(window, origin, {tap_d, tap_h, tap_w});
                    const bool misses = (AlongD::ROLLED && !inside(first.d, source_size[D])) ||
                                        (AlongH::ROLLED && !inside(first.h, source_size[H])) ||
                                        (AlongW::ROLLED && !inside(first.w, source_size[W]));
                    if (TRANSPOSED && AlongD::ROLLED && (AlongW::ROLLED ? misses : __all_sync(ALL_LANES, misses))) continue;
                    Acc weights[PLANES][UNROLLED_TAPS];
                    UNROLLED(p, PLANES) UNROLLED(t, UNROLLED_TAPS) weights[p][t] = Acc(filters[p][first_tap + t]);
                    UNROLLED(p, PLANES) UNROLLED(t, UNROLLED_TAPS) weights_times_zero += weights[p][t] * 0;
                    for_each_row(volume, source_size, first, [&](int d, int h, int tap, const Acc* row) {
                        UNROLLED(t, AlongW::TAPS) UNROLLED(w, TILE_W) {
                            const int source = AlongW::source(w, t);
                            if (source >= 0) UNROLLED(p, PLANES) sums[p][d][h][w] += weights[p][tap + t] * row[source];
                        }
                    });
                }
    }

    if (!turn.computes) return;
    if (TRANSPOSED && !AlongW::ROLLED && weights_times_zero != 0)
        return careful_tile(sources, weight, targets, window, tiling, sample_group, group, first_plane, origin);
    UNROLLED(p, PLANES) {
        const int plane = first_plane + p;
        if (plane >= tiling.target_planes) break;
        const Acc shift = !TRANSPOSED && bias ? Acc(bias[group * tiling.target_planes + plane]) : Acc{};
        T* volume = targets + (sample_group * tiling.target_planes + plane) * volume_of(target_size);
        UNROLLED(d, TILE_D) UNROLLED(h, TILE_H) UNROLLED(pack, TILE_W / TARGET_PACK) {
            const TileRow row = tile_row(origin, d, h, target_size);
            Pack<T, TARGET_PACK> values;
            UNROLLED(i, TARGET_PACK) values.at[i] = T(sums[p][d][h][pack * TARGET_PACK + i] + shift);
            if (row.exists && origin.w + pack * TARGET_PACK < target_size[W])
                reinterpret_cast<Pack<T, TARGET_PACK>*>(volume + row.offset)[pack] = values;
        }
    }
}
