// Computes a term (term.cuh) of shape (N, C, positions) straight into the packed layout (units, N, positions, UNIT).
// STAGE is 0 for a plain copy, 1 for the term's value and 2 for its gradient. With ROUNDS, values are rounded to TF32.
// With TOTALS, it also overwrites `totals` (C, N, blocks) with each block's sums, for the gradient of a bias.
//
// A block has some positions of one unit and sample. A thread transposes CHUNK channels by POSITIONS positions in registers.
#include "conv/tile.cuh"
#include "term.cuh"

struct Placing {
    i64 positions;
    i64 samples;
    i64 sample_step;  // in x
    Divisor blocks;  // for one unit of one sample
    Divisor units;  // of one group
    Divisor all_units;
    u32 channels;  // of one group; the rest of its last unit is zeros
    u32 first_unit;  // in the packed array, which may hold other terms too
};

using Line = Pack<T, POSITIONS>;

// The sum of a block's lines for each channel of its unit, in the thread of that number. Even threads have the first half.
DEVICE Acc block_total(const Line (&lines)[CHUNK]) {
    __shared__ Acc of_warp[WARP][UNIT];
    unrolled<CHUNK>([&](int c) {
        Acc sum = 0;
        unrolled<POSITIONS>([&](int p) { sum += Acc(lines[c].at[p]); });
        unrolled<4>([&](int step) { sum += __shfl_xor_sync(ALL_LANES, sum, 2 << step); });
        if (threadIdx.x % WARP < 2) of_warp[threadIdx.x / WARP][threadIdx.x % 2 * CHUNK + c] = sum;
    });
    __syncthreads();
    Acc total = 0;
    for (int warp = 0; threadIdx.x < UNIT && warp < blockDim.x / WARP; warp++) total += of_warp[warp][threadIdx.x];
    return total;
}

extern "C" __global__ void pack_term(const T* __restrict__ x, const T* __restrict__ grad, const Acc* means, const Acc* variances,
                                     const Acc* weights, const Acc* bias, const Acc* grad_means, u8* __restrict__ packed, Acc* totals,
                                     Placing job, Sets sets) {
    const u32 plane = blockIdx.x / job.blocks, sample = plane / job.all_units, unit = plane % job.all_units;
    const u32 first_channel = unit / job.units * job.channels + unit % job.units * UNIT, half = threadIdx.x % 2;
    const int channels = job.channels - unit % job.units * UNIT;
    const i64 position = (i64(blockIdx.x % job.blocks) * (blockDim.x / 2) + threadIdx.x / 2) * POSITIONS;
    const int own_channels = position < job.positions ? channels - half * CHUNK : 0;

    // The loads are under way while a few threads work out what each channel needs.
    Line lines[CHUNK] = {}, grads[CHUNK] = {};
    const i64 first = sample * job.sample_step + (first_channel + half * CHUNK) * job.positions + position;
    unrolled<CHUNK>([&](int c) {
        if (c >= own_channels) return;
        lines[c] = *reinterpret_cast<const Line*>(x + first + c * job.positions);
        if (STAGE == 2) grads[c] = *reinterpret_cast<const Line*>(grad + first + c * job.positions);
    });
    if (STAGE > 0) {
        __shared__ Row rows[UNIT];
        if (threadIdx.x < min(channels, UNIT))
            rows[threadIdx.x] =
                Row::of(sample * sets.channels + first_channel + threadIdx.x, sets, means, variances, weights, bias, grad_means);
        __syncthreads();
        unrolled<CHUNK>([&](int c) {
            if (c >= own_channels) return;
            const Row row = rows[half * CHUNK + c];
            unrolled<POSITIONS>([&](int p) {
                lines[c].at[p] =
                    STAGE == 1 ? row.value(lines[c].at[p], sets) : row.gradient(lines[c].at[p], grads[c].at[p], sets, grad_means);
            });
        });
    }
    if (TOTALS) {
        const Acc total = block_total(lines);
        if (threadIdx.x < min(channels, UNIT))
            totals[((first_channel + threadIdx.x) * job.samples + sample) * job.blocks.value + blockIdx.x % job.blocks] = total;
    }
    if (position >= job.positions) return;

    packed += (((job.first_unit + unit) * job.samples + sample) * job.positions + position) * UNIT_BYTES + half * CHUNK_BYTES;
    unrolled<POSITIONS>([&](int p) {
        Chunk column;
        unrolled<CHUNK>([&](int c) { column.at[c] = lines[c].at[p]; });
        store_chunk(packed + p * UNIT_BYTES, column);
    });
}
