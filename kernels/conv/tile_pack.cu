// Into and out of the tile engine's layout (tile.cuh). With ROUNDS, values are rounded to TF32 on the way in.
//
// Taps can be folded into the channels. One channel with 27 taps then fills two units instead of 27, and a kernel
// that equals its stride leaves a plain matrix.
#include "conv/tile.cuh"

// On each axis, packed position p holds the source at p * step + start, plus tap * dilation for a folded tap.
struct Packing {
    Grid grid;
    u32 cells;
    u32 samples;  // the grid goes on beyond them, with zeros
    int start[3];
    int step[3];
    int dilation[3];
    int size[3];
    Grid folded;
    u32 channels;  // of one group, folded taps included
    Divisor units;  // of one group
    u32 all_units;
    u32 unit_bytes;
    u32 pitch;  // positions in a packed line
    i64 origin;
    i64 sample_step;
    i64 group_step;
    i64 channel_step;
    bool whole_chunks;  // a chunk's folded taps are one aligned load
};

// Where nothing is folded, a thread transposes CHUNK channels by COUNT positions in registers, for several units.
// A cell of the grid is such a stretch of a line, aligned in the source.
template <int COUNT> DEVICE void pack_unfolded(const T* __restrict__ source, u8* packed, const Packing& job) {
    const Cell cell(blockIdx.x * (blockDim.x / 2) + threadIdx.x / 2, job.grid);
    if (cell.number >= job.cells) return;
    const int half = threadIdx.x % 2, first = cell.w * COUNT - (job.start[W] & (COUNT - 1));
    const int d = cell.d * job.step[D] + job.start[D], h = cell.h * job.step[H] + job.start[H], w = first * job.step[W] + job.start[W];
    const bool real = (cell.box < job.samples) & inside(d, job.size[D]) & inside(h, job.size[H]) & inside(w, job.size[W]);
    const bool whole = __all_sync(__activemask(), first >= 0 && first + COUNT <= job.pitch);  // one path for the warp
    const int channels = real ? job.channels - half * CHUNK : 0;
    const i64 channel_bytes = kept(job.channel_step * sizeof(T));
    source = kept(source + job.origin + cell.box * job.sample_step + (i64(d) * job.size[H] + h) * job.size[W] + w +
                  half * CHUNK * job.channel_step);
    packed = kept(packed + i64(int(cell.line * job.pitch) + first) * UNIT_BYTES + half * CHUNK_BYTES);
#pragma unroll 1
    for (u32 unit = blockIdx.y; unit < job.all_units; unit += gridDim.y) {
        const u32 channel = unit % job.units * UNIT;
        const u8* from = reinterpret_cast<const u8*>(source + unit / job.units * job.group_step) + channel * channel_bytes;
        const int remaining = channels - channel;
        uint4 lines[CHUNK] = {};
        Chunk column = {};
        const auto load = [&](int c) {
            if (COUNT > 1) lines[c] = __ldg(reinterpret_cast<const uint4*>(from));
            else column.at[c] = *reinterpret_cast<const T*>(from);
            from += channel_bytes;
        };
        if (remaining >= CHUNK) {
            unrolled<CHUNK>(load);
        } else if (remaining > 0) {
            unrolled<CHUNK>([&](int c) {
                if (c < remaining) load(c);
            });
        }
        u8* to = kept(packed + unit * job.unit_bytes);
        if constexpr (COUNT == 1) {
            store_chunk(to, column);
        } else {
            const auto word = [&](int c, int i) { return i == 0 ? lines[c].x : i == 1 ? lines[c].y : i == 2 ? lines[c].z : lines[c].w; };
            Pack<u32, 4> chunks[COUNT];
#pragma unroll
            for (int k = 0; k < 4 * COUNT; k++) {
                const int p = k / 4, i = k % 4;
                u32& bits = chunks[p].at[i];
                if (sizeof(T) == 2)
                    bits = __byte_perm(word(2 * i % CHUNK, p / 2), word((2 * i + 1) % CHUNK, p / 2), p % 2 ? 0x7632 : 0x5410);
                else bits = sizeof(T) == 4 ? word(i % CHUNK, p) : word(i / 2, 2 * p + i % 2);
                if (ROUNDS) bits = rounded_to_tf32(bits);
            }
            const auto store = [&](int p) { *reinterpret_cast<Pack<u32, 4>*>(to + p * UNIT_BYTES) = chunks[p]; };
            if (whole) unrolled<COUNT>(store);
            else
                unrolled<COUNT>([&](int p) {
                    if (inside(first + p, job.pitch)) store(p);
                });
        }
    }
}

// For lines of whole chunks, and for any others.
extern "C" __global__ void pack_lines(const T* source, u8* packed, Packing job) { pack_unfolded<CHUNK>(source, packed, job); }
extern "C" __global__ void pack_positions(const T* source, u8* packed, Packing job) { pack_unfolded<1>(source, packed, job); }

// With folded taps. A thread finds the channels and taps of one chunk, and gathers them at several positions.
extern "C" __global__ void pack_windows(const T* __restrict__ source, u8* packed, Packing job) {
    constexpr int NOWHERE = -(1 << 30) - 1;
    const u32 half = threadIdx.x % 2;
    for (u32 unit = blockIdx.y; unit < job.all_units; unit += gridDim.y) {
        const u32 first = unit % job.units * UNIT + half * CHUNK;
        const int remaining = job.channels - first;
        Point taps[CHUNK];
        const u8* from[CHUNK];
#pragma unroll
        for (int c = 0; c < CHUNK; c++) {
            const Cell tap(first + c, job.folded);
            taps[c] = {tap.d * job.dilation[D] + job.start[D], tap.h * job.dilation[H] + job.start[H],
                       tap.w * job.dilation[W] + job.start[W]};
            const i64 offset = tap.box * job.channel_step + (i64(taps[c].d) * job.size[H] + taps[c].h) * job.size[W] + taps[c].w;
            from[c] = kept(reinterpret_cast<const u8*>(source + job.origin + unit / job.units * job.group_step + offset));
            if (c >= remaining) taps[c].d = NOWHERE;
        }
#pragma unroll 1
        for (u32 number = blockIdx.x * (blockDim.x / 2) + threadIdx.x / 2; number < job.cells; number += gridDim.x * (blockDim.x / 2)) {
            const Cell cell(number, job.grid);
            const int d = cell.d * job.step[D], h = cell.h * job.step[H], w = cell.w * job.step[W];
            const i64 offset = kept((cell.box * job.sample_step + (i64(d) * job.size[H] + h) * job.size[W] + w) * sizeof(T));
            const int depth = cell.box < job.samples ? job.size[D] : 0;
            const auto real = [&](int c) {
                return inside(d + taps[c].d, depth) & inside(h + taps[c].h, job.size[H]) & inside(w + taps[c].w, job.size[W]);
            };
            u8* to = packed + (unit * job.unit_bytes + number * UNIT_BYTES + half * CHUNK_BYTES);
            if (job.whole_chunks) {
                store_chunk(to, real(0) ? *reinterpret_cast<const Chunk*>(from[0] + offset) : Chunk{});
                continue;
            }
            Chunk values;
#pragma unroll
            for (int c = 0; c < CHUNK; c++) values.at[c] = real(c) ? *reinterpret_cast<const T*>(from[c] + offset) : T{};
            store_chunk(to, values);
        }
    }
}

// How rows, channels and taps of the engine lie in a weight array, in elements.
struct Filters {
    u32 items;
    Divisor rows;
    Divisor units;
    Divisor all_taps;
    Grid taps;
    Grid folded;
    u32 channels;  // folded taps included
    i64 origin;
    i64 group_step;
    i64 row_step;
    i64 tap_carry[4];
    i64 channel_carry[4];
    bool folds;
    i64 channel_step;
    i64 bias_origin;
    i64 bias_group_step;
};

// An item is one row's unit at one tap. Taps run fastest, as in the weight.
struct Item {
    u32 tap, row, unit, group;
    i64 offset;

    DEVICE Item(u32 number, const Filters& job) {
        const u32 line = number / job.all_taps, matrix = line / job.rows;
        tap = number % job.all_taps, row = line % job.rows, unit = matrix % job.units, group = matrix / job.units;
        offset = job.origin + group * job.group_step + row * job.row_step + Cell(tap, job.taps).offset(job.tap_carry);
    }

    // Calls visit(i, offset) for those of COUNT channels of the unit, from `first` on, that exist.
    template <int COUNT, class Visit> DEVICE void for_channels(u32 first, const Filters& job, Visit&& visit) const {
        first += unit * UNIT;
        if (!job.folds && first + COUNT <= job.channels) {
            const i64 base = offset + first * job.channel_step;
            unrolled<COUNT>([&](int i) { visit(i, base + i * job.channel_step); });
        } else {
            unrolled<COUNT>([&](int i) {
                if (first + i < job.channels) visit(i, offset + Cell(first + i, job.folded).offset(job.channel_carry));
            });
        }
    }
};

// Each line of the grid takes one phase.
struct PhaseFilters {
    u32 firsts[8];
    Filters jobs[8];
};

// Overwrites (groups, units, taps, rows, UNIT), from byte `first` of `packed` on, and its start with the bias or zeros.
// A thread takes COUNT channels of an item.
template <int COUNT> DEVICE void pack_items(const T* __restrict__ weight, const T* bias, u8* packed, const PhaseFilters& phases) {
    const Filters& job = phases.jobs[blockIdx.y];
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, number = thread / (UNIT / COUNT), channel = thread % (UNIT / COUNT) * COUNT;
    if (number >= job.items) return;
    const Item item(number, job);
    if (item.unit + item.tap + channel + blockIdx.y == 0)
        reinterpret_cast<Acc*>(packed)[item.group * job.rows.value + item.row] =
            bias ? Acc(bias[job.bias_origin + item.group * job.bias_group_step + item.row]) : 0;
    Pack<T, COUNT> values = {};
    item.for_channels<COUNT>(channel, job, [&](int i, i64 offset) { values.at[i] = weight[offset]; });
    const u32 step = (item.group * job.units.value + item.unit) * job.all_taps.value + item.tap;
    store_chunk(packed + (phases.firsts[blockIdx.y] + (step * job.rows.value + item.row) * UNIT_BYTES + channel * sizeof(T)), values);
}

// The second spreads few filters over more multiprocessors.
extern "C" __global__ void pack_filters(const T* weight, const T* bias, u8* packed, const __grid_constant__ PhaseFilters phases) {
    pack_items<CHUNK>(weight, bias, packed, phases);
}
extern "C" __global__ void pack_few_filters(const T* weight, const T* bias, u8* packed, const __grid_constant__ PhaseFilters phases) {
    pack_items<1>(weight, bias, packed, phases);
}

// The results of tile_grad_weight: (splits, groups, rows, pitch).
struct Partials {
    u32 splits;
    u32 all_rows;
    u32 pitch;
    bool accumulate;
};

// Adds the splits and unpacks them: over the gradients, or on top with `accumulate`. `grad_bias` may be null.
// Threads along y take every blockDim.y-th split, and then add their sums in pairs. Their number is a power of two.
extern "C" __global__ void sum_partials(const Acc* __restrict__ partials, Acc* grad_weight, Acc* grad_bias, Partials parts, Filters job) {
    constexpr int COUNT = CHUNK_BYTES / sizeof(Acc), SHARES = UNIT / COUNT;  // threads to an item
    using Values = Pack<Acc, COUNT>;
    __shared__ Values found[256];
    // After the items come the rows' bias gradients.
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, share = thread % SHARES, bias_row = thread - job.items * SHARES;
    const bool is_weight = thread / SHARES < job.items, is_bias = grad_bias && bias_row < parts.all_rows;
    const Item item(thread / SHARES, job);
    const u32 row = is_weight ? item.group * job.rows.value + item.row : bias_row;
    const u32 column =
        is_weight ? (item.unit * job.all_taps.value + item.tap) * UNIT + share * COUNT : job.units.value * job.all_taps.value * UNIT;

    Values sum = {};
    const auto add = [&](Values values) { unrolled<COUNT>([&](int i) { sum.at[i] += values.at[i]; }); };
#pragma unroll 4
    for (u32 split = threadIdx.y; split < (is_weight || is_bias ? parts.splits : 0); split += blockDim.y)
        add(*reinterpret_cast<const Values*>(partials + ((split * parts.all_rows + row) * parts.pitch + column)));
#pragma unroll 1
    for (u32 half = blockDim.y / 2; half; half /= 2) {
        if (threadIdx.y >= half && threadIdx.y < 2 * half) found[threadIdx.y * blockDim.x + threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.y < half) add(found[(threadIdx.y + half) * blockDim.x + threadIdx.x]);
    }
    if (threadIdx.y) return;
    const auto write = [&](Acc& result, Acc value) { result = parts.accumulate ? result + value : value; };
    if (is_weight) item.for_channels<COUNT>(share * COUNT, job, [&](int i, i64 offset) { write(grad_weight[offset], sum.at[i]); });
    if (is_bias) write(grad_bias[job.bias_origin + row / job.rows * job.bias_group_step + row % job.rows], sum.at[0]);
}

// Rows of an output gradient, which tile_grad_weight cannot read in place when they are not whole chunks.
struct Rows {
    Divisor sample_positions;
    u32 positions;
    u32 pitch;
    Divisor rows;
    u32 all_rows;
    i64 origin;
    i64 sample_step;
    i64 group_step;
    i64 row_step;
};

// Overwrites (groups, rows, pitch) with each row's positions of all samples, then zeros.
extern "C" __global__ void align_rows(const T* __restrict__ gradient, T* aligned, Rows job) {
    const u32 position = blockIdx.x * blockDim.x + threadIdx.x;
    if (position >= job.pitch) return;
    gradient += job.origin + position / job.sample_positions * job.sample_step + position % job.sample_positions;
#pragma unroll 4
    for (u32 row = blockIdx.y; row < job.all_rows; row += gridDim.y)
        aligned[row * job.pitch + position] =
            position < job.positions ? gradient[row / job.rows * job.group_step + row % job.rows * job.row_step] : T{};
}
