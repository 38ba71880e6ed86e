"""What a GPU would hide, and what Metal would refuse, is reported at the right line."""

import pytest
import torch
from emulation import PRELUDE, build, emulator  # noqa: F401

from kernelext.emulators.fault import Fault
from kernelext.emulators.metal.build import _own_flags

# Each kernel gets 64 numbers and 64 threads. The line to blame has its name in a comment.
SOURCE = (
    PRELUDE
    + """
#define KERNEL(name) kernel void name(device int* x, I, T)
KERNEL(past_the_end) {
  int v = x[i];
  x[i + 1] = 7;  // past_the_end
}
KERNEL(before_the_start) {
  int v = x[int(i) - 2];  // before_the_start
  x[i] = v;
}
KERNEL(wrapped_around) {
  x[i] = x[i - 1];  // wrapped_around
}
KERNEL(far_away) {
  x[long(x[1]) << 50] = 1;  // far_away
}
int fetch(device int* from, uint at) {
  return from[at];  // in_a_function
}
KERNEL(in_a_function) { x[i] = fetch(x, i + 64); }
KERNEL(vector) {
  device int4* fours = (device int4*)x;
  fours[i] = int4(1, 2, 3, 4);  // vector
}
KERNEL(misaligned) {
  if (i == 0)
    x[8] = ((device int4*)(x + 1))->y;  // misaligned
}
KERNEL(atomic_outside) {
  atomic_fetch_add_explicit((device atomic_int*)x + i + 1, 1, memory_order_relaxed);  // atomic_outside
}
KERNEL(shared_outside) {
  threadgroup int part[32];
  part[t] = 1;  // shared_outside
  BARRIER;
  x[i] = part[0];
}
KERNEL(next_row) {
  threadgroup float left[8][8], right[8][4];
  x[i] = 0.5 * left[0][t]   + right[x[0]][t] * left[t][0];  // next_row
}
KERNEL(shared_pointer) {
  threadgroup int part[32];
  threadgroup int* p = part;
  p[t] = 1;  // shared_pointer
}
KERNEL(local_outside) {
  int own[4] = {1, 2, 3, 4};
  x[i] = own[x[i]];  // local_outside
}
KERNEL(component) {
  int3 v = 1;
  x[i] = v[x[i]];  // component
}
KERNEL(divergent) {
  if (t < 40)
    BARRIER;  // divergent
  x[i] = 1;
}
KERNEL(early_return) {
  if (t == 5) return;
  BARRIER;  // early_return
}
KERNEL(two_barriers) {
  if (t < 32)
    BARRIER;  // two_barriers
  else
    BARRIER;
}
KERNEL(no_barrier) {
  threadgroup int part[64];
  part[t] = 0;
  BARRIER;
  part[t] = x[i];
  x[i] = t ? part[t - 1] : 0;  // no_barrier
}
KERNEL(no_first_barrier) {
  threadgroup int part[64];
  part[t] = x[i];  // no_first_barrier
  x[i] = part[63 - t];
}
KERNEL(wrong_barrier) {
  threadgroup int part[64];
  part[t] = x[i];
  simdgroup_barrier(mem_flags::mem_threadgroup);
  x[i] = part[t % 32];  // wrong_barrier
}
KERNEL(last_wins) {
  x[0] = i;  // last_wins
}
KERNEL(lost_update) {
  x[0] += 1;  // lost_update
}
KERNEL(uninitialized) {
  threadgroup int part[2][3][65];
  part[1][2][t] = 1;
  BARRIER;
  x[i] = part[1][2][t + 1];  // uninitialized
}
KERNEL(never_cleared) {
  threadgroup atomic_int count;
  atomic_fetch_add_explicit(&count, 1, memory_order_relaxed);  // never_cleared
  BARRIER;
  x[i] = atomic_load_explicit(&count, memory_order_relaxed);
}
KERNEL(counted_early) {
  threadgroup atomic_int count;
  if (t == 0) atomic_store_explicit(&count, 0, memory_order_relaxed);
  BARRIER;
  atomic_fetch_add_explicit(&count, 1, memory_order_relaxed);
  x[i] = atomic_load_explicit(&count, memory_order_relaxed);  // counted_early
}
KERNEL(inactive) {
  if (t < 20)
    x[i] = simd_shuffle_down(x[i], 1);  // inactive
}
KERNEL(by_zero) {
  x[i] = 100 / x[i];  // by_zero
}
KERNEL(too_much) {
  threadgroup float part[8193];  // too_much
  part[t] = 0;
}
int deep(int n) { volatile int own[64]; own[n & 63] = n; return deep(n + 1) + own[0]; }  // recursion
KERNEL(recursion) { x[i] = deep(x[i]); }
KERNEL(huge_array) { volatile int own[1 << 20]; own[i] = 1; x[i] = own[i]; }  // huge_array
int positive(int n) { if (n > 0) return n; }  // no_return
KERNEL(no_return) { x[i] = positive(x[i]); }
KERNEL(trap) {
  if (i == 3) __builtin_trap();  // trap
}
kernel void writes_constant(constant int* x, I) {
  ((device int*)x)[i] = 1;  // writes_constant
}
KERNEL(unset) {
  int sum;
  for (int j = 0; j <= x[i]; j++) sum += 1;
  x[i] = sum;
}
KERNEL(fine) { x[i] += 1; }
"""
)
ORDER = "The result depends on thread order. "
FAULTS = {
    "past_the_end": "Thread 63 writes x[64], out of bounds: x has 64 elements.",
    "before_the_start": "Thread 0 reads x[-2], out of bounds",
    "wrapped_around": "Thread 0 reads x[4294967295], out of bounds",
    "far_away": "Thread 0 writes out of bounds, far from any buffer.",
    "in_a_function": "Thread 0 reads x[64], out of bounds",
    "vector": "Thread 16 writes x[64], out of bounds",
    "misaligned": "Thread 0 reads x[1] as a wider type, which isn't aligned",
    "atomic_outside": "Thread 63 writes x[64], out of bounds",
    "shared_outside": "Thread 32 uses index 32 of part, out of bounds for a dimension of 32.",
    "next_row": "Thread 4 uses index 4 of right, out of bounds for a dimension of 4.",
    "shared_pointer": "Thread 32 writes part[32], out of bounds: part has 32 elements.",
    "local_outside": "Thread 4 uses index 4 of own, out of bounds",
    "component": "Thread 3 uses index 3 of a vector, out of bounds for a dimension of 3.",
    "divergent": "Only 40 of the 64 threads of a threadgroup reach this barrier.",
    "early_return": "Only 63 of the 64 threads",
    "two_barriers": "Only 32 of the 64 threads",
    "no_barrier": f"{ORDER}Thread 1 reads part[0] in a race with another thread of its threadgroup",
    "no_first_barrier": f"{ORDER}Thread 32 writes part[32]",
    "wrong_barrier": f"{ORDER}Thread 32 reads part[0]",
    "last_wins": f"{ORDER}Thread 1 writes x[0]",
    "lost_update": f"{ORDER}Thread 1 updates x[0], and so does another thread",
    "uninitialized": "uninitialized memory. Thread 63 reads part[1][2][64], which nothing has set.",
    "never_cleared": "uninitialized memory. Thread 0 reads count, which",
    "counted_early": f"{ORDER}Thread 0 reads count in a race",
    "inactive": "depends on an inactive SIMD lane. Thread 19 reads lane 20.",
    "by_zero": "Thread 0 divides an integer by zero.",
    "too_much": "It declares 32,772 bytes of threadgroup memory",
    "recursion": "Thread 0 overflows its stack",
    "huge_array": "Thread 0 overflows its stack",
    "no_return": "Thread 0 reaches the end of a function without returning a value.",
    "trap": "Thread 3 crashes with SIG",
    "writes_constant": "Thread 0 writes x[0], which is constant.",
}


@pytest.fixture(scope="module")
def kernels(build):  # noqa: F811
    return build(SOURCE)


def numbers(n=64):
    return torch.arange(n, dtype=torch.int32)


def assert_faults(kernels, name):
    with pytest.raises(Fault) as caught:
        getattr(kernels, name)(numbers())
    fault = caught.value
    assert FAULTS[name] in fault.message
    assert SOURCE.split("\n")[fault.line - 1].endswith(f"// {name}")
    kinds = {"too_much": "invalid", "recursion": "unsupported", "huge_array": "unsupported"}
    assert (fault.kernel, fault.kind) == (name, kinds.get(name, "undefined"))


@pytest.mark.parametrize("name", FAULTS)
def test_fault(kernels, name):
    process = kernels.worker.pid
    assert_faults(kernels, name)
    x = numbers()
    kernels.fine(x)
    assert x.tolist() == list(range(1, 65))
    assert kernels.worker.pid == process


@pytest.mark.parametrize("name", ["last_wins", "lost_update"])
def test_a_race_between_threadgroups(kernels, name):
    with pytest.raises(Fault, match=r"x\[0\].*a thread of another threadgroup"):
        getattr(kernels, name)(numbers(5000), group_size=1)


def test_a_fault_among_many_threadgroups_is_always_the_first(kernels):
    x = numbers(100_000) % 7001 - 3000
    for _ in range(10):
        with pytest.raises(Fault, match="Thread 3000 divides"):
            kernels.by_zero(x)


def test_an_unset_local_variable_is_not_zero_by_luck(kernels):
    if "-ftrivial-auto-var-init=pattern" not in _own_flags(kernels.tools):
        pytest.skip("needs g++ 12")
    x = numbers()
    kernels.unset(x)
    assert x.abs().min() > 10**6


def test_faults_with_the_portable_context_switch(tmp_path_factory):
    with emulator(tmp_path_factory, "c++", "-DEMU_PORTABLE") as portable:
        kernels = portable(SOURCE)
        for name in FAULTS:
            assert_faults(kernels, name)


MANY = ", ".join(f"device float* x{n}" for n in range(32))
REFUSED = {
    "undeclared": ("kernel void k(device float* x) {\n  x[0] = y;\n}", 2, "'y'"),
    "double": ("kernel void k(device float* x) {\n  double y = x[0];\n}", 2, "Metal has no double"),
    "constant": ("kernel void k(constant float* x) {\n  x[0] = 1;\n}", 2, "read-only"),
    "in a template": ("kernel void k(device float4* x) {\n\n  x[0] = x[1] + float2(1);\n}", 3, "vectors' types don't match"),
    "swizzle": ("kernel void k(device float2* x) {\n  x[0] = x[1].xz;\n}", 2, "names a component"),
    "header": ("\n#include <missing.h>", 2, "missing.h"),
    "by value": ("\nkernel void k(device float* x, uint i) {}", 2, "a pointer, a reference or a built-in"),
    "attribute": ("kernel void k(uint i [[thread_positon_in_grid]]) {}", 1, "mean 'thread_position_in_grid'"),
    "threadgroup": ("kernel void k(threadgroup float* s [[threadgroup(0)]]) {}", 1, "Declare `s` in the kernel"),
    "buffers": (f"kernel void k({MANY}) {{}}", 1, "31-buffer limit"),
    "same index": ("kernel void k(device int* a [[buffer(0)]], device int* b [[buffer(0)]]) {}", 1, "buffer(0)"),
    "twice": ("kernel void k(device int* x) {}\nkernel void k(device float* x) {}", 2, "already a kernel named `k`"),
    "lacking": ("kernel void k(device int* x) { *x = metal::quad_sum(1); }", 1, "The emulator doesn't have `quad_sum`."),
    "texture": ("kernel void k(texture2d<float> t [[texture(0)]]) {}", 1, "doesn't know [[texture]]"),
    "unclosed": ("kernel void k(device float* x) {\n  x[0] = 1;", 2, "'}'"),
    "undefined": ("float missing(float);\nkernel void k(device float* x) { x[0] = missing(1); }", None, "`missing` is declared but not defined"),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSED)
def test_refused(build, name):  # noqa: F811
    source, line, words = REFUSED[name]
    with pytest.raises(Fault) as caught:
        build(source)
    assert words in caught.value.message
    assert caught.value.line == line
