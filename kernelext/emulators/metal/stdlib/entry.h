// This file includes all of our <metal_stdlib>, and has the glue that calls and describes a kernel.
#pragma once
#include "atomics.h"
#include "simd.h"

// Compilers copy structs with these, and leave it to the sanitizer's library to check them.
extern "C" {
#define EMU_HIDDEN __attribute__((visibility("hidden"), used))
#define EMU_QUOTE(x) #x
#define EMU_TEXT(x) EMU_QUOTE(x)
#define EMU_PREFIX EMU_TEXT(__USER_LABEL_PREFIX__)
EMU_HIDDEN void* emu_memcpy(void*, const void*, ulong) __asm__(EMU_PREFIX "memcpy");
EMU_HIDDEN void* emu_memmove(void*, const void*, ulong) __asm__(EMU_PREFIX "memmove");
EMU_HIDDEN void* emu_memset(void*, int, ulong) __asm__(EMU_PREFIX "memset");
void* emu_memcpy(void* to, const void* from, ulong n) { return emu_copy(to, from, n), to; }
void* emu_memmove(void* to, const void* from, ulong n) { return emu_copy(to, from, n), to; }
void* emu_memset(void* to, int byte, ulong n) { return emu_fill(to, byte, n), to; }
}

// An entry point reads only the runtime's memory, so it and all that it inlines go unchecked.
#define EMU_INLINE __attribute__((always_inline)) inline

namespace emu {

struct Buffer {
  void* address;
};
template <int N>
struct Position {
  const uint (&values)[N];
};
template <int N>
Position(const uint (&)[N]) -> Position<N>;

template <class P>
EMU_INLINE decltype(auto) bind(Buffer buffer) {
  static_assert(std::is_pointer_v<P> || std::is_reference_v<P>,
                "a kernel's argument is a pointer, a reference or a built-in such as "
                "[[thread_position_in_grid]]");
  if constexpr (std::is_pointer_v<P>) return static_cast<P>(buffer.address);
  else return *static_cast<std::remove_reference_t<P>*>(buffer.address);
}

template <class P, int N>
EMU_INLINE auto bind(Position<N> position) {
  using T = std::remove_cvref_t<P>;
  static_assert(lanes_of<T> <= N, "this built-in has fewer components");
  T value;
  if constexpr (lanes_of<T> == 1) value = position.values[0];
  else value.x = position.values[0], value.y = position.values[1];
  if constexpr (lanes_of<T> == 3) value.z = position.values[2];
  return value;
}

template <class... P, class... A>
EMU_INLINE void call(void (*kernel)(P...), A... arguments) {
  __asm__("" : "+r"(kernel));  // so that the kernel is never inlined
  kernel(bind<P>(arguments)...);
}

// Describes the scalars in `T`. Their kind is NumPy's letter, 'E' for bfloat, or '?' for any.
template <class T>
struct Scalars {
  static constexpr char kind = std::is_same_v<T, bfloat> ? 'E'
                               : metal::is_floating_point_v<T> ? 'f'
                               : std::is_integral_v<T> ? 'i' : '?';
  static constexpr int size = sizeof(std::conditional_t<kind == '?', char, T>);
};
template <Vector T>
struct Scalars<T> : Scalars<typename T::Element> {};
template <class T, ulong N>
struct Scalars<T[N]> : Scalars<T> {};
template <>
struct Scalars<metal::atomic<float>> : Scalars<float> {};

template <class T>
constexpr uint size_of = sizeof(std::conditional_t<std::is_void_v<T>, char, T>);

struct Parameter {
  int kind, scalar_size, size, writable, is_reference;
};

template <class P>
constexpr Parameter describe() {
  using Target = std::remove_pointer_t<std::remove_reference_t<P>>;
  using S = Scalars<std::remove_cv_t<Target>>;
  return {S::kind, S::size, size_of<Target>, !std::is_const_v<Target>, std::is_reference_v<P>};
}

template <class... P>
const Parameter* describe(void (*)(P...)) {
  static constexpr Parameter parameters[] = {describe<P>()..., {}};
  return parameters;
}

// `threadgroup T name[n];` is translated to a call of this, with a lambda to tell it from others.
// The result is for a structured binding, whose `decltype` is `T` where a reference's would be `T&`.
template <class T, class Unique>
auto& threadgroup_variable(const char* name, Unique) {
  static uint shape[] = {std::extent_v<T, 0>, std::extent_v<T, 1>, std::extent_v<T, 2>};
  struct Variable {
    T value;
  };
  using Element = std::remove_extent_t<std::remove_extent_t<std::remove_extent_t<T>>>;
  return *static_cast<Variable*>(emu_threadgroup(shape, name, sizeof(T), sizeof(Element)));
}

}  // namespace emu
