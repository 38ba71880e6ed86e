"""Correct kernels of the usual kinds give torch's answers, and raise no false alarm."""

import pytest
import torch
from emulation import PRELUDE, build, emulator  # noqa: F401
from torch.testing import assert_close

SOURCE = (
    PRELUDE
    + """
kernel void matmul(device const float* a, device const float* b, device float* out,
                   constant long* sizes, uint2 at [[thread_position_in_grid]],
                   uint2 own [[thread_position_in_threadgroup]]) {
  constexpr int TILE = 8;
  threadgroup float left[TILE][TILE], right[TILE][TILE];
  long m = sizes[0], k = sizes[1], n = sizes[2];
  float sum = 0;
  for (int from = 0; from < k; from += TILE) {
    left[own.y][own.x] = at.y < m && from + own.x < k ? a[at.y * k + from + own.x] : 0.0;
    right[own.y][own.x] = at.x < n && from + own.y < k ? b[(from + own.y) * n + at.x] : 0.0;
    BARRIER;
    for (int j = 0; j < TILE; j++) sum += left[own.y][j] * right[j][own.x];
    BARRIER;
  }
  if (at.y < m && at.x < n) out[at.y * n + at.x] = sum;
}

kernel void tree(device const int* x, device int* out, I, T, G, uint n [[threads_per_threadgroup]]) {
  threadgroup int part[256];
  part[t] = x[i];
  for (uint step = 128; step; step /= 2) {
    BARRIER;
    if (t < step && t + step < n) part[t] += part[t + step];
  }
  if (t == 0) out[g] = part[0];
}

kernel void prefix(device int* x, I, T) {
  threadgroup int both[2][128];
  threadgroup int *from = both[0], *to = both[1];
  from[t] = x[i];
  for (uint step = 1; step < 128; step *= 2) {
    BARRIER;
    to[t] = from[t] + (t >= step ? from[t - step] : 0);
    threadgroup int* spare = from;
    from = to, to = spare;
  }
  x[i] = from[t];
}

kernel void histogram(device const int* x, device atomic_uint* out, I, T) {
  threadgroup atomic_uint bins[16];
  if (t < 16) atomic_store_explicit(&bins[t], 0, memory_order_relaxed);
  BARRIER;
  atomic_fetch_add_explicit(&bins[x[i]], 1, memory_order_relaxed);
  BARRIER;
  if (t < 16)
    atomic_fetch_add_explicit(out + t, atomic_load_explicit(bins + t, memory_order_relaxed), memory_order_relaxed);
}

kernel void atomics(device const int* x, device atomic_int* out, device atomic_float* sum, I) {
  atomic_fetch_max_explicit(out, x[i], memory_order_relaxed);
  atomic_fetch_min_explicit(out + 1, x[i], memory_order_relaxed);
  atomic_fetch_sub_explicit(out + 2, x[i], memory_order_relaxed);
  atomic_fetch_or_explicit(out + 3, 1 << i % 7, memory_order_relaxed);
  int seen = atomic_load_explicit(out + 4, memory_order_relaxed);
  while (!atomic_compare_exchange_weak_explicit(out + 4, &seen, seen + 2, memory_order_relaxed, memory_order_relaxed)) {}
  atomic_fetch_add_explicit(sum, x[i] * 0.5, memory_order_relaxed);
}

kernel void compact(device const int* x, device int* out, device atomic_uint* count, I) {
  if (x[i] > 0) out[atomic_fetch_add_explicit(count, 1, memory_order_relaxed)] = x[i];
}

kernel void flag(device const int* x, device int* found, I) {
  if (x[i] > 0) found[0] = 1;
}

struct Bounds { float low, high; };
kernel void shared_scalars(device float* x, I, T) {
  threadgroup Bounds bounds;
  threadgroup float scale;
  threadgroup array<float2, 2> pairs;
  if (t == 0) bounds = {1, 2}, scale = 10, pairs[1] = float2(100, 200);
  BARRIER;
  x[i] = clamp(x[i], bounds.low, bounds.high) * scale + pairs[1].y + static_cast<decltype(scale)>(sizeof pairs);
}

kernel void lanes(device const int* x, device int* out, I, uint n [[threads_per_grid]]) {
  int v = x[i];
  int found[] = {simd_sum(v), simd_max(v), simd_min(v), simd_prefix_inclusive_sum(v),
    simd_prefix_exclusive_sum(v), simd_broadcast(v, 3), simd_shuffle_xor(v, 1), simd_shuffle_down(v, 2),
    simd_shuffle_up(v, 2), simd_shuffle_rotate_down(v, 5), simd_broadcast_first(v), simd_any(v > 45),
    simd_all(v > -45), int(popcount(ulong(simd_ballot(v > 0)))), simd_is_first(),
    simd_shuffle_and_fill_down(v, -v, 4), simd_sum(int2(v, 2 * v)).y};
  for (int row = 0; row < 17; row++) out[row * n + i] = found[row];
}

kernel void diverged(device int* x, I) {
  int v = x[i];
  if (i % 2)
    v = simd_sum(v);
  else
    v = simd_max(v);
  x[i] = v + 1000 * simd_sum(1);
}

kernel void shuffled_sum(device const float* x, device float* out, I, G,
    uint lane [[thread_index_in_simdgroup]], uint wave [[simdgroup_index_in_threadgroup]],
    uint waves [[simdgroups_per_threadgroup]]) {
  threadgroup float part[32];
  float v = x[i];
  for (int step = 16; step; step /= 2) v += simd_shuffle_down(v, step);
  if (lane == 0) part[wave] = v;
  BARRIER;
  if (wave == 0) {
    v = part[lane];  // some are uninitialized, and not used
    v = simd_sum(lane < waves ? v : 0.0f);
    if (lane == 0) out[g] = v;
  }
}

kernel void reverse_in_wave(device int* x, I, T) {
  threadgroup int part[64];
  part[t] = x[i];
  simdgroup_barrier(mem_flags::mem_threadgroup);
  x[i] = part[t ^ 31];
}

template <typename E>
kernel void tiles(device const E* a, device const E* b, device float* out, uint2 g [[threadgroup_position_in_grid]]) {
  simdgroup_matrix<E, 8, 8> left, right;
  simdgroup_float8x8 sum(0);
  for (int k = 0; k < 24; k += 8) {
    simdgroup_load(left, a + g.y * 8 * 24 + k, 24);
    simdgroup_load(right, b, 24, ulong2(k, g.x * 8), true);
    simdgroup_multiply_accumulate(sum, left, right, sum);
  }
  simdgroup_store(sum * simdgroup_float8x8(2), out, 16, ulong2(g.x * 8, g.y * 8));
}
template [[host_name("tiles_float")]] kernel void tiles<float>(device const float*, device const float*, device float*, uint2);
template [[host_name("tiles_half")]] [[kernel]] decltype(tiles<half>) tiles<half>;

kernel void positions(device int* out, uint3 at [[thread_position_in_grid]], uint3 grid [[threads_per_grid]],
    ushort3 own [[thread_position_in_threadgroup]], uint3 group [[threadgroup_position_in_grid]],
    uint3 size [[threads_per_threadgroup]], uint3 groups [[threadgroups_per_grid]],
    ushort index [[thread_index_in_threadgroup]]) {
  device packed_int3* row = (device packed_int3*)out + 6 * ((at.z * grid.y + at.y) * grid.x + at.x);
  row[0] = int3(at), row[1] = int3(own), row[2] = int3(group), row[3] = int3(size);
  row[4] = int3(groups), row[5] = int3(index);
}

kernel void sized(device float* out [[buffer(2)]], constant long& n [[buffer(0)]], constant float& scale,
                  constant uint& narrow, constant half& offset, constant float2& pair, I) {
  if (i < n) out[i] = scale * i + narrow + offset + pair.y;
}

struct Table { device float* rows[3]; };
kernel void listed(constant Table& table, I) { table.rows[2][i] = table.rows[0][i] - table.rows[1][i]; }

kernel void copy(device float* to, device const float* from, I) { to[i] = from[i]; }
"""
)


@pytest.fixture(scope="module")
def kernels(build):  # noqa: F811
    return build(SOURCE)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def integers(*shape, low=-50, high=50):
    return torch.randint(low, high, shape, dtype=torch.int32)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def test_tiled_matmul(kernels):
    a, b, out = torch.randn(37, 21), torch.randn(21, 50), torch.empty(37, 50)
    kernels.matmul(a, b, out, [37, 21, 50], threads=(56, 40), group_size=(8, 8))
    assert_close(out, a @ b)


def test_tree_reduction_with_a_partial_group(kernels):
    x, out = integers(5000), zeros(20)
    kernels.tree(x, out, group_size=256)
    assert out.tolist() == [part.sum() for part in x.split(256)]


def test_prefix_sum(kernels):
    x = integers(20, 128)
    expected = x.cumsum(1, dtype=torch.int32)
    kernels.prefix(x, group_size=128)
    assert_close(x, expected)


def test_histogram(kernels):
    x, out = integers(100_000, low=0, high=16), zeros(16)
    kernels.histogram(x, out)
    assert out.tolist() == x.bincount().tolist()


def test_atomics_across_cores(kernels):
    x, out, total = integers(100_000), zeros(5), torch.zeros(1)
    kernels.atomics(x, out, total)
    assert out.tolist() == [x.max(), x.min(), -x.sum(), 127, 200_000]
    assert total == x.sum() / 2


def test_an_order_that_atomics_decide_is_no_fault(kernels):
    x, out, count = integers(10_000), zeros(10_000), zeros(1)
    kernels.compact(x, out, count)
    assert_close(out[:count].sort().values, x[x > 0].sort().values)


def test_a_race_to_store_one_value_is_no_fault(kernels):
    found = zeros(1)
    kernels.flag(integers(10_000), found)
    assert found == 1


def test_threadgroup_scalars_and_structs(kernels):
    x = torch.tensor([0, 1.5, 3])
    kernels.shared_scalars(x)
    assert x.tolist() == [226, 231, 236]


def test_simd_functions(kernels):
    x, out = integers(4, 32), zeros(17, 4, 32)
    kernels.lanes(x, out, group_size=64)
    lane, total = torch.arange(32), x.sum(1, True)
    expected = [
        *(total, x.amax(1, True), x.amin(1, True), x.cumsum(1), x.cumsum(1) - x, x[:, 3:4]),
        x[:, lane ^ 1],
        torch.cat([x[:, 2:], x[:, 30:]], 1),
        torch.cat([x[:, :2], x[:, :30]], 1),
        *(x.roll(-5, 1), x[:, :1], (x > 45).any(1, True), (x > -45).all(1, True)),
        *((x > 0).sum(1, True), lane == 0, torch.cat([x[:, 4:], -x[:, :4]], 1), 2 * total),
    ]
    assert_close(out, torch.stack([each.int().expand(4, 32) for each in expected]))


def test_lanes_diverge_and_meet_again(kernels):
    x = torch.arange(6, dtype=torch.int32)
    kernels.diverged(x)
    assert x.tolist() == [6004, 6009] * 3


def test_garbage_that_is_read_but_not_used_is_no_fault(kernels):
    x, out = torch.randn(30, 128), torch.empty(30)
    kernels.shuffled_sum(x, out, group_size=128)
    assert_close(out, x.sum(1))


def test_a_simdgroup_barrier_orders_its_own_lanes(kernels):
    x = integers(2, 32)
    expected = x.flip(1)
    kernels.reverse_in_wave(x)
    assert_close(x, expected)


@pytest.mark.parametrize(("name", "dtype"), [("float", torch.float32), ("half", torch.float16)])
def test_simdgroup_matrices_in_a_template(kernels, name, dtype):
    a, b, out = torch.randn(32, 24).to(dtype), torch.randn(16, 24).to(dtype), torch.empty(32, 16)
    getattr(kernels, f"tiles_{name}")(a, b, out, threads=(64, 4), group_size=(32, 1))
    assert_close(out, 2 * a.float() @ b.float().T)


def test_three_dimensions_with_partial_groups(kernels):
    out = zeros(3, 7, 5, 6, 3)
    kernels.positions(out, threads=(5, 7, 3), group_size=(2, 4, 2))
    at = torch.cartesian_prod(*map(torch.arange, (3, 7, 5))).flip(1)
    full = torch.tensor([2, 4, 2])
    own, group = at % full, at // full
    size = torch.minimum(full, torch.tensor([5, 7, 3]) - group * full)
    index = (own[:, 2] * size[:, 1] + own[:, 1]) * size[:, 0] + own[:, 0]
    rows = torch.broadcast_tensors(at, own, group, size, torch.tensor([3, 2, 2]), index[:, None])
    assert_close(out.view(-1, 6, 3), torch.stack(rows, 1).int())


@pytest.mark.parametrize("n", [0, 2, 3])
def test_sizes_and_scalars_as_arguments(kernels, n):
    out = torch.zeros(3)
    kernels.sized(n, 2.0, out, 10, 0.5, [0.0, 100.0], threads=64, arg_casts={4: "fp16"})
    assert out.tolist() == [110.5, 112.5, 114.5][:n] + [0] * (3 - n)


def test_a_list_of_tensors(kernels):
    rows = [torch.tensor([5.0, 7]), torch.tensor([1.0, 2]), torch.zeros(2)]
    kernels.listed(rows, threads=2)
    assert rows[2].tolist() == [4, 5]


def test_views_start_at_their_offset_and_may_alias(kernels):
    x = torch.arange(8.0)
    kernels.copy(x[1:3], x[5:7])
    kernels.copy(x, x)
    kernels.copy(x[:0], x[:0])
    assert x.tolist() == [0, 5, 6, 3, 4, 5, 6, 7]


def test_the_portable_context_switch(tmp_path_factory):
    with emulator(tmp_path_factory, "c++", "-DEMU_PORTABLE") as portable:
        kernels = portable(SOURCE)
        test_tiled_matmul(kernels)
        test_simd_functions(kernels)
        runtime = kernels.tools.runtime().read_bytes()
    assert b"swapcontext" in runtime
