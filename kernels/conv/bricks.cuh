// Cutting the positions of a pass into bricks: boxes that a block works on at a time.
#pragma once
#include "conv/tile.cuh"

struct Place {
    int n, d, h, w;
};

// Along D and H, a brick may take every `spacing`-th position: a dilated layer then looks dense to it.
struct Bricks {
    Grid grid;
    u32 count;
    int shape[4];
    Divisor spacing[2];
    int extent[4];  // of all positions
};

DEVICE Place first_of(const Bricks& bricks, u32 number) {
    const Cell cell(number, bricks.grid);
    const auto spaced = [&](Axis axis, u32 index) {
        const Divisor& spacing = bricks.spacing[axis];
        return int(index / spacing * spacing.value * bricks.shape[1 + axis] + index % spacing);
    };
    return {int(cell.box) * bricks.shape[0], spaced(D, cell.d), spaced(H, cell.h), cell.w * bricks.shape[3]};
}

// The position in a cell of a brick. Those that the brick or the whole does not have are idle.
struct Position : Place {
    bool idle;

    DEVICE Position(const Bricks& bricks, const Place& first, const Cell& cell)
        : Place{first.n + int(cell.box), first.d + cell.d * int(bricks.spacing[D].value), first.h + cell.h * int(bricks.spacing[H].value),
                first.w + cell.w} {
        const auto& shape = bricks.shape;
        const auto& extent = bricks.extent;
        idle = (int(cell.box) >= shape[0]) | (cell.d >= shape[1]) | (cell.h >= shape[2]) | (cell.w >= shape[3]) | (n >= extent[0]) |
               (d >= extent[1]) | (h >= extent[2]) | (w >= extent[3]);
    }

    DEVICE i64 offset(const i64 (&steps)[4]) const { return n * steps[0] + d * steps[1] + h * steps[2] + w * steps[3]; }
};
