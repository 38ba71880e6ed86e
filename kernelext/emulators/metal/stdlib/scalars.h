// This file defines Metal's scalar types, their traits and their limits.
#pragma once
// Include no other standard header: libc++'s bring in <cmath>, whose `sin` clashes with Metal's.
#include <limits>
#include <type_traits>

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef uchar uint8_t;
typedef ushort uint16_t;
typedef uint uint32_t;

// Metal converts a NaN to the integer 0, and x86 to the least one. GCC has no flag for that, so
// these assembler macros take the place of its instructions. They use two reserved registers.
#if defined(__x86_64__) && !defined(__clang__)
register float emu_value asm("xmm14");
register float emu_mask asm("xmm15");
asm(R"(
.irp width, l, q
.macro cvttss2si\width from, to
  movss \from, %xmm14
  movaps %xmm14, %xmm15
  cmpordss %xmm15, %xmm15
  andps %xmm14, %xmm15
  cvttss2si %xmm15, \to
.endm
.endr
)");
#endif

template <class To, class From>
constexpr To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs two types of the same size");
  return __builtin_bit_cast(To, value);
}

namespace emu {

struct BrainBits {
  static constexpr ushort narrow(float value) {
    uint bits = as_type<uint>(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static constexpr float widen(ushort bits) { return as_type<float>(uint(bits) << 16); }
};

struct HalfBits {
  static constexpr ushort narrow(float value) {
    uint bits = as_type<uint>(value), sign = bits >> 16 & 0x8000;
    bits &= 0x7fffffff;
    if (bits >= 0x477ff000) return sign | (value != value ? 0x7e00 : 0x7c00);
    // Floats near 0.5 are as far apart as subnormal halves, so the addition rounds for us.
    if (bits < 0x38800000) return sign | (as_type<uint>(as_type<float>(bits) + 0.5f) & 0x7ff);
    return sign | (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
  }
  static constexpr float widen(ushort bits) {
    uint rest = uint(bits & 0x7fff) << 13;
    float size = rest >= 0x0f800000 ? as_type<float>(rest | 0x7f800000)
                                    : as_type<float>(rest) * 0x1p112f;
    return bits & 0x8000 ? -size : size;
  }
};

// This stands in for a 16-bit float that the host's compiler has no type for.
template <class Bits>
struct Narrow {
  ushort bits;
  Narrow() = default;
  template <class T>
    requires std::is_convertible_v<T, float>
  constexpr Narrow(T value) : bits(Bits::narrow(float(value))) {}
  constexpr operator float() const { return Bits::widen(bits); }
  constexpr Narrow operator-() const { return -float(*this); }
};

template <class T, class Own>
concept KeepsNarrow = std::is_same_v<T, Own> || std::is_integral_v<T>;

#define EMU_NARROW(op)                                                          \
  template <class B, KeepsNarrow<Narrow<B>> T>                                  \
  constexpr Narrow<B> operator op(Narrow<B> a, T b) {                           \
    return float(a) op float(Narrow<B>(b));                                     \
  }                                                                             \
  template <class B, class T>                                                   \
    requires std::is_integral_v<T>                                              \
  constexpr Narrow<B> operator op(T a, Narrow<B> b) {                           \
    return Narrow<B>(a) op b;                                                   \
  }                                                                             \
  template <class B, class T>                                                   \
  constexpr Narrow<B>& operator op##=(Narrow<B>& a, T b) {                      \
    return a = a op b;                                                          \
  }
EMU_NARROW(+) EMU_NARROW(-) EMU_NARROW(*) EMU_NARROW(/)

}  // namespace emu

using bfloat = emu::Narrow<emu::BrainBits>;
// A built-in type is better where there is one: `c ? h : 0.0f` is ambiguous with a class.
#if defined(__FLT16_MAX__) && (defined(__clang__) || __GNUC__ >= 13 || defined(__x86_64__))
using half = _Float16;
#else
using half = emu::Narrow<emu::HalfBits>;
#endif

namespace metal {

using std::bool_constant, std::conditional, std::conditional_t, std::declval, std::enable_if;
using std::enable_if_t, std::false_type, std::integral_constant, std::is_convertible_v;
using std::is_integral, std::is_integral_v, std::is_same, std::is_same_v, std::is_unsigned_v;
using std::make_signed_t, std::make_unsigned_t, std::remove_const_t, std::remove_cv_t;
using std::remove_reference_t, std::true_type, std::void_t;

template <class T>
constexpr bool is_floating_point_v = is_same_v<remove_cv_t<T>, float> ||
                                     is_same_v<remove_cv_t<T>, half> ||
                                     is_same_v<remove_cv_t<T>, bfloat>;
template <class T>
struct is_floating_point : bool_constant<is_floating_point_v<T>> {};
template <class T>
constexpr bool is_scalar_v = is_floating_point_v<T> || is_integral_v<T>;
template <class T>
constexpr bool is_arithmetic_v = is_scalar_v<T>;
template <class T>
constexpr bool is_signed_v = is_floating_point_v<T> || std::is_signed_v<T>;
template <class T>
struct is_signed : bool_constant<is_signed_v<T>> {};

template <class T>
struct numeric_limits : std::numeric_limits<T> {};

#define EMU_LIMITS(T, MOST, LEAST, DIGITS)                                  \
  template <>                                                               \
  struct numeric_limits<T> {                                                \
    static constexpr bool is_signed = true, has_infinity = true;            \
    static constexpr int digits = DIGITS;                                   \
    static constexpr T max() { return T(MOST); }                            \
    static constexpr T lowest() { return T(-MOST); }                        \
    static constexpr T min() { return T(LEAST); }                           \
    static constexpr T epsilon() { return T(2.0f / (1 << DIGITS)); }        \
    static constexpr T infinity() { return T(__builtin_inff()); }           \
    static constexpr T quiet_NaN() { return T(__builtin_nanf("")); }        \
  };
EMU_LIMITS(half, 65504.0f, 0x1p-14f, 11)
EMU_LIMITS(bfloat, 0x1.fep127f, 0x1p-126f, 8)

template <class T, ulong N>
struct array {
  T elements[N];
  constexpr T& operator[](ulong i) { return elements[i]; }
  constexpr const T& operator[](ulong i) const { return elements[i]; }
  constexpr T* data() { return elements; }
  constexpr const T* data() const { return elements; }
  constexpr T* begin() { return elements; }
  constexpr const T* begin() const { return elements; }
  constexpr T* end() { return elements + N; }
  constexpr const T* end() const { return elements + N; }
  constexpr ulong size() const { return N; }
};

}  // namespace metal
