// A ring of STAGES buffers in shared memory, filled by asynchronous copies while earlier ones are multiplied.
#pragma once
#include "conv/instructions.cuh"

// Shared memory holds a unit of ROWS rows as two planes of chunks. Any eight consecutive rows then cover all banks,
// wherever they start, and the planes lie half the banks apart for threads that copy both halves of four rows.
template <int ROWS, int SKEW = 0> struct Planes {
    static constexpr int HALF = (ROWS + 3) / 8 * 128 + 64;
    static constexpr int BYTES = 2 * HALF + SKEW;
    DEVICE static constexpr u32 at(u32 row, u32 half) { return row * CHUNK_BYTES + half * HALF; }
};

// Runs at least one stage through the ring; buffers are offsets in shared memory.
//
//     locate(stage)             works out where a stage comes from
//     copy(step, buffer)        starts one of the STEPS shares of that stage's copies
//     consume(buffer, between)  multiplies a stage that has arrived, and calls between(step) after each step
//
// Copies between the products cost no time, but only if no branch separates them; so with INTERLEAVES, the stages that
// have nothing left to copy get a loop of their own. With PEELS the first stage has its own code too, whose products
// read the sums' first values where they are instead of copies of them.
template <int STAGE_BYTES, bool INTERLEAVES, bool PEELS, class Locate, class Copy, class Consume>
DEVICE void pipeline(int stages, Locate&& locate, Copy&& copy, Consume&& consume) {
    constexpr int AHEAD = STAGES - 1;
    const auto commit = [] { asm volatile("cp.async.commit_group;" ::: "memory"); };
    const auto fetch = [&](int stage, u32 buffer) {
        if (stage >= stages) return;
        locate(stage);
        unrolled<STEPS>([&](auto step) { copy(step, buffer); });
    };
#pragma unroll 1
    for (int stage = 0; stage < AHEAD; stage++) fetch(stage, stage * STAGE_BYTES), commit();

    int stage = 0;
    u32 ready = 0, spent = AHEAD * STAGE_BYTES;
    const auto advance = [&](auto&& between) {
        asm volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1) : "memory");
        publish_copies();  // and nobody still reads the spent buffer
        consume(ready, between);
        commit();
        spent = ready;
        ready = ready == AHEAD * STAGE_BYTES ? 0 : ready + STAGE_BYTES;
        stage++;
    };
    const auto fetch_at_once = [&](int step) {
        if (step == 0) fetch(stage + AHEAD, spent);
    };
    if constexpr (PEELS) advance(fetch_at_once);
    if constexpr (INTERLEAVES) {
#pragma unroll 1
        while (stage + AHEAD < stages) {
            locate(stage + AHEAD);
            advance([&](auto step) { copy(step, spent); });
        }
    }
    if (PEELS && stages == 1) return;
#pragma unroll 1
    do
        advance([&](int step) {
            if (!INTERLEAVES) fetch_at_once(step);
        });
    while (stage < stages);
}
