// The two ends of line_correlate.cu's sums: from the bias, and to a channels-first array and the moments of its rows.
#pragma once
#include "conv/lines.cuh"
#include "moments.cuh"
#include "term.cuh"

// In lane 4 g + t, sums[n][j][2 i + e] is position j + HALF * i of stretch g in row 8 n + 2 t + e.
constexpr int HALF = STRETCH / 2, THREAD_ROWS = 2 * EIGHTS;
using Tile = float[EIGHTS][HALF][4];

DEVICE u32 row_of(int i, u32 lane) { return i / 2 * 8 + lane % 4 * 2 + i % 2; }
DEVICE float& sum_at(Tile& sums, int row, int position) { return sums[row / 2][position % HALF][position / HALF * 2 + row % 2]; }

// Where a brick's stretches lie in the result, in elements.
struct Results {
    u32 stretches[64];  // each is a StretchPlace
    int step[2];  // from one position to the next, along D and H
    int spacing[2];  // the same within a brick
    int size[3];
    i64 row_step;
    i64 sample_step;
    i64 moments_plane;  // moments are (3, filters, bricks of all samples)
};

// How many positions the result has from some place on to the end of its line: none, if the place is idle.
struct Run {
    i64 offset;
    int length;
};

struct Destination {
    const Results& results;
    Place first;  // in the result
    u32 first_stretch;

    DEVICE Destination(const Results& results, const Place& first, const int (&first_target)[2], u32 first_stretch)
        : results(results),
          first{first.n, first_target[D] + first.d * results.step[D], first_target[H] + first.h * results.step[H], first.w},
          first_stretch(first_stretch) {}

    DEVICE Run at(u32 g, u32 position) const {
        const StretchPlace place(results.stretches[first_stretch + g]);
        const int d = first.d + place.d * results.spacing[D], h = first.h + place.h * results.spacing[H],
                  w = first.w + place.w * STRETCH + position;
        const bool real = !place.idle & inside(d, results.size[D]) & inside(h, results.size[H]);
        return {first.n * results.sample_step + (i64(d) * results.size[H] + h) * results.size[W] + w, real ? results.size[W] - w : 0};
    }
};

DEVICE void start_with_bias(Tile& sums, const T* bias, int rows) {
    const u32 lane = fresh(threadIdx.x);
    unrolled<THREAD_ROWS>([&](int i) {
        const float value = bias && int(row_of(i, lane)) < rows ? float(bias[row_of(i, lane)]) : 0;
        unrolled<STRETCH>([&](int position) { sum_at(sums, i, position) = value; });
    });
}

// The batch normalization and the activation that follow in evaluation. Each of the arrays has one value for each row of
// all groups, or is null.
DEVICE void fold_in(Tile& sums, const float* means, const float* variances, const float* weights, const float* shifts, const Sets& sets,
                    u32 first_row, int rows) {
    const Sets one_for_each_row{1ll << 32, 1, 1ll << 32, sets.eps};
    unrolled<THREAD_ROWS>([&](int i) {
        const u32 own = row_of(i, fresh(threadIdx.x));
        const Row row = Row::of(int(own) < rows ? first_row + own : 0, one_for_each_row, means, variances, weights, shifts, nullptr);
        unrolled<STRETCH>([&](int position) { sum_at(sums, i, position) = float(row.value(T(sum_at(sums, i, position)), sets)); });
    });
}

// A warp's results pass through shared memory, four rows at a time, so that neighbouring lanes store neighbouring
// positions. The gaps between the rows keep both accesses free of conflicts.
constexpr int POSITIONS = 8 * STRETCH, STAGING_BYTES = 4 * POSITIONS * sizeof(T) + 80;

DEVICE constexpr u32 staged_at(u32 row, u32 position) {
    return (row * POSITIONS + position) * sizeof(T) + row % 2 * 16 + row / 2 * (1024 / STRETCH);
}
DEVICE u32 staging_of(u32 warp) { return shared_base() + warp * STAGING_BYTES; }

// Stores TARGET_COUNT staged results if `row` is below `rows`. Predicated by hand, or the compiler branches around each.
template <int OFFSET> DEVICE void pass_on(u32 staged, u8* target, int rows, int row) {
#define PASS_ON(TYPE, VALUE) \
    asm volatile("{ .reg .pred p; .reg .b16 h; .reg .b32 a, b, c, d; setp.lt.s32 p, %4, %3; ld.shared." TYPE " " VALUE \
                 ", [%0+%1]; " \
                 "@p st.global." TYPE " [%2], " VALUE "; }" ::"r"(staged), \
                 "n"(OFFSET), "l"(target), "r"(rows), "r"(row) \
                 : "memory")
    if constexpr (TARGET_COUNT == 1) PASS_ON("b16", "h");
    else if constexpr (TARGET_COUNT == 2) PASS_ON("b32", "a");
    else if constexpr (TARGET_COUNT == 4) PASS_ON("v2.b32", "{a,b}");
    else PASS_ON("v4.b32", "{a,b,c,d}");
#undef PASS_ON
}

// `target` is the warp's first row, of which `rows` exist. The length of its lines is a multiple of TARGET_COUNT.
DEVICE void store_tile(Tile& sums, T* target, int rows, const Destination& destination) {
    constexpr int PIECES = POSITIONS / TARGET_COUNT, ROWS_AT_ONCE = PIECES < WARP ? 2 : 1, TURNS = PIECES * ROWS_AT_ONCE / WARP;
    const u32 thread = fresh(threadIdx.x), lane = thread % WARP, own_row = lane / PIECES, own_position = lane % PIECES * TARGET_COUNT;
    const u32 written = staging_of(thread / WARP) + staged_at(lane % 4, lane / 4 * STRETCH);
    const u32 read = staging_of(thread / WARP) + staged_at(own_row, own_position);
    u8* places[TURNS];
    int wanted[TURNS];
    unrolled<TURNS>([&](int turn) {
        const u32 position = own_position + turn * WARP * TARGET_COUNT;
        const Run run = destination.at(position / STRETCH, position % STRETCH);
        places[turn] = kept(reinterpret_cast<u8*>(target + run.offset + 2 * own_row * destination.results.row_step));
        wanted[turn] = kept(run.length > 0 ? rows - 2 * int(own_row) : 0);
    });
    const i64 row_bytes = kept(destination.results.row_step * sizeof(T));
    unrolled<THREAD_ROWS>([&](int i) {
        __syncwarp();
        unrolled<STRETCH / CHUNK>([&](int chunk) {
            Pack<u32, 4> pairs;
            const auto sum = [&](int position) { return sum_at(sums, i, chunk * CHUNK + position); };
            unrolled<4>([&](int j) { pairs.at[j] = pair_of(sum(2 * j), sum(2 * j + 1), T{}); });
            shared_at<Pack<u32, 4>>(written + chunk * CHUNK_BYTES) = pairs;
        });
        __syncwarp();
        unrolled<4 / ROWS_AT_ONCE * TURNS>([&](auto k) {
            constexpr int TURN = k % TURNS, STAGED_ROW = k / TURNS * ROWS_AT_ONCE;
            const int row = i / 2 * 8 + 2 * STAGED_ROW + i % 2;
            pass_on<staged_at(STAGED_ROW, TURN * WARP * TARGET_COUNT)>(read, places[TURN] + row * row_bytes, wanted[TURN], row);
        });
    });
}

// Of the results as they were stored, for the normalization that follows. The whole block calls it. `first` is the
// place of the block's first row, of which `rows` exist.
DEVICE void store_moments(Tile& sums, float* first, int rows, u32 filter_warps, u32 row_step, const Destination& destination) {
    static_assert(FILTERS * sizeof(Moments) <= STAGING_BYTES, "they are staged like the results");
    const u32 thread = fresh(threadIdx.x);
    const auto of_row = [](float value) {  // eight lanes share one
        unrolled<3>([&](int i) { value += __shfl_xor_sync(ALL_LANES, value, 4 << i); });
        return value;
    };
    const int length = min(max(destination.at(thread % WARP / 4, 0).length, 0), STRETCH);
    const float count = of_row(length);
    __syncwarp();
    unrolled<THREAD_ROWS>([&](int i) {
        float sum = 0, squares = 0;
        unrolled<STRETCH>([&](int position) {
            float& value = sum_at(sums, i, position);
            value = float(T(value));
            if (position < length) sum += value;
        });
        const float mean = of_row(sum) / max(count, 1.0f);
        unrolled<STRETCH>([&](int position) {
            const float deviation = sum_at(sums, i, position) - mean;
            if (position < length) squares += deviation * deviation;
        });
        const Moments own{count, mean, of_row(squares)};
        if (thread % WARP < 4) shared_at<Moments>(staging_of(thread / WARP) + row_of(i, thread) * sizeof(Moments)) = own;
    });
    __syncthreads();
    if (thread >= min(rows, filter_warps * FILTERS)) return;
    Moments moments{};
#pragma unroll 1
    for (u32 warp = thread / FILTERS; warp < blockDim.x / WARP; warp += filter_warps)
        moments.add(shared_at<Moments>(staging_of(warp) + thread % FILTERS * sizeof(Moments)));
    moments.store(first + i64(thread) * row_step, destination.results.moments_plane);
}
