// Max pooling, and its gradient as a gather. Each output's choice is kept as a place in the dilated window,
// (d * extent[H] + h) * extent[W] + w, in the integer type CHOICE: one byte for the usual windows.
#include "gather.cuh"
#include "term.cuh"

constexpr int NOWHERE = 0x7fffffff;  // a dilated window can miss the input; as a CHOICE, this is no place either

struct Candidate {
    Acc value;
    int place;
};

DEVICE Candidate exchanged(Candidate own, int distance) { return {exchanged(own.value, distance), exchanged(own.place, distance)}; }

// PyTorch's choice: the last NaN, or else the first of the largest.
struct Better {
    DEVICE Candidate operator()(Candidate a, Candidate b) const {
        const bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
        const bool takes_b = b_is_nan ? !a_is_nan || b.place > a.place : b.value > a.value || (b.value == a.value && b.place < a.place);
        return takes_b ? b : a;
    }
};

DEVICE Candidate nothing() { return {__uint_as_float(0xff800000), NOWHERE}; }  // minus infinity

DEVICE int extent_of(const Window& window, Axis axis) { return (window.kernel[axis] - 1) * window.dilation[axis] + 1; }

DEVICE int place_of(const Window& window, int d, int h, int w) { return (d * extent_of(window, H) + h) * extent_of(window, W) + w; }

// Where the grid has a y axis, y and choices are (splits, *y.shape).
// With OF_TERM it pools the values of a term (term.cuh), and each slab must be staged and VOLUMES deep.
extern "C" __global__ void max_pool(const T* x, const Acc* means, const Acc* variances, const Acc* weights, const Acc* bias, T* y,
                                    CHOICE* choices, Sets sets, Window window, const __grid_constant__ Slabs slabs) {
    const auto corner = [&](Axis axis, int at) { return at * window.stride[axis] - window.before[axis]; };
    Slab slab(slabs, [&](Axis axis, int at) {
        return Range{max(corner(axis, at), 0), min(corner(axis, at) + extent_of(window, axis), window.input[axis])};
    });
    const T* source = slab.load(x);
    T* largest = slab.target(y);
    CHOICE* chosen = slab.target(choices);
    __shared__ Row shared_rows[VOLUMES];
    if (OF_TERM && threadIdx.x < VOLUMES)
        shared_rows[threadIdx.x] = Row::of(slab.first_volume + threadIdx.x, sets, means, variances, weights, bias, nullptr);
    slab.for_each_job([&](const Job& job) {
        Row rows[VOLUMES];
#pragma unroll
        for (int v = 0; OF_TERM && v < VOLUMES; v++) rows[v] = shared_rows[v];
        const int front = corner(D, job.at.d), top = corner(H, job.at.h), left = corner(W, job.at.w);
        Values<Candidate> best;
#pragma unroll
        for (int v = 0; v < VOLUMES; v++) best[v] = nothing();
        slab.for_rows(job, {0, window.kernel[D]}, {0, window.kernel[H]}, {0, window.kernel[W]}, [&](int d, int h, auto columns) {
            d *= window.dilation[D], h *= window.dilation[H];
            if (!inside(front + d, window.input[D]) || !inside(top + h, window.input[H])) return;
            const Index row = slab.source.index(job.volume, front + d, top + h, left);
            columns([&](int tap) {
                const int w = tap * window.dilation[W], place = place_of(window, d, h, w);
                if (!inside(left + w, window.input[W])) return;
                const bool is_first = best[0].place == NOWHERE;
#pragma unroll
                for (int v = 0; v < VOLUMES; v++) {
                    if (!job.has(v)) continue;
                    // A hand meets its places in ascending order, which makes this `Better`.
                    const T element = source[row + w + v * slab.source.pitch[0]];
                    const Acc value = Acc(OF_TERM ? rows[v].value(element, sets) : element);
                    if (value > best[v].value || value != value || is_first) best[v] = {value, place};
                }
            });
        });
        slab.finish(job, best, Better{}, [&](Index index, Candidate won) { largest[index] = T(won.value), chosen[index] = won.place; });
    });
    slab.store(largest, y), slab.store(chosen, choices);
}

// A warp for each of `count` outputs chooses among the partial results (splits, count).
extern "C" __global__ void best_of_splits(const T* values, const CHOICE* places, T* y, CHOICE* choices, i64 count, int splits) {
    for_each_team(count, WARP, [&](i64 output, int member) {
        Candidate best = nothing();
        for (i64 at = member * count + output; output < count && at < splits * count; at += WARP * count)
            best = Better{}(best, {Acc(values[at]), places[at]});
        best = team_reduce(best, WARP, Better{});
        if (output < count && !member) y[output] = T(best.value), choices[output] = best.place;
    });
}

// Overwrites dx. Staged slabs can add an `addend` of its shape, whose samples have `sample_size` elements and then a `gap`.
// Both are multiples of 16 bytes.
extern "C" __global__ void max_pool_gradient(const T* grad_output, const CHOICE* choices, const T* addend, T* dx, i64 sample_size, i64 gap,
                                             Window window, const __grid_constant__ Slabs slabs) {
    const auto covering = [&](Axis axis, int at) {  // the windows that span an input
        const u32 padded = at + window.before[axis], extent = extent_of(window, axis), stride = window.stride[axis];
        return Range{padded < extent ? 0 : int((padded - extent) / stride) + 1, min(int(padded / stride) + 1, window.output[axis])};
    };
    Slab slab(slabs, covering);
    const T* grads = slab.load(grad_output);
    const CHOICE* chosen = slab.load(choices);
    T* target = slab.target(dx);
    slab.for_each_job([&](const Job& job) {
        const auto offset = [&](Axis axis, int at, int output) { return at + window.before[axis] - output * window.stride[axis]; };
        Values<Acc> sums = {};
        slab.for_rows(job, covering(D, job.at.d), covering(H, job.at.h), covering(W, job.at.w), [&](int d, int h, auto columns) {
            columns([&](int w) {
                const int place = place_of(window, offset(D, job.at.d, d), offset(H, job.at.h, h), offset(W, job.at.w, w));
#pragma unroll
                for (int v = 0; v < VOLUMES; v++) {
                    if (!job.has(v)) continue;
                    const Index index = slab.source.index(job.volume + v, d, h, w);
                    const Acc grad = Acc(grads[index]);
                    sums[v] += chosen[index] == place ? grad : 0;
                }
            });
        });
        slab.finish(job, sums, Plus{}, [&](Index index, Acc sum) { target[index] = T(sum); });
    });
    if (!addend) return slab.store(target, dx);
    slab.store(target, dx, [&](auto* shared, auto* global) {
        const i64 at = reinterpret_cast<T*>(global) - dx;
        auto sum = *shared, other = *reinterpret_cast<const decltype(sum)*>(addend + at + at / sample_size * gap);
#pragma unroll
        for (int i = 0; i < sizeof(sum) / sizeof(T); i++) sum.at[i] = T(Acc(sum.at[i]) + Acc(other.at[i]));
        *global = sum;
    });
}
