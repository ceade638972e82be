"""The simulator rounds as the tensor cores that Faizan A. Khattak and Mantas Mikaitis measured.

Their recordings are in github.com/north-numerical-computing/MATLAB-tensor-core. The cases here are worked out from the
rule in cudasim/machine/tensor_core.h.
"""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.support import device

if device.prepare() != "simulated":
    pytest.skip("the simulator is not in use", allow_module_level=True)

import cupy
from cudasim import runtime

CAPABILITY = int(cupy.cuda.Device().compute_capability)  # kernels are compiled for it, however they are made to round
if CAPABILITY < 80:
    pytest.skip("these instructions need sm_80", allow_module_level=True)

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32}
AMPERE, ADA, HOPPER, BLACKWELL = 80, 89, 90, 100

# Each warp multiplies 16 rows by 8 columns of 32 bytes each. For wgmma, four warps do so together.
SOURCE = r"""
extern "C" __global__ void multiply(const unsigned* a, const unsigned* b, float* c) {
    const int warp = blockIdx.x * 4 + threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    a += warp * 128 + g * 8 + t, b += blockIdx.x * 64 + g * 8 + t, c += warp * 128 + g * 8 + 2 * t;
#if WARPGROUP
    __shared__ alignas(128) unsigned columns[64];
    if (threadIdx.x < 32) columns[g * 4 + t] = b[0], columns[32 + g * 4 + t] = b[4];
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();
    asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8" KIND
                 " {%0,%1,%2,%3}, {%4,%5,%6,%7}, %8, 1, 1, 1" TRANSPOSE ";"
                 "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[64]), "+f"(c[65])
                 : "r"(a[0]), "r"(a[64]), "r"(a[4]), "r"(a[68]), "l"(__cvta_generic_to_shared(columns) >> 4 | 8 << 16));
#else
    asm("mma.sync.aligned.m16n8" KIND ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[64]), "+f"(c[65])
        : "r"(a[0]), "r"(a[64]), "r"(a[4]), "r"(a[68]), "r"(b[0]), "r"(b[4]));
#endif
}"""


def depth_of(kind):
    return 8 if kind == "tf32" else 16


def test_movmatrix_transposes():
    source = """extern "C" __global__ void transpose(unsigned* pairs) {
        asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs[threadIdx.x]));
    }"""
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8) * 1000
    cupy.RawKernel(source, "transpose")((1,), (32,), (moved := cupy.asarray(matrix),))
    np.testing.assert_array_equal(moved.get(), matrix.T)


def multiply(kind, a, b, c, wgmma=False):
    """a @ b.mT + c, for a of shape (blocks, 64, depth), b of (blocks, 8, depth) and c of (blocks, 64, 8)."""
    macros = {
        "WARPGROUP": int(wgmma),
        "KIND": f'"k{depth_of(kind)}{"" if wgmma else ".row.col"}.f32.{kind}.{kind}"',
        "TRANSPOSE": '""' if kind == "tf32" else '", 0"',
    }
    source = "".join(f"#define {name} {value}\n" for name, value in macros.items()) + SOURCE
    a, b = (cupy.asarray(np.ascontiguousarray(x, TYPES[kind]).view(np.uint32)) for x in (a, b))
    c = cupy.asarray(c, np.float32)
    cupy.RawKernel(source, "multiply", ("-arch=sm_90a",) if wgmma else ())((len(a),), (128,), (a, b, c))
    return c.get()


def by_the_rule(kind, architecture, a, b, c):
    """One inner product, in exact fractions."""
    fraction_bits, block = (25, depth_of(kind)) if architecture >= HOPPER else (24, depth_of(kind) // 2)
    least = -14 if kind == "f16" else -126

    def exponent(value, least):
        return max(math.frexp(value)[1] - 1, least)

    def cut(value, place):
        return math.trunc(value / Fraction(2) ** place) * Fraction(2) ** place

    for first in range(0, len(a), block):
        pairs = [(x, y) for x, y in zip(a[first : first + block], b[first:], strict=False) if x and y]
        exponents = [exponent(x, least) + exponent(y, least) for x, y in pairs]
        top = max(*exponents, exponent(c, -126) if c else -133, -133)
        total = sum(cut(Fraction(term), top - fraction_bits) for term in (c, *(x * y for x, y in pairs)))
        c = float(cut(total, exponent(total, -126) - 23))
    return c


@pytest.mark.parametrize(
    ("a", "b", "c", "on_ampere", "on_hopper"),
    [
        ([1.5], [2**-23], 1, 1 + 2**-23, 1 + 2**-23),  # the nearest even is 1 + 2^-22
        ([-1.5], [2**-23], -1, -1 - 2**-23, -1 - 2**-23),
        ([1] * 4, [2**-25] * 4, 1, 1, 1 + 2**-23),  # Hopper keeps one more bit of each product
        ([1] * 16, [2**-26] * 16, 1, 1, 1),
        ([1] * 9, [2**-24, *[0] * 7, 2**-24], 1, 1, 1 + 2**-23),  # Ampere cuts after eight products
        ([1.5, 1.5, 1], [1.5, -1.5, 2**-24], 0, 2**-24, 2**-24),  # 1.5 * 1.5 has exponent 0
        ([2.25, 2.25, 1], [1, -1, 2**-24], 0, 0, 2**-24),
        ([0, 1], [2**100, 2**-20], 0, 2**-20, 2**-20),
        ([2**-130, 1], [2**126, 2**-25], 0, 2**-4, 2**-4 + 2**-25),  # a subnormal has exponent -126
        ([2**100], [2**28], 0, np.inf, np.inf),
        ([np.inf, 1], [-(2**-130), 1], 1, -np.inf, -np.inf),
        ([np.inf], [0], 1, np.nan, np.nan),
        ([np.inf], [1], -np.inf, np.nan, np.nan),
    ],
)
def test_worked_cases(monkeypatch, a, b, c, on_ampere, on_hopper):
    rows, columns = np.zeros((1, 64, 16)), np.zeros((1, 8, 16))
    rows[..., : len(a)], columns[..., : len(b)] = a, b
    for architecture, expected in ((AMPERE, on_ampere), (ADA, on_ampere), (HOPPER, on_hopper), (BLACKWELL, on_hopper)):
        monkeypatch.setattr(runtime, "ARCHITECTURE", architecture)
        np.testing.assert_array_equal(multiply("bf16", rows, columns, np.full((1, 64, 8), c, "f4")), expected)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("tiny", [False, True])
@pytest.mark.parametrize(("architecture", "wgmma"), [(AMPERE, False), (HOPPER, False), (HOPPER, True)])
def test_random_products_follow_the_rule(monkeypatch, rng, kind, tiny, architecture, wgmma):
    """Tiny operands are partly subnormal in float16, and have subnormal sums in the other types."""
    if wgmma and CAPABILITY != HOPPER:
        pytest.skip("only Hopper has wgmma")
    monkeypatch.setattr(runtime, "ARCHITECTURE", architecture)
    scale = 1 if not tiny else 2.0**-14 if kind == "f16" else 2.0**-70

    def draw(*shape):
        return rng.standard_normal(shape) * 2.0 ** rng.integers(-4, 4, shape) * (rng.random(shape) > 0.1)

    a, b = ((scale * draw(1, rows, depth_of(kind))).astype(TYPES[kind]) for rows in (64, 8))
    c = (scale**2 * draw(1, 64, 8)).astype("f4")
    (found,) = multiply(kind, a, b, c, wgmma)
    if kind == "tf32":  # the last 13 bits are ignored
        a, b = ((x.view("u4") & 0xFFFFE000).view("f4") for x in (a, b))
    (a,), (b,), (c,) = (x.astype("f8").tolist() for x in (a, b, c))
    expected = [[by_the_rule(kind, architecture, a[i], b[j], c[i][j]) for j in range(8)] for i in range(64)]
    np.testing.assert_array_equal(found, expected)
