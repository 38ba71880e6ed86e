"""The stand-in for Metal's standard library, and torch's own Metal headers on top of it."""

import math

import pytest
import torch
from emulation import PRELUDE, build  # noqa: F401
from torch.testing import assert_close

from kernelext.emulators.fault import Fault

# Worked by hand, where v is (1, 2, 3, 4) and m has the columns (1, 2) and (3, 4).
EXPRESSIONS = {
    "v.wzyx": [4, 3, 2, 1],
    "v.bgr": [3, 2, 1],
    "v.zw.yx * 2 + 1": [9, 7],
    "float4(v.xx, 0, v.a)": [1, 1, 0, 4],
    "(v.zx = float2(8, 9), v)": [9, 2, 8, 4],
    "(v.xy = v.yx, v)": [2, 1, 3, 4],
    "(v.yw *= 10, v)": [1, 20, 3, 40],
    "(v[2] = 0, v.x++, -v)": [-2, -2, 0, -4],
    "(--v, v++ * 10)": [0, 10, 20, 30],
    "(&v)->wy": [4, 2],
    "Pixel{5, v}.rgb + Pixel{5, v}.colour.yz": [7, 8],
    "select(v, -v, v > 2)": [1, 2, -3, -4],
    "int4(v * 1.5) % 4 << 1": [2, 6, 0, 4],
    "half4(v) / 2.0h": [0.5, 1, 1.5, 2],
    "bfloat2(v.xy) * bfloat(3)": [3, 6],
    "clamp(v, 2.0, 3.0)": [2, 2, 3, 3],
    "max(v.xy, 1.5)": [1.5, 2],
    "mix(v.xy, v.zw, 0.5)": [2, 3],
    "pow(v.xy, 3)": [1, 8],
    "dot(v, v)": [30],
    "length(v.zw)": [5],
    "normalize(v.zw) * 5": [3, 4],
    "cross(v.xyz, float3(0, 0, 1))": [2, -1, 0],
    "int2(any(v > 3), all(v > 3))": [1, 0],
    "uint4(sizeof(float3), sizeof(packed_float3), sizeof(half4), sizeof(0.1))": [16, 12, 8, 4],
    "as_type<uchar4>(v.x)": [0, 0, 128, 63],
    "m * v.xy": [7, 10],
    "v.xy * m": [5, 11],
    "(m * m)[1]": [15, 22],
    "transpose(m)[0]": [1, 3],
    "(2 * m - float2x2(1))[0]": [1, 4],
    "determinant(m)": [-2],
    "determinant(float3x3(float3(2, 0, 1), v.xyz, float3(0, 1, 0)))": [-5],
    "float2x3(v.xyz, v.yzw) * float2(1, 10)": [21, 32, 43],
    "uint4(popcount(7u), clz(1u), ctz(8u), reverse_bits(1u << 31))": [3, 31, 3, 1],
    "uint3(extract_bits(0xabcdu, 4, 8), mulhi(1u << 31, 6u), absdiff(2u, 5u))": [0xBC, 3, 3],
    "float4(round(2.5), rint(2.5), fract(-0.25), fmod(-7.0, 4.0))": [3, 2, 0.75, -3],
    "float3(max(NAN, v.x), sign(-v.y), smoothstep(0, 4, v.y))": [1, -1, 0.5],
    "float2(half(v.x) + 0x1p-11h, half(2048) + half(v.x) + half(v.x))": [1, 2048],
    "float2(bfloat(256) + bfloat(v.x), bfloat(256) + v.x)": [256, 257],
    "float3(1'000, .5e1, 1.f)": [1000, 5, 1],
    "float2(TABLE[int(v.x)], numeric_limits<half>::max())": [0.25, 65504],
}
UNARY = {
    "precise::exp(v)": torch.exp,
    "fast::tanh(v)": torch.tanh,
    "rsqrt(abs(v))": lambda x: x.abs().rsqrt(),
    "sinpi(v)": lambda x: (x.double() * math.pi).sin().float(),
    "c10::metal::erf(v)": torch.erf,
    "c10::metal::erfinv(v / 8)": lambda x: (x / 8).erfinv(),
    "c10::metal::expm1f(v)": torch.expm1,
    "c10::metal::log1p(abs(v))": lambda x: x.abs().log1p(),
    "c10::metal::sinc(v)": torch.sinc,
    "c10::metal::i0(v)": torch.i0,
    "c10::metal::i1e(v)": torch.special.i1e,
    "c10::metal::digamma(abs(v))": lambda x: x.abs().digamma(),
    "c10::metal::log_gamma(abs(v))": lambda x: x.abs().lgamma(),
    "c10::metal::bessel_j0_forward(v)": torch.special.bessel_j0,
    "c10::metal::zeta(2.0, abs(v) + 1)": lambda x: torch.special.zeta(2.0, x.abs() + 1),
    "c10::metal::igamma(2.0, abs(v))": lambda x: torch.igamma(torch.tensor(2.0), x.abs()),
    "c10::metal::chebyshev_polynomial_t_forward(v, 3)": lambda x: 4 * x**3 - 3 * x,
    "c10::metal::remainder(v, 0.75)": lambda x: x % 0.75,
    "c10::metal::floor_divide(long(v * 10), 3l)": lambda x: ((x * 10).long() // 3).float(),
    "c10::metal::max(half(v), half(0))": lambda x: x.half().relu().float(),
    "c10::metal::min(bfloat(v), bfloat(0))": lambda x: x.bfloat16().clamp(max=0).float(),
}
TYPES = {
    "float": torch.float32,
    "half": torch.float16,
    "bfloat": torch.bfloat16,
    "int": torch.int32,
    "long": torch.int64,
}


def cases(expressions, statement):
    return "\n".join(
        f"case {n}: {statement.format(each)}; break;" for n, each in enumerate(expressions)
    )


LANGUAGE = f"""{PRELUDE}
static constant constexpr const int UNUSED = 1;
constant float TABLE[] = {{0.5, 0.25}};
struct Pixel {{ float rgb; float4 colour; }};
void put(device float* out, float v) {{ out[0] = v; }}
template <class E, int N>
void put(device float* out, vec<E, N> v) {{ for (int n = 0; n < N; n++) out[n] = v[n]; }}
kernel void evaluate(device float* out, constant float4& given, constant int& which) {{
  float4 v = given;
  float2x2 m(v.xy, v.zw);
  switch (which) {{ {cases(EXPRESSIONS, "put(out, {})")} }}
}}

template <class E>
kernel void narrow(device const float* x, device const E* y, device E* rounded, device E* out, I) {{
  E v = rounded[i] = E(x[i]);
  out[i] = v * y[i] + v / y[i] - E(1);
}}
#define NARROW(E) template [[host_name("narrow_" #E)]] kernel void narrow<E>(device const float*, device const E*, device E*, device E*, uint);
NARROW(half) NARROW(bfloat)
"""
HEADERS = "".join(
    f"#include <c10/metal/{name}.h>\n"
    for name in ("utils", "special_math", "igamma", "reduction_utils", "atomic", "random", "error")
)
HEADERS += f"""{PRELUDE}
kernel void unary(device float* x, constant int& which, I) {{
  float v = x[i];
  switch (which) {{ {cases(UNARY, "x[i] = {}")} }}
}}

template <class E>
kernel void reduce(device const E* x, device float* out, I, T, G, uint n [[threads_per_threadgroup]]) {{
  using Wide = c10::metal::opmath_t<E>;
  threadgroup Wide sums[32], highs[32], lows[32], bests[32];
  threadgroup long places[32];
  Wide v = x[i];
  auto sum = c10::metal::threadgroup_sum(sums, v, t, n);
  auto high = c10::metal::threadgroup_max(highs, v, t, n);
  auto low = c10::metal::threadgroup_min(lows, v, t, n);
  auto place = c10::metal::threadgroup_argmax(bests, places, v, long(t), t, n);
  if (t == 0) ((device float4*)out)[g] = float4(sum, high, low, place);
}}
template <class E>
kernel void scatter(device const E* x, device c10::metal::AtomicType_t<E>* out, I) {{
  c10::metal::AtomicType<E>::atomic_add(out, i % 3, x[i]);
}}
#define BOTH(E) \\
  template [[host_name("reduce_" #E)]] kernel decltype(reduce<E>) reduce<E>; \\
  template [[host_name("scatter_" #E)]] kernel decltype(scatter<E>) scatter<E>;
{" ".join(f"BOTH({name})" for name in TYPES)}

kernel void philox(device uint4* bits) {{
  for (uint n = 0; n < 10; n++)
    *bits = c10::metal::philox4::single_round(*bits, n * uint2(0x9E3779B9, 0xBB67AE85));
}}
kernel void draw(device float* uniform, device float* normal, constant long& seed, I) {{
  uniform[i] = c10::metal::rand(seed, i);
  normal[i] = c10::metal::randn(seed, i);
}}
kernel void checked(device long* x, device c10::metal::ErrorMessages* errors, I) {{
  if (x[i] < 0) TORCH_REPORT_ERROR(errors, "Index ", x[i], " is negative");
  x[i] += 1;
}}
"""


@pytest.fixture(scope="module")
def language(build):  # noqa: F811
    return build(LANGUAGE)


@pytest.fixture(scope="module")
def headers(build):  # noqa: F811
    return build(HEADERS)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_expressions(language):
    found = {}
    for which, expression in enumerate(EXPRESSIONS):
        out = torch.full((4,), math.nan)
        language.evaluate(out, [1.0, 2.0, 3.0, 4.0], which, threads=1)
        found[expression] = out[~out.isnan()].tolist()
    assert found == EXPRESSIONS


@pytest.mark.parametrize("name", ["half", "bfloat"])
def test_narrow_floats_round_after_each_operation(language, name):
    dtype = TYPES[name]
    edges = torch.tensor(
        [0, -0.0, math.inf, math.nan, 65519, 65520, 2**-25, 3 * 2**-25, 1 + 2**-8, 3e38]
    )
    x = torch.cat([edges, torch.randn(5000) * 10 ** (torch.rand(5000) * 14 - 9)])
    y, rounded, out = (torch.randn(len(x)).to(dtype) for _ in range(3))
    getattr(language, f"narrow_{name}")(x, y, rounded, out)
    v = x.to(dtype)
    assert_close((rounded, out), (v, v * y + v / y - 1), rtol=0, atol=0, equal_nan=True)


def test_mathematical_functions(headers):
    x, found = torch.linspace(-4.1, 4.2, 101), {}
    for which, expression in enumerate(UNARY):
        found[expression] = x.clone()
        headers.unary(found[expression], which)
    assert_close(found, {name: f(x) for name, f in UNARY.items()}, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.torch_release
def test_torchs_reductions(headers, name):
    x = torch.randint(-90, 90, (3, 1024))
    x[[0, 1, 2], [5, 700, 1023]] = 100
    out = torch.empty(3, 4)
    getattr(headers, f"reduce_{name}")(x.to(TYPES[name]), out)
    assert_close(out, torch.stack([x.sum(1), x.amax(1), x.amin(1), x.argmax(1)], 1).float())


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.torch_release
def test_torchs_atomic_addition(headers, name):
    x, out = torch.randint(-1, 2, (1000, 3)), torch.zeros(3, dtype=TYPES[name])
    getattr(headers, f"scatter_{name}")(x.to(out.dtype), out)
    assert out.tolist() == x.sum(0).tolist()


@pytest.mark.torch_release
def test_torchs_random_numbers(headers):
    bits = torch.zeros(4, dtype=torch.uint32)
    headers.philox(bits, threads=1)
    # Philox 4x32-10's known answer for a key and a counter of zero.
    if torch.__version__ >= "2.13":  # 2.11's header swaps the halves of each product
        assert bits.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    uniform, normal = torch.empty(2, 100_000)
    headers.draw(uniform, normal, 7)
    moments = torch.stack([uniform.mean(), uniform.var(), normal.mean(), normal.var()])
    sound = 4 if torch.__version__ >= "2.13" else 2  # the swap also skews the normal numbers
    assert_close(moments[:sound], torch.tensor([1 / 2, 1 / 12, 0, 1])[:sound], rtol=0, atol=0.015)


@pytest.mark.torch_release
def test_torchs_error_buffer(headers):
    x = torch.tensor([3, -12])
    with pytest.raises(Fault, match=r"^Index -12 is negative$") as caught:
        headers.checked(x, error_buf_idx=1)
    assert caught.value.kind == "assertion"
    headers.checked(x[:1], error_buf_idx=1)
    assert x.tolist() == [4, -12]


def test_a_nan_converts_to_zero(build):  # noqa: F811
    kernels = build(
        PRELUDE + "kernel void k(device long* out, constant float* x, I) {"
        " int n = x[i]; out[i] = int(x[i]) + long(x[i]) + n + int2(float2(x[i])).y + short(half(x[i])); }"
    )
    out = torch.ones(2, dtype=torch.int64)
    kernels.k(out, torch.tensor([float("nan"), -2.75]))
    assert out.tolist() == [0, -10]
