// What the halo kernels share. A brick is a box of positions, and its halo is all of the source that they read.
//
// In shared memory, each half of a unit is a plane of chunks, one for each slot of the halo. Neighbouring positions
// read neighbouring slots, so a tap is one offset, and all taps are served from one copy.
//
// The source is packed as (units, N, D, H, W, UNIT channels), without padding.
#pragma once
#include "conv/bricks.cuh"
#include "conv/mma.cuh"
#include "conv/pipeline.cuh"

// One axis of a halo. Slot i of a brick that starts at position p holds the source at
//
//     start + p * stride + i % width * step + i / width * dilation.
//
// With stride 2 there are thus two runs of slots, one for the even taps and one for the odd.
struct Lattice {
    int start;
    int stride;
    Divisor width;
    int step;
    int dilation;
    int size;  // beyond it lies padding
};

struct Halo {
    Grid grid;
    u32 slots;
    u32 plane_bytes;
    Lattice axes[3];
    int samples;
    i64 origin;  // in bytes
    i64 group_bytes;
    i64 unit_bytes;
};

// The parts of a join may have been packed one by one. The units before the `seam` then lie in an array of their own.
struct Source {
    const void* early;
    const void* rest;
    u32 seam;

    DEVICE const u8* at(u32 unit, i64 unit_bytes) const {
        return static_cast<const u8*>(unit < seam ? early : rest) + (unit < seam ? unit : unit - seam) * unit_bytes;
    }
};

// Inner taps are served from one halo. If all taps would not fit, those along D, or D and H, are outer ones, which
// have a halo each.
struct Taps {
    u32 inner;  // of any phase, at most
    Divisor outer;
    Divisor outer_height;
    u32 offsets[64];  // of the inner taps, in bytes of a plane
};

// The source's coordinates in the first slot.
DEVICE Place corner_of(const Halo& halo, const Place& first, int tap_d = 0, int tap_h = 0) {
    const auto along = [&](Axis axis, int at, int tap) {
        return halo.axes[axis].start + at * halo.axes[axis].stride + tap * halo.axes[axis].dilation;
    };
    return {first.n, along(D, first.d, tap_d), along(H, first.h, tap_h), along(W, first.w, 0)};
}

// Where a slot lies from the corner.
DEVICE Place distance_of(const Halo& halo, u32 slot) {
    const Cell cell(slot, halo.grid);
    const auto along = [&](Axis axis, u32 index) {
        const Lattice& lattice = halo.axes[axis];
        return int(index % lattice.width * lattice.step + index / lattice.width * lattice.dilation);
    };
    return {int(cell.box), along(D, cell.d), along(H, cell.h), along(W, cell.w)};
}

// That is the same for all bricks, so each thread notes it once for the slots that it copies: half of it at the end of
// each buffer.
DEVICE u32 note_at(u32 slot) { return SHARED_BYTES - BUFFER_BYTES - sizeof(u32) * (slot + 1); }

DEVICE void note_distances(const Halo& halo) {
#pragma unroll 1
    for (u32 slot = threadIdx.x; slot / WARP * WARP <= halo.slots; slot += THREADS) {
        const Place distance = distance_of(halo, min(slot, halo.slots - 1));
        u32* note = reinterpret_cast<u32*>(shared_memory() + note_at(slot));
        note[0] = distance.n << 16 | distance.d, note[BUFFER_BYTES / sizeof(u32)] = distance.h << 16 | distance.w;
    }
}

DEVICE Place noted_distance(u32 slot) {
    u32 outer, inner;
    load_shared<0>(outer, shared_base() + note_at(slot)), load_shared<BUFFER_BYTES>(inner, shared_base() + note_at(slot));
    return {int(outer >> 16), int(outer & 0xffff), int(inner >> 16), int(inner & 0xffff)};
}

// The number of a slot's position in the source, or -1 if the slot holds zeros.
DEVICE int source_position(const Halo& halo, const Place& corner, const Place& distance, u32 slot) {
    const int n = corner.n + distance.n, d = corner.d + distance.d, h = corner.h + distance.h, w = corner.w + distance.w;
    const u32 depth = halo.axes[D].size, height = halo.axes[H].size, width = halo.axes[W].size;
    const bool real = (slot < halo.slots) & (n < halo.samples) & inside(d, depth) & inside(h, height) & inside(w, width);
    return real ? int(((n * depth + d) * height + h) * width + w) : -1;
}

// Successive units of a halo have the same positions. So a correlation notes those too, below the distances in the first
// buffer, whenever the corner has `moved`.
DEVICE int noted_position(const Halo& halo, const Place& corner, u32 slot, bool moved) {
    int& note = *reinterpret_cast<int*>(shared_memory() + note_at(halo.slots + WARP + slot));
    if (moved) note = source_position(halo, corner, noted_distance(slot), slot);
    return note;
}

// In each round, every warp starts to copy 32 slots of some of a group's units. Padding, and slots past the last,
// become zeros. Two lanes copy a slot, so that they read a whole memory sector. `locate` gives a slot's source_position.
template <class Locate>
DEVICE void copy_halo(const Halo& halo, u32 round, u32 target, const Source& array, u32 group, u32 first_unit, int units, Locate&& locate) {
    const u32 slot = round * THREADS + fresh(threadIdx.x), lane = threadIdx.x % WARP;
    if (slot / WARP * WARP > halo.slots) return;
    const int position = locate(slot);
    const int early = __shfl_sync(ALL_LANES, position, lane / 2), late = __shfl_sync(ALL_LANES, position, lane / 2 + WARP / 2);
    target += (slot - lane + lane / 2) * CHUNK_BYTES + lane % 2 * halo.plane_bytes;
    const i64 origin = halo.origin + group * halo.group_bytes + lane % 2 * CHUNK_BYTES;
#pragma unroll 1
    for (int unit = 0; unit < units; unit++, target += 2 * halo.plane_bytes) {
        const u8* source = array.at(first_unit + unit, halo.unit_bytes) + origin;
        copy_chunk(target, source + i64(early) * UNIT_BYTES, early < 0 ? 0 : CHUNK_BYTES);
        copy_chunk<WARP / 2 * CHUNK_BYTES>(target, source + i64(late) * UNIT_BYTES, late < 0 ? 0 : CHUNK_BYTES);
    }
}
