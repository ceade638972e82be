// The epilogue for results that are the gradient of a term (term.cuh), in a half type. While they are in registers, it
// adds the gradient from the term's other reader, and takes the sums that the term's normalization needs.
#pragma once
#include "conv/brick_moments.cuh"
#include "term.cuh"

struct Receiving {
    i64 addend_gap;  // between its samples
    Sets sets;
};

// A Receiver (specs/pending.py). `addend` may be null, and so may `x` with all that follows it.
struct Receiver {
    const T* addend;
    const T* x;
    const float *means, *variances, *weights, *bias;
    float* sums;  // laid out as moments are
};

// In place of store_tile, for an aligned target and a brick within one sample, which starts at `sample_offset`.
// The tile's first row is `first_row`, and its sums go to `first_place`.
template <class Locate>
DEVICE void store_received(const Tile& sums, T* result, const Target& target, const Receiver& to, const Receiving& job, u32 group,
                           u32 first_row, int rows, i64 sample_offset, i64 sample_step, i64 first_place, const MomentPlaces& places,
                           Locate&& locate) {
    constexpr int COUNT = FRAGMENTS_N * BUNCHES, SIZE = sizeof(Bunch) / sizeof(T);
    static_assert(TILE_M * (sizeof(Row) + WARPS_N * sizeof(GradientSums)) <= THREADS / WARP * STAGING_BYTES, "they are staged");
    using Values = Pack<T, SIZE>;
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int own_row = warp % WARPS_M * FRAGMENT + lane / 4;
    const i64 origin = target.origin + group * target.group_step + (target.first_row + first_row) * target.row_step + sample_offset;

    Values grads[THREAD_ROWS][COUNT];
    unrolled<THREAD_ROWS * COUNT>([&](int k) {
        const Bunch bunch = bunch_of(sums, k / COUNT, k % COUNT);
        memcpy(&grads[k / COUNT][k % COUNT], &bunch, sizeof(Bunch));
    });
    int offsets[COUNT];  // in a row, or -1 for an idle bunch
    unrolled<(WARP_WIDTH - 1) / WARP + 1>([&](int part) {
        const Column column = locate(part * WARP + lane);
        const int offset = column.phases > 0 ? int(column.offset - sample_offset) : -1;
        unrolled<WARP * BUNCHES / FRAGMENT>([&](int k) {
            const int j = part * WARP * BUNCHES / FRAGMENT + k;
            if (j < COUNT) offsets[j] = __shfl_sync(ALL_LANES, offset, first_bunch() + k * FRAGMENT / BUNCHES);
        });
    });
    // Idle bunches and rows past the end read something harmless, so that no load waits behind a branch.
    const auto at = [&](auto* array, int i, int j) {
        return array + origin + min(own_row + row_offset(i), rows - 1) * target.row_step + u32(max(offsets[j], 0));
    };
    const auto read = [&](const T* array, int i, int j) { return *reinterpret_cast<const Values*>(at(array, i, j)); };

    if (to.addend) {
        const T* addend = to.addend + origin / sample_step * job.addend_gap;
        unrolled<THREAD_ROWS * COUNT>([&](int k) {
            Values &own = grads[k / COUNT][k % COUNT], other = read(addend, k / COUNT, k % COUNT);
            unrolled<SIZE / 2>([&](int p) {
                const auto sum = [&](int e) { return float(own.at[2 * p + e]) + float(other.at[2 * p + e]); };
                const u32 pair = pair_of(sum(0), sum(1), T{});
                memcpy(own.at + 2 * p, &pair, sizeof(pair));
            });
        });
    }
    unrolled<THREAD_ROWS * COUNT>([&](int k) {
        const int i = k / COUNT, j = k % COUNT;
        if (offsets[j] < 0) grads[i][j] = {};
        else if (own_row + row_offset(i) < rows) *reinterpret_cast<Values*>(at(result, i, j)) = grads[i][j];
    });
    if (!to.x) return;

    Row* staged_rows = reinterpret_cast<Row*>(shared_memory());
    GradientSums* staged = reinterpret_cast<GradientSums*>(staged_rows + TILE_M);
    if (threadIdx.x < TILE_M) {
        const i64 number = origin / target.row_step + min(int(threadIdx.x), rows - 1);
        staged_rows[threadIdx.x] = Row::of(number, job.sets, to.means, to.variances, to.weights, to.bias, nullptr);
    }
    __syncthreads();
    unrolled<THREAD_ROWS>([&](int i) {
        const Row row = staged_rows[own_row + row_offset(i)];
        GradientSums own{};
        unrolled<COUNT>([&](int j) {
            const Values x = read(to.x, i, j);
            unrolled<SIZE>([&](int e) { own.add(row, x.at[e], grads[i][j].at[e], job.sets); });
        });
        own = {sum_of_row(own.plain), sum_of_row(own.weighted) * row.inverse};
        if (lane % 4 == 0) staged[warp / WARPS_M * TILE_M + own_row + row_offset(i)] = own;
    });
    __syncthreads();
    if (threadIdx.x >= min(rows, TILE_M)) return;
    float plain = 0, weighted = 0;
    unrolled<WARPS_N>(
        [&](int i) { plain += staged[i * TILE_M + threadIdx.x].plain, weighted += staged[i * TILE_M + threadIdx.x].weighted; });
    reinterpret_cast<GradientSums*>(to.sums)[first_place + threadIdx.x * places.row_step] = {plain, weighted};
}
