// A 1x1 convolution with a few FILTERS, such as a network's last, of a term (term.cuh) of shape (N, C, positions).
// It has so little arithmetic that packing the term would cost more than all the rest, so it reads it in place.
// Positions come in whole chunks, and channels in whole BANDs.
#include "conv/tile.cuh"
#include "term.cuh"

constexpr int MOST_CHANNELS = 256, BAND = 4;

// A thread makes one chunk of each filter's results. A sample has `blocks` blocks.
extern "C" __global__ void head_forward(const T* __restrict__ x, const Acc* means, const Acc* variances, const Acc* weights,
                                        const Acc* bias, const T* filters, const T* filter_bias, T* __restrict__ y, i64 chunks, u32 blocks,
                                        Sets sets) {
    __shared__ Row rows[MOST_CHANNELS];
    __shared__ Acc factors[MOST_CHANNELS][FILTERS];
    const int channels = sets.channels;
    const i64 sample = blockIdx.x / blocks, chunk = i64(blockIdx.x % blocks) * blockDim.x + threadIdx.x;
    for (int c = threadIdx.x; c < channels; c += blockDim.x) {
        rows[c] = Row::of(sample * channels + c, sets, means, variances, weights, bias, nullptr);
        unrolled<FILTERS>([&](int k) { factors[c][k] = Acc(filters[k * channels + c]); });
    }
    __syncthreads();
    if (chunk >= chunks) return;

    Acc sums[FILTERS][CHUNK];
    unrolled<FILTERS * CHUNK>([&](int i) { sums[i / CHUNK][i % CHUNK] = filter_bias ? Acc(filter_bias[i / CHUNK]) : 0; });
    const Chunk* source = reinterpret_cast<const Chunk*>(x) + sample * channels * chunks + chunk;
#pragma unroll 1
    for (int first = 0; first < channels; first += BAND) {
        Chunk lines[BAND];
        unrolled<BAND>([&](int c) { lines[c] = source[(first + c) * chunks]; });
        unrolled<BAND * CHUNK>([&](int i) {
            const int c = first + i / CHUNK, p = i % CHUNK;
            const Acc value = Acc(rows[c].value(lines[i / CHUNK].at[p], sets));
            unrolled<FILTERS>([&](int k) { sums[k][p] = fma(factors[c][k], value, sums[k][p]); });
        });
    }
    unrolled<FILTERS>([&](int k) {
        Chunk results;
        unrolled<CHUNK>([&](int p) { results.at[p] = T(sums[k][p]); });
        reinterpret_cast<Chunk*>(y)[(sample * FILTERS + k) * chunks + chunk] = results;
    });
}

// All gradients from one reading of the term. A block has one band of one sample, and one of `splits` shares of its chunks.
// Overwrites partials (FILTERS * C + FILTERS, N, splits) for the filters and their bias; and, unless they are null, dx
// and the term's gradient sums (C, N, splits, 2).
extern "C" __global__ void head_gradients(const T* __restrict__ x, const Acc* means, const Acc* variances, const Acc* weights,
                                          const Acc* bias, const T* filters, const T* __restrict__ grad_output, T* __restrict__ dx,
                                          Acc* partials, Acc* term_sums, i64 chunks, u32 splits, Sets sets) {
    const u32 channels = sets.channels, first = blockIdx.x % (channels / BAND) * BAND;
    const i64 piece = blockIdx.x / (channels / BAND), pieces = gridDim.x / (channels / BAND), sample = piece / splits;
    __shared__ Row rows[BAND];
    if (threadIdx.x < BAND)
        rows[threadIdx.x] = Row::of(sample * channels + first + threadIdx.x, sets, means, variances, weights, bias, nullptr);
    __syncthreads();

    Acc factors[BAND][FILTERS], products[BAND][FILTERS] = {}, totals[FILTERS] = {};
    GradientSums sums[BAND] = {};
    unrolled<BAND * FILTERS>([&](int i) { factors[i % BAND][i / BAND] = dx ? Acc(filters[i / BAND * channels + first + i % BAND]) : 0; });
#pragma unroll 1
    for (i64 chunk = piece % splits * blockDim.x + threadIdx.x; chunk < chunks; chunk += splits * blockDim.x) {
        const i64 at = (sample * channels + first) * chunks + chunk;
        Chunk lines[BAND], grads[FILTERS];
        unrolled<BAND>([&](int c) { lines[c] = reinterpret_cast<const Chunk*>(x)[at + c * chunks]; });
        unrolled<FILTERS>([&](int k) { grads[k] = reinterpret_cast<const Chunk*>(grad_output)[(sample * FILTERS + k) * chunks + chunk]; });
        unrolled<CHUNK>([&](int p) {
            unrolled<FILTERS>([&](int k) { totals[k] += Acc(grads[k].at[p]); });
            unrolled<BAND>([&](int c) {
                const Acc value = Acc(rows[c].value(lines[c].at[p], sets));
                Acc grad = 0;
                unrolled<FILTERS>([&](int k) {
                    grad = fma(factors[c][k], Acc(grads[k].at[p]), grad);
                    products[c][k] = fma(Acc(grads[k].at[p]), value, products[c][k]);
                });
                sums[c].add(rows[c], lines[c].at[p], T(grad), sets);
                lines[c].at[p] = T(grad);
            });
        });
        if (dx) unrolled<BAND>([&](int c) { reinterpret_cast<Chunk*>(dx)[at + c * chunks] = lines[c]; });
    }

    const auto store = [&](Acc* array, u32 row, Acc own) {
        const Acc sum = block_sum(own);
        if (threadIdx.x == 0) array[row * pieces + piece] = sum;
    };
    unrolled<BAND * FILTERS>([&](int i) { store(partials, i / BAND * channels + first + i % BAND, products[i % BAND][i / BAND]); });
    if (first == 0) unrolled<FILTERS>([&](int k) { store(partials, FILTERS * channels + k, totals[k]); });
    if (!term_sums) return;
    unrolled<BAND>([&](int c) {
        const GradientSums all{block_sum(sums[c].plain), block_sum(sums[c].weighted * rows[c].inverse)};
        if (threadIdx.x == 0) reinterpret_cast<GradientSums*>(term_sums)[(first + c) * pieces + piece] = all;
    });
}
