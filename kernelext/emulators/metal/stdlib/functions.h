// These are Metal's mathematical, integer, relational and geometric functions, built on libm.
#pragma once
#include "vectors.h"

namespace emu {
template <class First, class... Rest>
concept Halves = std::is_same_v<First, half> && (std::is_same_v<Rest, half> && ...);
template <class T>
concept Integer = std::is_integral_v<T>;
}  // namespace emu

#define EMU_LANEWISE(name, R)                                     \
  template <class... A>                                           \
    requires emu::Lanewise<A...>                                  \
  constexpr auto name(A... a) {                                   \
    return emu::map<R>([](auto... x) { return name(x...); }, a...); \
  }
// The scalar form is no template, so that it wins over torch's templates as Metal's does.
#define EMU_FLOAT(name, parameters, value)                        \
  inline float name parameters { return value; }                  \
  template <class... A>                                           \
    requires(sizeof...(A) > 0 && (emu::Halves<A> && ...))         \
  half name(A... a) { return half(name(float(a)...)); }           \
  EMU_LANEWISE(name, void)
#define EMU_1(name) EMU_FLOAT(name, (float x), __builtin_##name##f(x))
#define EMU_2(name) EMU_FLOAT(name, (float x, float y), __builtin_##name##f(x, y))
#define EMU_PI(name, period) \
  EMU_FLOAT(name##pi, (float x), __builtin_##name(3.141592653589793 * __builtin_remainder(x, period)))

#define EMU_MATH                                                                                  \
  EMU_1(sin) EMU_1(cos) EMU_1(tan) EMU_1(asin) EMU_1(acos) EMU_1(atan) EMU_1(sinh) EMU_1(cosh)    \
  EMU_1(tanh) EMU_1(asinh) EMU_1(acosh) EMU_1(atanh) EMU_1(exp) EMU_1(exp2) EMU_1(log)            \
  EMU_1(log2) EMU_1(log10) EMU_1(sqrt) EMU_1(fabs) EMU_1(floor) EMU_1(ceil) EMU_1(trunc)          \
  EMU_1(rint) EMU_1(round) EMU_2(pow) EMU_2(atan2) EMU_2(fmod) EMU_2(copysign) EMU_2(fmax)        \
  EMU_2(fmin) EMU_2(fdim) EMU_2(nextafter) EMU_PI(sin, 2) EMU_PI(cos, 2) EMU_PI(tan, 1)           \
  EMU_FLOAT(rsqrt, (float x), 1 / sqrt(x))                                                        \
  EMU_FLOAT(exp10, (float x), pow(10.0f, x))                                                      \
  EMU_FLOAT(powr, (float x, float y), x < 0 ? __builtin_nanf("") : pow(x, y))                     \
  EMU_FLOAT(divide, (float x, float y), x / y)                                                    \
  EMU_FLOAT(fma, (float x, float y, float z), __builtin_fmaf(x, y, z))                            \
  EMU_FLOAT(fract, (float x), x != x ? x : fmin(x - floor(x), 0x1.fffffep-1f))                    \
  EMU_FLOAT(saturate, (float x), fmin(fmax(x, 0.0f), 1.0f))                                       \
  inline float sincos(float x, float& cosine) { return cosine = cos(x), sin(x); }                 \
  inline float modf(float x, float& whole) { return __builtin_modff(x, &whole); }                 \
  inline float frexp(float x, int& exponent) { return __builtin_frexpf(x, &exponent); }           \
  inline float ldexp(float x, int exponent) { return __builtin_ldexpf(x, exponent); }             \
  inline int ilogb(float x) { return __builtin_ilogbf(x); }

namespace metal {

EMU_MATH
EMU_FLOAT(sign, (float x), x > 0 ? 1.0f : x < 0 ? -1.0f : x == 0 ? x : 0.0f)
EMU_FLOAT(step, (float edge, float x), x < edge ? 0.0f : 1.0f)
EMU_FLOAT(mix, (float x, float y, float a), x + (y - x) * a)
inline float smoothstep(float low, float high, float x) {
  float t = saturate((x - low) / (high - low));
  return t * t * (3 - 2 * t);
}
EMU_LANEWISE(smoothstep, void)

// Given a NaN and a number, these return the number.
#define EMU_ORDERED(T, Result)                                                   \
  constexpr Result max(T a, T b) { return a != a || a < b ? b : a; }             \
  constexpr Result min(T a, T b) { return a != a || b < a ? b : a; }             \
  constexpr T clamp(T x, T low, T high) { return min(T(max(x, low)), high); }    \
  constexpr T abs(T x) { return x < T(0) ? T(-x) : x == T(0) ? T(0) : x; }
EMU_ORDERED(bool, bool) EMU_ORDERED(char, char) EMU_ORDERED(uchar, uchar)
EMU_ORDERED(short, short) EMU_ORDERED(ushort, ushort) EMU_ORDERED(int, int)
EMU_ORDERED(uint, uint) EMU_ORDERED(long, long) EMU_ORDERED(ulong, ulong)
EMU_ORDERED(int8_t, int8_t) EMU_ORDERED(float, float)
// torch puts the result beside NAN in a conditional, which a class would make ambiguous.
using HalfResult = conditional_t<std::is_class_v<half>, float, half>;
EMU_ORDERED(half, HalfResult)
EMU_LANEWISE(max, void) EMU_LANEWISE(min, void) EMU_LANEWISE(clamp, void) EMU_LANEWISE(abs, void)
template <class T> T max3(T a, T b, T c) { return max(T(max(a, b)), c); }
template <class T> T min3(T a, T b, T c) { return min(T(min(a, b)), c); }
template <class T> T median3(T a, T b, T c) { return max(T(min(a, b)), T(min(T(max(a, b)), c))); }

#define EMU_TEST(name, parameters, value) \
  constexpr bool name parameters { return value; } EMU_LANEWISE(name, bool)
EMU_TEST(isnan, (float x), x != x)
EMU_TEST(isinf, (float x), __builtin_isinf(x))
EMU_TEST(isfinite, (float x), __builtin_isfinite(x))
EMU_TEST(isnormal, (float x), __builtin_isnormal(x))
EMU_TEST(signbit, (float x), as_type<int>(x) < 0)
EMU_TEST(isunordered, (float x, float y), x != x || y != y)
EMU_TEST(isordered, (float x, float y), x == x && y == y)

template <emu::Scalar A, emu::Scalar B>
constexpr auto select(A a, B b, bool second) {
  using T = conditional_t<is_same_v<A, B>, A, decltype(a + b)>;
  return second ? T(b) : T(a);
}
template <class A, class B, class C>
  requires emu::Lanewise<A, B>
constexpr auto select(A a, B b, C second) {
  auto result = decltype(emu::widest(a, b))(a);
  for (int i = 0; i < result.lanes; i++)
    if (emu::lane(second, i)) result[i] = emu::lane(b, i);
  return result;
}
template <emu::Number T>
constexpr bool any(T v) {
  for (int i = 0; i < emu::lanes_of<T>; i++)
    if (emu::lane(v, i)) return true;
  return false;
}
template <emu::Number T>
constexpr bool all(T v) { return !any(!v); }

template <emu::Integer T>
constexpr T popcount(T x) { return __builtin_popcountl(make_unsigned_t<T>(x)); }
template <emu::Integer T>
constexpr T ctz(T x) { return x ? __builtin_ctzl(x) : 8 * sizeof x; }
template <emu::Integer T>
constexpr T clz(T x) {
  return x ? __builtin_clzl(make_unsigned_t<T>(x)) - (64 - 8 * sizeof x) : 8 * sizeof x;
}
template <emu::Integer T>
constexpr T mulhi(T a, T b) {
  return conditional_t<is_signed_v<T>, __int128, unsigned __int128>(a) * b >> 8 * sizeof a;
}
template <emu::Integer T>
constexpr T absdiff(T a, T b) { return a < b ? b - a : a - b; }
template <emu::Integer T>
constexpr T rotate(T x, T by) {
  make_unsigned_t<T> bits = x, last = 8 * sizeof x - 1;
  return bits << (by & last) | bits >> (-by & last);
}
template <emu::Integer T>
constexpr T reverse_bits(T x) {
  T reversed = 0;
  for (uint i = 0; i < 8 * sizeof x; i++) reversed = reversed << 1 | (x >> i & 1);
  return reversed;
}
template <emu::Integer T>
constexpr T extract_bits(T x, uint offset, uint bits) {
  return bits ? T(x << (8 * sizeof x - offset - bits)) >> (8 * sizeof x - bits) : 0;
}
template <emu::Integer T>
constexpr T insert_bits(T base, T insert, uint offset, uint bits) {
  T mask = bits ? ~0ul >> (64 - bits) << offset : 0;
  return (base & ~mask) | (insert << offset & mask);
}
EMU_LANEWISE(popcount, void) EMU_LANEWISE(ctz, void) EMU_LANEWISE(clz, void)
EMU_LANEWISE(mulhi, void) EMU_LANEWISE(absdiff, void) EMU_LANEWISE(rotate, void)

template <emu::Vector A, emu::Vector B>
constexpr auto dot(A a, B b) {
  typename A::Element sum = 0;
  for (int i = 0; i < A::lanes; i++) sum += (a * b)[i];
  return sum;
}
template <emu::Vector V> auto length_squared(V v) { return dot(v, v); }
template <emu::Vector V> auto length(V v) { return sqrt(dot(v, v)); }
template <emu::Vector V> auto normalize(V v) { return v / length(v); }
template <emu::Vector A, emu::Vector B> auto distance(A a, B b) { return length(a - b); }
template <emu::Vector A, emu::Vector B> auto distance_squared(A a, B b) { return dot(a - b, a - b); }
template <emu::Vector A, emu::Vector B>
auto cross(A a, B b) {
  emu::Read<1, 2, 0> next;
  return (a * b[next] - a[next] * b)[next];
}

// A GPU's fast functions are less accurate than these.
namespace precise {
EMU_MATH
using metal::abs, metal::clamp, metal::length, metal::max, metal::min, metal::normalize;
}  // namespace precise
namespace fast = precise;

}  // namespace metal
