// The moments of a brick's results, for the normalization that follows: final_moments (normalization.cu) joins them.
#pragma once
#include "conv/tile_store.cuh"
#include "moments.cuh"

// Where the moments lie in an array (3, filters, bricks of all samples).
struct MomentPlaces {
    i64 origin;
    i64 group_step;
    i64 row_step;
    i64 plane;
    i64 phase_step;
    i64 sample_gap;  // the bricks that other phases have in a sample
};

// Four lanes share one.
DEVICE float sum_of_row(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

// For the half types. The whole block calls it once it has stored the sums, which it overwrites with what was stored.
// `first` is the place of the tile's first row, of which `rows` exist.
template <class Locate> DEVICE void store_moments(Tile& sums, float* first, const MomentPlaces& places, int rows, Locate&& locate) {
#if MATH == MATH_HALF && PHASES == 1
    static_assert(WARPS_N * TILE_M * sizeof(Moments) <= THREADS / WARP * STAGING_BYTES, "they are staged like the results");
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    u32 real[(WARP_WIDTH - 1) / WARP + 1], count = 0;
    unrolled<(WARP_WIDTH - 1) / WARP + 1>([&](int i) {
        const u32 lanes = __ballot_sync(ALL_LANES, i * WARP + lane < WARP_WIDTH && locate(i * WARP + lane).phases > 0);
        count += __popc(lanes), real[i] = lanes >> lane % 4 * 2;
    });
    const auto for_real = [&](auto visit) {
        unrolled<4 * FRAGMENTS_N>([&](int j) {
            const int column = j / 2 * 8 + j % 2;
            const bool is_real = real[column / WARP] >> column % WARP & 1;
            unrolled<THREAD_ROWS>([&](int i) { visit(i, sums[0][i / 2][j / 4].at[j % 4 / 2 * 4 + i % 2 * 2 + j % 2], is_real); });
        });
    };
    float means[THREAD_ROWS] = {}, squares[THREAD_ROWS] = {};
    for_real([&](int i, float& value, bool is_real) {
        value = float(T(value));
        if (is_real) means[i] += value;
    });
    unrolled<THREAD_ROWS>([&](int i) { means[i] = sum_of_row(means[i]) / max(count, 1u); });
    for_real([&](int i, float value, bool is_real) {
        if (is_real) squares[i] += (value - means[i]) * (value - means[i]);
    });

    Moments* staged = reinterpret_cast<Moments*>(shared_memory());
    __syncthreads();
    unrolled<THREAD_ROWS>([&](int i) {
        const Moments own{float(count), means[i], sum_of_row(squares[i])};
        if (lane % 4 == 0) staged[warp / WARPS_M * TILE_M + warp % WARPS_M * FRAGMENT + lane / 4 + row_offset(i)] = own;
    });
    __syncthreads();
    if (threadIdx.x >= min(rows, TILE_M)) return;
    Moments moments{};
#pragma unroll 1
    for (int i = 0; i < WARPS_N; i++) moments.add(staged[i * TILE_M + threadIdx.x]);
    moments.store(first + threadIdx.x * places.row_step, places.plane);
#endif
}
