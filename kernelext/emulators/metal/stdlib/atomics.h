// Threadgroups run on several cores, so these atomics are real. All are built on one primitive.
#pragma once
#include "abi.h"
#include "functions.h"

namespace metal {

enum memory_order { memory_order_relaxed, memory_order_seq_cst };

template <class T>
struct atomic {
  static_assert(sizeof(T) >= 4 || is_same_v<T, bool>, "Metal has no atomics of this type");
  conditional_t<is_same_v<T, bool>, uint, T> value;
};
using atomic_bool = atomic<bool>;
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;
using atomic_ulong = atomic<ulong>;
using atomic_float = atomic<float>;

template <class T>
bool atomic_compare_exchange_weak_explicit(const volatile atomic<T>* p, T* expected,
                                           std::type_identity_t<T> desired, memory_order,
                                           memory_order) {
  return emu_compare_exchange((void*)p, expected, &desired, sizeof(T));
}

template <class T>
T atomic_load_explicit(const volatile atomic<T>* p, memory_order) {
  T seen{};
  emu_compare_exchange((void*)p, &seen, nullptr, sizeof(T));
  return seen;
}

template <class T>
void atomic_store_explicit(volatile atomic<T>* p, std::type_identity_t<T> v, memory_order) {
  emu_compare_exchange((void*)p, nullptr, &v, sizeof(T));
}

// The first attempt guesses zero, and learns the value if it is wrong.
#define EMU_UPDATE(name, Result, value)                                                 \
  template <class T>                                                                    \
  Result name(volatile atomic<T>* p, std::type_identity_t<T> v, memory_order order) {   \
    T old{};                                                                            \
    while (!atomic_compare_exchange_weak_explicit(p, &old, T(value), order, order)) {}  \
    return Result(old);                                                                 \
  }
EMU_UPDATE(atomic_exchange_explicit, T, v)
EMU_UPDATE(atomic_fetch_add_explicit, T, old + v)
EMU_UPDATE(atomic_fetch_sub_explicit, T, old - v)
EMU_UPDATE(atomic_fetch_and_explicit, T, old & v)
EMU_UPDATE(atomic_fetch_or_explicit, T, old | v)
EMU_UPDATE(atomic_fetch_xor_explicit, T, old ^ v)
EMU_UPDATE(atomic_fetch_max_explicit, T, max(old, v))
EMU_UPDATE(atomic_fetch_min_explicit, T, min(old, v))
EMU_UPDATE(atomic_max_explicit, void, max(old, v))
EMU_UPDATE(atomic_min_explicit, void, min(old, v))

}  // namespace metal
