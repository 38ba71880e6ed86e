// This file defines barriers, and the operations across the lanes of a SIMD group.
#pragma once
#include "abi.h"
#include "functions.h"

namespace emu {

// This has every active lane's value once all have arrived. It is valid until this lane next waits.
template <class T>
struct Lanes {
  static_assert(sizeof(T) <= LANE_BYTES);
  Wave* wave;
  uint me;

  Lanes(T value, Site site) : wave(emu_exchange(&value, sizeof value, site, false)), me(wave->lane) {}
  bool active(uint lane) const { return lane < LANES && wave->active >> lane & 1; }

  T operator[](uint lane) const {
    if (active(lane)) return *reinterpret_cast<T*>(wave->values[lane]);
    T garbage;
    emu_inactive(&garbage, sizeof garbage, lane);
    return garbage;
  }

  // torch's 64-bit sums count on a fill of zero for inactive lanes too, which Apple's GPUs give.
  T or_fill(uint lane, T fill) const {
    return active(lane) || metal::any(fill != T(0)) ? (*this)[lane] : fill;
  }

  template <class F>
  T scan(uint end, T start, F combine) const {
    for (uint lane = 0; lane < end; lane++)
      if (active(lane)) start = T(combine(start, (*this)[lane]));
    return start;
  }

  template <class F>
  T fold(F combine) const {
    T& result = *reinterpret_cast<T*>(wave->fold);
    if (!wave->folded) {
      T values[LANES];
      uint count = 0;
      for (uint lane = 0; lane < LANES; lane++)
        if (active(lane)) values[count++] = (*this)[lane];
      for (uint step = 1; step < count; step *= 2)  // as a tree, which rounds as hardware does
        for (uint i = 0; i + step < count; i += 2 * step)
          values[i] = T(combine(values[i], values[i + step]));
      result = values[0];
      wave->folded = true;
    }
    return result;
  }
};

}  // namespace emu

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

inline void threadgroup_barrier(mem_flags, emu::Site site = {}) { emu_barrier(site); }
inline void simdgroup_barrier(mem_flags, emu::Site site = {}) { emu_exchange("", 0, site, true); }

#define EMU_FOLD(name, value)                                           \
  template <emu::Number T>                                              \
  T name(T v, emu::Site site = {}) {                                    \
    return emu::Lanes<T>(v, site).fold([](T a, T b) { return value; }); \
  }
EMU_FOLD(simd_sum, a + b) EMU_FOLD(simd_product, a * b) EMU_FOLD(simd_max, max(a, b))
EMU_FOLD(simd_min, min(a, b)) EMU_FOLD(simd_and, a & b) EMU_FOLD(simd_or, a | b)
EMU_FOLD(simd_xor, a ^ b)
inline bool simd_any(bool v, emu::Site site = {}) { return simd_or(uint(v), site); }
inline bool simd_all(bool v, emu::Site site = {}) { return simd_and(uint(v), site); }

#define EMU_SCAN(name, own, start, value)                                       \
  template <emu::Number T>                                                      \
  T name(T v, emu::Site site = {}) {                                            \
    emu::Lanes<T> lanes(v, site);                                               \
    return lanes.scan(lanes.me + own, T(start), [](T a, T b) { return value; }); \
  }
EMU_SCAN(simd_prefix_inclusive_sum, 1, 0, a + b) EMU_SCAN(simd_prefix_exclusive_sum, 0, 0, a + b)
EMU_SCAN(simd_prefix_inclusive_product, 1, 1, a * b)
EMU_SCAN(simd_prefix_exclusive_product, 0, 1, a * b)

#define EMU_SHUFFLE(name, value)                \
  template <emu::Number T>                      \
  T name(T v, ushort n, emu::Site site = {}) {  \
    emu::Lanes<T> lanes(v, site);               \
    uint me = lanes.me;                         \
    return value;                               \
  }
EMU_SHUFFLE(simd_broadcast, lanes[n])
EMU_SHUFFLE(simd_shuffle, lanes[n])
EMU_SHUFFLE(simd_shuffle_xor, lanes[me ^ n])
EMU_SHUFFLE(simd_shuffle_down, me + n < emu::LANES ? lanes[me + n] : v)
EMU_SHUFFLE(simd_shuffle_up, me >= n ? lanes[me - n] : v)
EMU_SHUFFLE(simd_shuffle_rotate_down, lanes[(me + n) % emu::LANES])
EMU_SHUFFLE(simd_shuffle_rotate_up, lanes[(me - n) % emu::LANES])

template <emu::Number T>
T simd_broadcast_first(T v, emu::Site site = {}) {
  emu::Lanes<T> lanes(v, site);
  return lanes[ctz(lanes.wave->active)];
}

// Past the group's edge, these go on into the lanes of `fill`.
#define EMU_FILL(name, op)                                                  \
  template <emu::Number T>                                                  \
  T name(T v, std::type_identity_t<T> fill, ushort n, emu::Site site = {}) { \
    emu::Lanes<T> fills(fill, site);                                        \
    uint from = fills.me op n, wrapped = from % emu::LANES;                 \
    T beyond = fills.active(wrapped) ? fills[wrapped] : fill;               \
    emu::Lanes<T> lanes(v, site);                                           \
    return from < emu::LANES ? lanes.or_fill(from, fill) : beyond;          \
  }
EMU_FILL(simd_shuffle_and_fill_down, +) EMU_FILL(simd_shuffle_and_fill_up, -)

struct simd_vote {
  using vote_t = ulong;
  vote_t bits;
  constexpr explicit simd_vote(vote_t bits = 0) : bits(bits) {}
  constexpr explicit operator vote_t() const { return bits; }
  constexpr bool any() const { return bits; }
  constexpr bool all() const { return bits == 0xffffffff; }
};
inline simd_vote simd_ballot(bool v, emu::Site site = {}) {
  return simd_vote(simd_or(uint(v) << emu::Lanes<bool>(v, site).me, site));
}
inline simd_vote simd_active_threads_mask(emu::Site site = {}) { return simd_ballot(true, site); }
inline bool simd_is_first(emu::Site site = {}) {
  emu::Lanes<bool> lanes(true, site);
  return lanes.me == ctz(lanes.wave->active);
}

// Each lane holds two neighbours in a row. Apple doesn't document which: these are MLX's findings.
template <class T, int Columns = 8, int Rows = 8>
struct simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8, "a simdgroup_matrix is 8 by 8");
  vec<T, 2> own;

  static uint row(uint lane) { return (lane >> 2 & 4) + (lane >> 1 & 3); }
  static uint column(uint lane) { return (lane >> 1 & 4) + (lane & 1) * 2; }
  static uint holder(uint r, uint c) { return (r & 4) << 2 | (c & 4) << 1 | (r & 3) << 1 | (c >> 1 & 1); }

  simdgroup_matrix() = default;
  simdgroup_matrix(T diagonal, emu::Site site = {}) {
    uint me = emu::Lanes<bool>(true, site).me;
    for (int i = 0; i < 2; i++) own[i] = row(me) == column(me) + i ? diagonal : T(0);
  }
  vec<T, 2>& thread_elements() { return own; }
};
using simdgroup_float8x8 = simdgroup_matrix<float>;
using simdgroup_half8x8 = simdgroup_matrix<half>;
using simdgroup_bfloat8x8 = simdgroup_matrix<bfloat>;

template <class T, int Columns, int Rows = Columns>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(T value) {
  simdgroup_matrix<T, Columns, Rows> filled;
  filled.own = value;
  return filled;
}

#define EMU_TILE(name, Matrix, Pointer, statement)                                             \
  template <class T>                                                                           \
  void name(Matrix m, Pointer p, ulong stride = 8, ulong2 origin = 0, bool turned = false,     \
            emu::Site site = {}) {                                                             \
    uint me = emu_exchange("", 0, site, true)->lane;                                           \
    for (int i = 0; i < 2; i++) {                                                              \
      ulong r = m.row(me), c = m.column(me) + i;                                               \
      auto& element = p[(origin.y + (turned ? c : r)) * stride + origin.x + (turned ? r : c)]; \
      statement;                                                                               \
    }                                                                                          \
  }
EMU_TILE(simdgroup_load, simdgroup_matrix<T>&, const T*, m.own[i] = element)
EMU_TILE(simdgroup_store, simdgroup_matrix<T>, T*, element = m.own[i])

template <class R, class A, class B, class C>
void simdgroup_multiply_accumulate(simdgroup_matrix<R>& d, simdgroup_matrix<A> a,
                                   simdgroup_matrix<B> b, simdgroup_matrix<C> c, emu::Site site = {}) {
  emu::Lanes<float4> lanes(float4(float2(a.own), float2(b.own)), site);
  float2 sum(c.own);
  for (uint k = 0; k < 8; k++) {
    float4 right = lanes[b.holder(k, b.column(lanes.me))];
    sum += lanes[a.holder(a.row(lanes.me), k)][k & 1] * float2(right.z, right.w);
  }
  d.own = vec<R, 2>(sum);
}
template <class R, class A, class B>
void simdgroup_multiply(simdgroup_matrix<R>& d, simdgroup_matrix<A> a, simdgroup_matrix<B> b,
                        emu::Site site = {}) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<R, 8>(0), site);
}
template <class T>
simdgroup_matrix<T> operator*(simdgroup_matrix<T> a, simdgroup_matrix<T> b) {
  return simdgroup_multiply(a, a, b), a;
}

}  // namespace metal
