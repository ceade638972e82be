// What the line kernels share. They keep a brick's source in shared memory as it lies in a channels-first array: a line
// along W for each channel, plane and height. Nothing is packed or transposed on the way. They serve the half types.
//
// A tap along D or H chooses a line. A tap along W chooses registers: a thread loads all that a stretch of consecutive
// positions reads of a line, and picks each tap's operands from that. So the geometry along W is compiled in.
#pragma once
#include "conv/bricks.cuh"
#include "conv/instructions.cuh"

// The lines that a brick reads. Along each axis, the i-th of them holds the source at
//
//     start + first position * stride + i * step.
struct Lines {
    Grid grid;  // planes, lines, and the copies that make a line; each box is for one team of threads
    u32 copies;  // of all teams
    u32 teams;  // they take the channels in turn
    int start[3];
    int stride[3];
    int step[2];
    int size[3];  // beyond it lies padding
    u32 pitch[3];  // in shared memory: the bytes of a channel, a plane and a line
    u32 skipped_bytes;  // at the start of each line, which no tap reads
    i64 channel_step;
    i64 group_step;
    i64 sample_step;
};

template <class Value> DEVICE Value& shared_at(u32 address) { return *static_cast<Value*>(__cvta_shared_to_generic(address)); }

// For inner loops, whose constant offsets should be part of the instruction.
template <int COUNT, int OFFSET> DEVICE void load_words(u32* to, u32 address) {
#define LOAD(FORM, ...) asm volatile("ld.shared" FORM : __VA_ARGS__ : "r"(address), "n"(OFFSET) : "memory")
    if constexpr (COUNT == 1) LOAD(".b32 %0, [%1+%2];", "=r"(to[0]));
    else if constexpr (COUNT == 2) LOAD(".v2.b32 {%0,%1}, [%2+%3];", "=r"(to[0]), "=r"(to[1]));
    else LOAD(".v4.b32 {%0,%1,%2,%3}, [%4+%5];", "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]));
#undef LOAD
}

// What a thread copies at once: the same few elements of every `teams`-th one among some channels.
struct Piece {
    const u8* from;
    u32 to;
    u32 bytes;  // 0 for padding, which becomes zeros
    int channels;
};

template <int COUNT> DEVICE void start_copies(Piece piece, int teams, i64 source_step, u32 target_step) {
    const auto copy_one = [&](int) {
        if constexpr (COUNT == CHUNK) copy_chunk(piece.to, piece.from, piece.bytes);
        else
            asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(piece.to), "l"(piece.from), "n"(COUNT * sizeof(T)),
                         "r"(piece.bytes)
                         : "memory");
        piece.from = kept(piece.from + source_step), piece.to += target_step;
    };
#pragma unroll 1
    for (; piece.channels > 3 * teams; piece.channels -= 4 * teams) unrolled<4>(copy_one);
#pragma unroll 1
    for (; piece.channels > 0; piece.channels -= teams) copy_one(0);
}

// No asynchronous copy is as small as one element, so lines of odd length pass through registers. A thread waits for
// its loads, and therefore starts those of several pieces and channels together.
constexpr int TOGETHER = 4;

// The whole warp calls it.
DEVICE void copy_singly(Piece (&pieces)[TOGETHER], int channels, int teams, i64 source_step, u32 target_step) {
#pragma unroll 1
    for (int done = 0; done < channels; done += TOGETHER * teams) {
        u32 values[TOGETHER * TOGETHER] = {};
        unrolled<TOGETHER * TOGETHER>([&](int i) {
            Piece& piece = pieces[i % TOGETHER];
            asm volatile("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p ld.global.u16 %0, [%1]; }"
                         : "+r"(values[i])
                         : "l"(piece.from), "r"(done + i / TOGETHER * teams), "r"(piece.bytes ? piece.channels : 0));
            piece.from += source_step;
        });
        __syncwarp();  // or the compiler would put off each load until its store
        unrolled<TOGETHER * TOGETHER>([&](int i) {
            Piece& piece = pieces[i % TOGETHER];
            if (done + i / TOGETHER * teams < piece.channels) shared_at<u16>(piece.to) = values[i];
            piece.to += target_step;
        });
    }
}

// The block starts to copy some channels of a brick. The length of the array's lines is a multiple of COUNT.
template <int COUNT>
DEVICE void copy_lines(const Lines& lines, const Place& first, u32 target, const T* array, u32 group, u32 first_channel, u32 channels) {
    array = kept(array + first.n * lines.sample_step + group * lines.group_step + first_channel * lines.channel_step);
    const i64 source_step = kept(lines.teams * lines.channel_step * sizeof(T));
    const u32 target_step = kept(lines.teams * lines.pitch[0]);
    const Point corner{kept(lines.start[D] + first.d * lines.stride[D]), kept(lines.start[H] + first.h * lines.stride[H]),
                       kept(lines.start[W] + first.w * lines.stride[W])};
    target += lines.skipped_bytes;
    const auto piece_of = [&](u32 number) {
        const Cell cell(number, lines.grid);
        const int d = corner.d + cell.d * lines.step[D], h = corner.h + cell.h * lines.step[H], w = corner.w + cell.w * COUNT;
        const u32 bytes = kept(inside(d, lines.size[D]) & inside(h, lines.size[H]) & inside(w, lines.size[W]) ? u32(COUNT * sizeof(T)) : 0);
        const T* from = array + (cell.box * lines.channel_step + (i64(d) * lines.size[H] + h) * lines.size[W] + w);
        const u32 to = target + cell.box * lines.pitch[0] + cell.d * lines.pitch[1] + cell.h * lines.pitch[2] + cell.w * COUNT * sizeof(T);
        return Piece{reinterpret_cast<const u8*>(from), to, bytes, int(channels - cell.box)};
    };
    if constexpr (COUNT > 1) {
#pragma unroll 1
        for (u32 number = threadIdx.x; number < lines.copies; number += blockDim.x)
            start_copies<COUNT>(piece_of(number), lines.teams, source_step, target_step);
    } else {
#pragma unroll 1
        for (u32 first_number = 0; first_number < lines.copies; first_number += TOGETHER * blockDim.x) {
            Piece pieces[TOGETHER];
            unrolled<TOGETHER>([&](int i) {
                const u32 number = first_number + i * blockDim.x + threadIdx.x;
                pieces[i] = piece_of(number);
                if (number >= lines.copies) pieces[i].channels = 0;
            });
            copy_singly(pieces, channels, lines.teams, source_step, target_step);
        }
    }
}

// The element of a line that a tap reads, counted from where its stretch starts. An input gradient has a SPREAD in the
// place of a STRIDE, and each position meets only some of the taps.
DEVICE constexpr int element_of(int position, int tap) { return (LEAD + position * STRIDE + tap * DILATION) / SPREAD; }
DEVICE constexpr bool meets(int position, int tap) { return (LEAD + position * STRIDE + tap * DILATION) % SPREAD == 0; }

// What a stretch reads of one line, in words of two elements. Words that no tap needs are never loaded.
struct Stretch {
    static constexpr int BYTES = STRETCH * STRIDE / SPREAD * sizeof(T);  // from one to the next
    static constexpr int CHUNKS = element_of(STRETCH - 1, TAPS - 1) / CHUNK + 1;
    u32 words[4 * CHUNKS];

    // A bit for each word of a chunk.
    DEVICE static constexpr int needed(int chunk) {
        int bits = 0;
        for (int i = 0; i < STRETCH * TAPS; i++)
            if (const int at = element_of(i / TAPS, i % TAPS); meets(i / TAPS, i % TAPS) && at / CHUNK == chunk)
                bits |= 1 << at % CHUNK / 2;
        return bits;
    }

    DEVICE void load(u32 address) {
        unrolled<CHUNKS>([&](auto chunk) {
            constexpr int BITS = needed(chunk), COUNT = !(BITS & BITS - 1) ? 1 : BITS == 3 || BITS == 12 ? 2 : 4;
            constexpr int FIRST = 4 * chunk + (COUNT == 4 || BITS & 1 ? 0 : BITS & 2 ? 1 : BITS & 4 ? 2 : 3);
            if constexpr (BITS != 0) load_words<COUNT, FIRST * sizeof(u32)>(words + FIRST, address);
        });
    }
};

// An offset of NOWHERE reads the zeros that end shared memory. Zero weights would not do: zero times infinity is NaN.
constexpr u32 NOWHERE = 1 << 30;

DEVICE void write_zeros(u32 at) {
    for (u32 chunk = threadIdx.x; chunk < Stretch::CHUNKS; chunk += blockDim.x) shared_at<Chunk>(at + chunk * CHUNK_BYTES) = {};
}

// Where a stretch lies in its brick. The planner orders them so that those which are read together lie in different banks.
struct StretchPlace {
    u32 d, h, w;  // the last in stretches
    bool idle;  // whether it only fills up a warp

    DEVICE StretchPlace(u32 bytes) : d(bytes & 0xff), h(bytes >> 8 & 0xff), w(bytes >> 16 & 0xff), idle(bytes >> 24) {}
    DEVICE u32 offset(const u32 (&pitch)[2], u32 stretch_bytes) const { return d * pitch[D] + h * pitch[H] + w * stretch_bytes; }
};

// Two elements as one operand register.
DEVICE u32 paired(const Stretch& low, int low_at, const Stretch& high, int high_at) {
    return __byte_perm(low.words[low_at / 2], high.words[high_at / 2], (low_at % 2 ? 0x32 : 0x10) | (high_at % 2 ? 0x7600 : 0x5400));
}

// A warp has FILTERS rows of the result, eight for each of its products.
constexpr int EIGHTS = FILTERS / 8;
