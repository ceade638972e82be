// Sharing out the windows of pooling and resampling. Arrays are (volumes, D, H, W).
//
// A block makes a slab of results. A job is one position of VOLUMES volumes, which pays for the index arithmetic, and
// a crew of threads shares a job where there are few. With STAGED, what the slab reads and writes passes through shared
// memory, so that global memory sees aligned 16-byte accesses whatever the sizes. Without, windows are read in place.
#pragma once
#include "teams.cuh"
#include "window.cuh"

constexpr int VOLUMES = 4;
constexpr int ALIGNMENT = 16;  // in elements: at least 16 bytes of any type

#if STAGED
using Index = int;
#else
using Index = i64;
#endif

// A crew is `down` lines of `across` members, both powers of two, in teams of `team`. Several teams lie along the
// grid's y axis, and each writes an array of partial results.
struct Crew {
    int across;
    int down;
    int team;
};

// An array that is read or written. A slab's box of it takes `room` elements of shared memory, with these pitches for
// volumes, D and H. They equal the array's own modulo ALIGNMENT, so that a pack is aligned in both places or in neither.
struct Side {
    int size[3];
    int pitch[3];
    int room;
    int copiers;  // the threads that copy one contiguous run, a power of two
};

// A slab has `shape` results in each of `depth` volumes, and `counts` slabs cover each axis. They are whole along the
// axes after `cut`, and one job thick along those before it. A `cut` of -1 means the axis of volumes.
// Where one window is a whole row too long to stage, each block along the grid's y axis takes a `part` of it.
struct Slabs {
    i64 volumes;
    int depth;
    int shape[3];
    int counts[3];
    int cut;
    int part;
    Side source;
    Side result;
    Crew crew;
};

struct Range {
    int first, stop;
    DEVICE int count() const { return max(stop - first, 0); }
};

// A slab's part of an array, and its indices in what `Slab::load` and `Slab::target` return.
struct Box {
    Range range[3];
    i64 origin, array_pitch[3];
    Index pitch[3];

    DEVICE void place(const Side& side, i64 volume) {
        array_pitch[0] = volume_of(side.size), array_pitch[1] = i64(side.size[H]) * side.size[W], array_pitch[2] = side.size[W];
        origin = volume * array_pitch[0] + range[D].first * array_pitch[1] + range[H].first * array_pitch[2] + range[W].first;
#pragma unroll
        for (int axis = 0; axis < 3; axis++) pitch[axis] = STAGED ? side.pitch[axis] : array_pitch[axis];
    }

    DEVICE Index index(int volume, int d, int h, int w) const {
        return volume * pitch[0] + (d - range[D].first) * pitch[1] + (h - range[H].first) * pitch[2] + (w - range[W].first);
    }
};

// The results at `at` in `count` of the slab's volumes from `volume` on. `hand` is this thread's number in the crew.
struct Job {
    int volume, count, hand;
    Point at;
    bool writes;

    // Shared memory has room for absent volumes, and working on them is cheaper than asking.
    DEVICE bool has(int v) const { return STAGED || v < count; }
};

// A value for each volume of a job.
template <class Value> struct Values {
    Value of[VOLUMES];
    DEVICE Value& operator[](int v) { return of[v]; }
};

template <class Value> DEVICE Values<Value> exchanged(Values<Value> values, int distance) {
#pragma unroll
    for (int v = 0; v < VOLUMES; v++) values[v] = exchanged(values[v], distance);
    return values;
}

template <class Element, int COUNT> DEVICE void fetch(Pack<Element, COUNT>* shared, const Pack<Element, COUNT>* global) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(*shared) == 16)  // past the registers, so that all of a thread's packs are under way at once
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(shared))), "l"(global) : "memory");
    else
#endif
        *shared = *global;
}

// A block calls `load`, `target` and `table`, then `for_each_job`, then `store`.
struct Slab {
    const Slabs& slabs;
    i64 first_volume;
    int volumes;
    Box source, result;
    u8* unused;

    // reads(axis, at) is the Range that the results at `at` read. Neither of its ends may fall as `at` rises.
    template <class Reads> DEVICE Slab(const Slabs& slabs, Reads reads) : slabs(slabs) {
        extern __shared__ __align__(16) u8 shared[];
        unused = shared;
        u32 number = blockIdx.x;
#pragma unroll
        for (int axis = W; axis >= D; axis--) {
            result.range[axis] = {0, slabs.result.size[axis]}, source.range[axis] = {0, slabs.source.size[axis]};
            if (axis > slabs.cut) continue;
            const int first = number % slabs.counts[axis] * slabs.shape[axis];
            const int stop = min(first + slabs.shape[axis], slabs.result.size[axis]);
            number /= slabs.counts[axis];
            result.range[axis] = {first, stop};
            if (STAGED) source.range[axis] = {reads(Axis(axis), first).first, reads(Axis(axis), stop - 1).stop};
        }
        if (STAGED && slabs.part)
            source.range[W] = {int(blockIdx.y) * slabs.part, min(int(blockIdx.y + 1) * slabs.part, slabs.source.size[W])};
        first_volume = i64(number) * slabs.depth;
        volumes = min(i64(slabs.depth), slabs.volumes - first_volume);
        source.place(slabs.source, first_volume), result.place(slabs.result, blockIdx.y * slabs.volumes + first_volume);
    }

    template <class Element> DEVICE const Element* load(const Element* array) {
        if (!STAGED) return array + source.origin;
        Element* box = take<Element>(slabs.source.room) + (source.origin & (ALIGNMENT - 1));
        copy(source, slabs.source.copiers, box, array, [](auto* shared, auto* global) { fetch(shared, global); });
        return box;
    }

    template <class Element> DEVICE Element* target(Element* array) {
        return STAGED ? take<Element>(slabs.result.room) + (result.origin & (ALIGNMENT - 1)) : array + result.origin;
    }

    template <class Element> DEVICE void store(Element* box, Element* array) const {
        store(box, array, [](auto* shared, auto* global) { *global = *shared; });
    }

    template <class Element, class Move> DEVICE void store(Element* box, Element* array, Move move) const {
        if (STAGED) copy(result, slabs.result.copiers, box, array, move);
    }

    // A table's entries within `range`, at the same indices. An entry is a multiple of 16 bytes.
    template <class Entry> DEVICE const Entry* table(const Entry* entries, Range range) {
        if (!STAGED) return entries;
        using Bytes = Pack<u8, 16>;
        Entry* near = take<Entry>(range.count());
#pragma unroll 1
        for (int at = threadIdx.x; at < range.count() * int(sizeof(Entry) / 16); at += blockDim.x)
            fetch(reinterpret_cast<Bytes*>(near) + at, reinterpret_cast<const Bytes*>(entries + range.first) + at);
        return near - range.first;
    }

    template <class Work> DEVICE void for_each_job(Work work) const {
#if STAGED && __CUDA_ARCH__ >= 800
        asm volatile("cp.async.wait_all;" ::: "memory");
#endif
        if (STAGED) __syncthreads();
        const u32 deep = result.range[D].count(), high = result.range[H].count(), wide = result.range[W].count();
        const int jobs = (volumes + VOLUMES - 1) / VOLUMES * deep * high * wide;
        const int team = slabs.crew.team, shift = 31 - __clz(team), member = threadIdx.x & (team - 1);
        // Threads that reduce together stay together: those past the end repeat the last job, and do not write.
        const int lead = team > WARP ? 0 : threadIdx.x / WARP * WARP >> shift;
#pragma unroll 1
        for (int first = 0; first + lead < jobs; first += blockDim.x >> shift) {
            const int own = first + (threadIdx.x >> shift);
            const u32 job = min(own, jobs - 1), row = job / wide, plane = row / high, group = plane / deep;
            const Point at = {result.range[D].first + int(plane - group * deep), result.range[H].first + int(row - plane * high),
                              result.range[W].first + int(job - row * wide)};
            const int volume = group * VOLUMES, hand = STAGED ? member : blockIdx.y * team + member;
            work(Job{volume, volumes - volume, hand, at, own < jobs && !member});
        }
        if (STAGED) __syncthreads();
    }

    // Combines the team's values for each volume of the job, and has one member call write(index, value).
    template <class Value, class Combine, class Write>
    DEVICE void finish(const Job& job, Values<Value> values, Combine combine, Write write) const {
        values = team_reduce(values, slabs.crew.team, [&](Values<Value> a, Values<Value> b) {
#pragma unroll
            for (int v = 0; v < VOLUMES; v++) a[v] = combine(a[v], b[v]);
            return a;
        });
        if (!job.writes) return;
        const Index index = result.index(job.volume, job.at.d, job.at.h, job.at.w);
#pragma unroll
        for (int v = 0; v < VOLUMES; v++)
            if (job.has(v)) write(index + v * result.pitch[0], values[v]);
    }

    // Calls visit(d, h, columns) for this hand's rows of a window, and columns(each) calls each(w) for its share of one.
    template <class Visit> DEVICE void for_rows(const Job& job, Range deep, Range high, Range wide, Visit visit) const {
        const int across = slabs.crew.across, down = slabs.crew.down, height = high.stop - high.first;
        if (height <= 0) return;
        if (STAGED && slabs.part) wide = source.range[W];
        const auto columns = [&](auto each) {
#pragma unroll 1
            for (int w = wide.first + (job.hand & (across - 1)); w < wide.stop; w += across) each(w);
        };
        int d = deep.first, h = job.hand >> (31 - __clz(across));
#pragma unroll 1
        for (;; h += down) {
            if (h >= height) {
                const int planes = down == 1 ? 1 : u32(h) / height;
                d += planes, h -= planes * height;
            }
            if (d >= deep.stop) return;
            visit(d, high.first + h, columns);
        }
    }

private:
    template <class Element> DEVICE Element* take(int count) {
        Element* taken = reinterpret_cast<Element*>(unused);
        unused += count * sizeof(Element);
        return taken;
    }

    // Calls move(shared, global) for each contiguous run of a box: on whole packs, then on single elements at the ends.
    template <class Element, class Move>
    DEVICE void copy(const Box& box, int copiers, Element* shared, const Element* array, Move move) const {
        constexpr int WIDTH = 16 / sizeof(Element);
        const int cut = slabs.cut, deep = box.range[D].count(), high = box.range[H].count();
        const int length = (cut < D ? volumes : 1) * (cut <= D ? deep : 1) * (cut <= H ? high : 1) * box.range[W].count();
        const u32 planes = cut > D ? deep : 1, rows = cut > H ? high : 1, runs = (cut < D ? 1 : volumes) * planes * rows;
        const int shift = 31 - __clz(copiers), member = threadIdx.x & (copiers - 1);
#pragma unroll 1
        for (u32 run = threadIdx.x >> shift; run < runs; run += blockDim.x >> shift) {
            const u32 plane = run / rows, h = run - plane * rows, volume = plane / planes, d = plane - volume * planes;
            const i64 begin = box.origin + volume * box.array_pitch[0] + d * box.array_pitch[1] + h * box.array_pitch[2];
            Element* near = shared + volume * box.pitch[0] + d * box.pitch[1] + h * box.pitch[2];
            Element* far = const_cast<Element*>(array) + begin;
            const auto move_at = [&](int at, auto pack) {
                move(reinterpret_cast<decltype(pack)*>(near + at), reinterpret_cast<decltype(pack)*>(far + at));
            };
            const int head = min(length, int(-begin & (WIDTH - 1))), body = (length - head) & -WIDTH;
#pragma unroll 1
            for (int at = head + member * WIDTH; at < head + body; at += copiers * WIDTH) move_at(at, Pack<Element, WIDTH>{});
#pragma unroll 1
            for (int at = member; at < length - body; at += copiers) move_at(at < head ? at : at + body, Pack<Element, 1>{});
        }
    }
};

struct Plus {
    DEVICE Acc operator()(Acc a, Acc b) const { return a + b; }
};
