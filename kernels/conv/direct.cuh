// What the direct convolution kernels share: a thread's tile of targets, and the walk over the sources it needs.
//
// Targets are outputs and sources inputs; with TRANSPOSED (the input gradient) it is the other way round. A thread keeps
// TILE_D x TILE_H x TILE_W targets of PLANES channels in registers. It loads each row of sources once, in aligned packs of
// SOURCE_PACK elements, and uses it for every target and tap that meet there. Targets move in packs of TARGET_PACK; at a
// stride, the input's packs are the longer ones, so that neighbouring lanes leave no gaps in either array.
//
// Neighbouring lanes have neighbouring tiles along W, whose rows of sources overlap. With SHUFFLES, a lane loads only the
// stretch under its own targets, and gets the rest from its neighbours' registers. Where a warp ends inside a row, its
// outer lanes only load for the others.
//
// An axis with KERNEL_x = 0 is rolled: its tile is 1, its geometry comes from the Window and its taps are a run-time
// loop. Rolled axes come before unrolled ones, so the unrolled taps lie side by side in the weight.
#pragma once
#include "window.cuh"

#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

// The launch bounds of large tiles ask for only one block at a time. Left to aim at more, the compiler spills registers.
constexpr int THREADS = 128;
// A lane's loads run at least so far ahead of its arithmetic, which hides the memory's latency.
constexpr int BYTES_IN_FLIGHT = 128;

// Sizes within one group, and how they are divided among threads.
struct Tiling {
    int groups;
    int source_planes;
    int target_planes;
    int plane_blocks;
    int tiles[3];
    int first_lane;  // the lanes of a warp that compute a tile
    int lanes;
};

constexpr int floor_div(int numerator, int denominator) { return numerator / denominator - (numerator % denominator < 0); }

// Takes the fastest digit off a mixed-radix index.
DEVICE int take_digit(i64& index, int radix) {
    const i64 rest = index / radix;
    const int digit = index - rest * radix;
    index = rest;
    return digit;
}

// The source that a tap joins to a target; negative where the tap falls between two sources.
template <Axis AXIS> DEVICE int rolled_source(const Window& window, int target, int tap) {
    const int shift = tap * window.dilation[AXIS] - window.before[AXIS], stride = window.stride[AXIS];
    if (!TRANSPOSED) return target * stride + shift;
    if (stride == 1) return target - shift;
    return (target - shift) % stride ? -1 : (target - shift) / stride;
}

// One axis of a tile. Target i lies at origin + i * PITCH, and source j at first_source(origin) + j * PITCH.
template <Axis AXIS, int KERNEL, int STRIDE, int DILATION, int BEFORE, int TILE> struct Sweep {
    static constexpr bool ROLLED = KERNEL == 0;
    static constexpr int TAPS = ROLLED ? 1 : KERNEL;
    static constexpr int PACK = AXIS == W ? SOURCE_PACK : 1;
    // Targets that are a dilation apart share their sources.
    static constexpr int PITCH = STRIDE == 1 && PACK == 1 ? DILATION : 1;
    static constexpr int REACH = (TAPS - 1) * DILATION;
    static constexpr int FIRST = floor_div(TRANSPOSED ? -floor_div(REACH - BEFORE, STRIDE) : -BEFORE, PACK) * PACK;
    static constexpr int LAST = TRANSPOSED ? floor_div((TILE - 1) * PITCH + BEFORE, STRIDE) : (TILE - 1) * PITCH * STRIDE + REACH - BEFORE;
    static constexpr int PACKS = (LAST - FIRST) / (PITCH * PACK) + 1;
    static constexpr int OWN = TRANSPOSED ? TILE / STRIDE : TILE * STRIDE;  // the sources from one tile to the next
    static_assert(!TRANSPOSED || TILE % STRIDE == 0, "every tile must meet the taps in the same pattern");

    static DEVICE int origin(int tile) { return tile / PITCH * (TILE * PITCH) + tile % PITCH; }
    static DEVICE int rolled_taps(const Window& window) { return ROLLED ? window.kernel[AXIS] : 1; }

    static DEVICE int first_source(const Window& window, int origin, int rolled_tap) {
        if (ROLLED) return rolled_source<AXIS>(window, origin, rolled_tap);
        return (TRANSPOSED ? origin / STRIDE : origin * STRIDE) + FIRST;
    }

    // The tap that joins target i and source j, or -1.
    static constexpr int tap(int i, int j) {
        const int target = i * PITCH, source = FIRST + j * PITCH;
        const int reach = BEFORE + (TRANSPOSED ? target - source * STRIDE : source - target * STRIDE);
        return reach >= 0 && reach <= REACH && reach % DILATION == 0 ? reach / DILATION : -1;
    }

    // The source that tap t joins to target i, or -1.
    static constexpr int source(int i, int t) {
        const int shift = t * DILATION - BEFORE, target = i * PITCH;
        if (!TRANSPOSED) return (target * STRIDE + shift - FIRST) / PITCH;
        return (target - shift) % STRIDE ? -1 : ((target - shift) / STRIDE - FIRST) / PITCH;
    }

    static constexpr bool reads(int j) {
        bool found = false;
        UNROLLED(i, TILE) found |= tap(i, j) >= 0;
        return found;
    }
};

using AlongD = Sweep<D, KERNEL_D, STRIDE_D, DILATION_D, BEFORE_D, TILE_D>;
using AlongH = Sweep<H, KERNEL_H, STRIDE_H, DILATION_H, BEFORE_H, TILE_H>;
using AlongW = Sweep<W, KERNEL_W, STRIDE_W, DILATION_W, BEFORE_W, TILE_W>;
constexpr int UNROLLED_TAPS = AlongD::TAPS * AlongH::TAPS * AlongW::TAPS;
static_assert(AlongD::ROLLED >= AlongH::ROLLED && AlongH::ROLLED >= AlongW::ROLLED, "rolled axes come first");

DEVICE i64 warp_number() { return (i64(blockIdx.x) * THREADS + threadIdx.x) / WARP; }

// A round is as many consecutive tiles as a warp computes at once. Lanes that do not compute get a valid index too.
struct Turn {
    i64 index;
    bool computes;
};

DEVICE Turn turn_in(i64 round, i64 tiles, const Tiling& tiling) {
    const int lane = int(threadIdx.x % WARP) - tiling.first_lane;
    const i64 index = round * tiling.lanes + lane;
    return {max(0ll, min(index, tiles - 1)), inside(lane, tiling.lanes) && index < tiles};
}

// Takes a tile off the index, and gives its first target.
DEVICE Point take_tile(i64& index, const Tiling& tiling) {
    const int w = take_digit(index, tiling.tiles[W]), h = take_digit(index, tiling.tiles[H]);
    return {AlongD::origin(take_digit(index, tiling.tiles[D])), AlongH::origin(h), AlongW::origin(w)};
}

DEVICE Point first_source(const Window& window, Point origin, Point rolled_tap) {
    return {AlongD::first_source(window, origin.d, rolled_tap.d), AlongH::first_source(window, origin.h, rolled_tap.h),
            AlongW::first_source(window, origin.w, rolled_tap.w)};
}

// COUNT elements as memory holds them.
template <int COUNT> struct Loaded {
    static constexpr int BYTES = COUNT * sizeof(T);
    u32 words[(BYTES + 3) / 4];

    // Or zeros. A predicate in place of a branch keeps the code in one piece, in which loads can start early.
    DEVICE void load(const T* address, bool valid) {
        for (u32& word : words) word = 0;
        if constexpr (BYTES == 16)
            asm("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                : "l"(address), "r"(int(valid)));
        else if constexpr (BYTES == 8)
            asm("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
                : "+r"(words[0]), "+r"(words[1])
                : "l"(address), "r"(int(valid)));
        else if constexpr (BYTES == 4)
            asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }" : "+r"(words[0]) : "l"(address), "r"(int(valid)));
        else asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1]; }" : "+r"(words[0]) : "l"(address), "r"(int(valid)));
    }

    DEVICE Acc operator[](int i) const {
        if constexpr (sizeof(T) == 8) return __hiloint2double(words[2 * i + 1], words[2 * i]);
        else if constexpr (sizeof(T) == 4) return __uint_as_float(words[i]);
        else {
            const u16 bits = words[i / 2] >> i % 2 * 16;
            return Acc(reinterpret_cast<const T&>(bits));
        }
    }
};

// What a lane loads of one row of sources. `first` is the column of the tile's first source, in a row of `width`.
struct SourceRow {
    static constexpr int LENGTH = AlongW::PACKS * SOURCE_PACK;
    static constexpr int PACKS = SHUFFLES ? AlongW::OWN / SOURCE_PACK : AlongW::PACKS;
    Loaded<SOURCE_PACK> packs[PACKS];

    DEVICE void load(const T* start, int first, int width, bool row_inside) {
        UNROLLED(pack, PACKS) {
            const int along = pack * SOURCE_PACK * AlongW::PITCH - (SHUFFLES ? AlongW::FIRST : 0);
            packs[pack].load(start + along, row_inside & inside(first + along, width));
        }
    }

    // Source j of the tile, or zero for padding.
    DEVICE Acc source(int j, int first, int width) const {
        const int along = j * AlongW::PITCH, lanes_away = SHUFFLES ? floor_div(AlongW::FIRST + along, AlongW::OWN) : 0;
        const int index = SHUFFLES ? AlongW::FIRST + along - lanes_away * AlongW::OWN : j;
        const Acc mine = packs[index / SOURCE_PACK][index % SOURCE_PACK];
        if (lanes_away == 0) return mine;
        const Acc theirs = lanes_away < 0 ? __shfl_up_sync(ALL_LANES, mine, -lanes_away) : __shfl_down_sync(ALL_LANES, mine, lanes_away);
        return inside(first + along, width) ? theirs : Acc{};  // past the row's end, that lane is in another row
    }
};

// Calls visit(d, h, tap, row) for each row (d, h) of the tile and each row of sources that it reads.
// `tap` is the first of the unrolled taps along W that join the two. Unless W is rolled, the whole warp must call it.
template <class Visit> DEVICE void for_each_row(const T* volume, const int (&size)[3], Point first, Visit visit) {
    constexpr int ROWS = AlongD::PACKS * AlongH::PACKS, AHEAD = BYTES_IN_FLIGHT / sizeof(SourceRow);
    const T* start = volume + (i64(first.d) * size[H] + first.h) * size[W] + first.w;
    const i64 next_row = i64(AlongH::PITCH) * size[W];
    const i64 next_slice = i64(AlongD::PITCH) * size[H] * size[W] - (AlongH::PACKS - 1) * next_row;
    SourceRow rows[ROWS];
    const auto load = [&](int r) {
        if (r >= ROWS) return;
        const int down = r / AlongH::PACKS * AlongD::PITCH, across = r % AlongH::PACKS * AlongH::PITCH;
        rows[r].load(start, first.w, size[W], inside(first.d + down, size[D]) & inside(first.h + across, size[H]));
        start += (r + 1) % AlongH::PACKS ? next_row : next_slice;
    };
    UNROLLED(r, AHEAD) load(r);
    UNROLLED(r, ROWS) {
        load(r + AHEAD);
        if (ROWS > 1) __syncwarp();  // or the compiler would put off the loads until they are needed
        Acc row[SourceRow::LENGTH];
        UNROLLED(j, SourceRow::LENGTH) if (AlongW::reads(j)) row[j] = rows[r].source(j, first.w, size[W]);
        UNROLLED(d, TILE_D) UNROLLED(h, TILE_H) {
            const int tap_d = AlongD::tap(d, r / AlongH::PACKS), tap_h = AlongH::tap(h, r % AlongH::PACKS);
            if (tap_d >= 0 && tap_h >= 0) visit(d, h, (tap_d * AlongH::TAPS + tap_h) * AlongW::TAPS, row);
        }
    }
}

// Where a row of the tile starts in its volume, and whether it exists: the last tiles are ragged.
struct TileRow {
    i64 offset;
    bool exists;
};

DEVICE TileRow tile_row(Point origin, int d, int h, const int (&size)[3]) {
    d = origin.d + d * AlongD::PITCH, h = origin.h + h * AlongH::PITCH;
    return {(i64(d) * size[H] + h) * size[W] + origin.w, d < size[D] && h < size[H]};
}
